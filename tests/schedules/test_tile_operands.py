"""The ways in which src reaches AMX's tiles: in place, wrapped around lines, and as whole windows.

Every buffer here ends at an unmapped page, so a tile that read past its last row would fault.
"""

import random

import numpy as np
import pytest

from support import assert_right
from support.kernels import assert_right_at_sizes, machine_or_skip
from tilewright.problems import parse
from tilewright.schedules.registry import default_config, spaces_for
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS

AMX = Machine("any", CPU_TARGETS["amx"], 2)
QUANTIZED = "--attr-scales=wei:per_oc+dst:common:64 --attr-zero-points=src:common:3+wei:common:1"


def random_window(rng, channels):
    types = rng.choice(["bf16", "bf16:bf16:f32", "u8:s8:u8", f"s8:s8:s8 {QUANTIZED}"])
    driver, post = rng.choice(["conv", "conv", "deconv"]), rng.choice(["relu", "sum", "add:f32:15"])
    axes = ""
    for axis in rng.choice(["hw", "hw", "dhw"]):
        taps, stride, gap = rng.randint(2, 4), rng.randint(1, 3), rng.choice([0, 0, 0, 1])
        size = rng.randint(7, 8 if axis == "d" else 20)
        axes += f"i{axis}{size}k{axis}{taps}s{axis}{stride}p{axis}{rng.randrange(taps)}d{axis}{gap}"
    sizes = f"mb{rng.randint(1, 2)}ic{rng.choice(channels)}oc{rng.randint(1, 70)}{axes}"
    return f"{driver} --dt={types} --attr-post-ops={post} {sizes}"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("name", "channels"), [("wrapped", (20, 64, 75)), ("merged", (1, 3, 4))])
def test_a_random_window_and_config_are_right(name, channels, seed):
    rng, space = random.Random(f"{name} {seed}"), None
    while not space:
        spaces = spaces_for(parse(text := random_window(rng, channels)), AMX)
        space = next((each for each in spaces if each.name == name), None)
    assert_right(text, "amx", space.sample(rng), threads=2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wrapped", f"conv --dt=s8:s8:s8 {QUANTIZED} mb1ic64oc31ih12kh3sh2ph1iw15kw4sw2pw1"),
        ("merged", "conv --dt=bf16 mb1ic3oc20ih8kh2sh2ph0iw18kw3sw1pw0"),
    ],
)
def test_nothing_is_read_past_the_last_window(name, text):
    assert_right(text, "amx", {"schedule": name, "rows": 16, "line_block": 4}, threads=2)


@pytest.mark.parametrize(
    ("text", "knobs"),
    [
        ("matmul --dt=bf16 --attr-post-ops=sum 17x64:64x53", {}),
        ("matmul --dt=bf16 3x23x512:1x512x40", {"k_block": 256, "rows": 32}),
        (f"conv --dt=u8:s8:u8 {QUANTIZED} g2mb1ic128oc70ih7kh1", {}),
        ("conv --dt=bf16 mb2ic32oc20ih3iw43kh2kw3sw2ph0pw0", {}),
        ("matmul --dt=s8:s8:f32 --attr-scales=wei:per_tensor:f32:64x1 35x128:128x32", {}),
    ],
)
def test_a_last_tile_in_place_overlaps_the_one_before(text, knobs):
    space = next(each for each in spaces_for(parse(text), AMX) if each.name != "wrapped")
    config = space.nearest({**space.default(), "src": "place", **knobs})
    assert config.src == "place"
    assert_right(text, "amx", config, threads=2)


@pytest.mark.parametrize(
    "text",
    [
        "matmul --dt=bf16 --size=m=1:200 {m}x256:256x48",
        "conv --dt=bf16 --size=n=1:5 mb{n}ic32oc32ih9kh3ph1",
        "conv --dt=bf16 --size=h=5:40+w=5:40 mb1ic3oc32ih{h}iw{w}kh3kw3ph1pw1",
    ],
)
def test_sizes_may_vary(text):
    machine_or_skip("avx2")
    assert_right_at_sizes(text, target="amx", threads=2)


@pytest.mark.parametrize(("name", "channels"), [("wrapped", 32), ("merged", 3)])
def test_a_nan_spoils_only_the_windows_that_have_it(name, channels):
    src = np.ones((channels, 9, 9))
    src[0, 4, 0] = np.nan
    text = f"conv --dt=bf16 mb1ic{channels}oc16ih9kh3ph1"
    spoilt = np.isnan(assert_right(text, "amx", {"schedule": name}, {"src": src}, threads=2))
    assert spoilt[0, :, 3:6, :2].all()
    assert spoilt.sum() == 16 * 3 * 2


@pytest.mark.parametrize(
    ("text", "name", "src"),
    [
        ("conv --dt=bf16 mb1ic256oc256ih14kh3ph1", "wrapped", "patch"),
        ("conv --dt=bf16 mb1ic256oc256ih64kh3ph1", "conv", "patch"),
        ("conv --dt=bf16 mb32ic256oc256ih2kh3ph1", "gemm", "copy"),
        ("conv --dt=bf16 mb1ic3oc64ih224kh3ph1", "merged", "patch"),
        ("conv --dt=u8:s8:u8 mb1ic1oc16ih224kh3ph1", "conv", "patch"),
        ("conv --dt=bf16 mb1ic512oc64ih28kh1", "gemm", "place"),
        ("matmul --dt=bf16 512x512:512x2048", "gemm", "copy"),
    ],
)
def test_the_default_suits_the_shape(text, name, src):
    config = default_config(parse(text), AMX)
    assert (config.schedule, config.src) == (name, src)
