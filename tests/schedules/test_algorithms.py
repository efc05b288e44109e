"""Schedules that change the algorithm: they are right wherever they are offered, and lead where
the usual one leaves most of a tile empty."""

import math
import random

import numpy as np
import pytest

from support import assert_right
from support.kernels import assert_right_at_sizes, machine_or_skip
from support.random_conv import random_conv
from support.random_matmul import random_matmul
from tilewright.problems import parse
from tilewright.problems.errors import InputError
from tilewright.schedules import compiler
from tilewright.schedules.cpu import estimates
from tilewright.schedules.registry import default_config, space_of, spaces_for
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS

QUANTIZED = "--attr-scales=wei:per_oc+dst:common:64 --attr-zero-points=src:common:3+wei:common:1"


@pytest.fixture
def _all_offered(monkeypatch):
    monkeypatch.setattr(estimates, "WORTH_TRYING", math.inf)


def machine(target="avx512_vnni"):
    return Machine("any", CPU_TARGETS[target], 2)


def offered(name, draw, seed, target="host"):
    """The first problem of a seed that the schedule takes, and a random config for it."""
    rng = random.Random(f"{name} {seed}")
    while True:
        try:
            spaces = spaces_for(parse(text := draw(rng)), machine_or_skip(target, 3))
        except InputError:
            continue
        if space := next((each for each in spaces if each.name == name), None):
            return text, space.sample(rng)


@pytest.mark.usefixtures("_all_offered")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("name", "draw"),
    [("overlap_add", random_conv), ("im2col", random_conv), ("swapped", random_matmul)],
)
def test_a_random_problem_and_config_are_right(name, draw, seed):
    text, config = offered(name, draw, seed)
    assert_right(text, config=config, threads=3)


@pytest.mark.usefixtures("_all_offered")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("overlap_add", "deconv --stag=abx mb2ic34oc1iw9kw64sw16pw24"),
        ("overlap_add", "conv --attr-post-ops=sum+relu mb1ic16oc12ih61iw67kh3kw3ph1pw1"),
        ("overlap_add", f"deconv --dt=s8:s8:u8 {QUANTIZED} g2mb1ic40oc6ih23kh3sh2ph1"),
        ("im2col", "conv --stag=abx --dtag=abx mb3ic2oc20ih9kh5ph0iw20kw20pw0"),
        ("im2col", f"conv --dt=s8:s8:u8 {QUANTIZED} mb5ic6oc20ih5kh5ph0"),
        ("swapped", "conv --stag=abx --dtag=abx --attr-post-ops=sum g2mb2ic18oc10ih7kh1"),
        ("swapped", "conv --dir=BWD_D --dt=bf16 mb2ic2oc20ih7kh1"),
        ("swapped", "ip --attr-post-ops=relu mb70ic20oc2"),
        ("depthwise_gradient", "conv --dir=BWD_WB g5mb2ic20oc15ih7kh3sh2ph1"),
        ("depthwise_gradient", "deconv --dir=BWD_W --dt=bf16 --stag=abx g9mb1ic18oc18iw9kw4sw2pw1"),
        ("direct_gradient", "conv --dir=BWD_WB --stag=abx mb3ic3oc37ih11kh5sh2ph2"),
        ("direct_gradient", "deconv --dir=BWD_W mb2ic20oc16id3ih4iw5kd2kh3kw3pd0ph1pw2dw1"),
        ("conv", "conv mb1ic20oc40ih5iw33kh3kw3ph2pw12dh1dw11"),
        ("gemm", "conv --attr-post-ops=sum g4mb2ic80oc72ih45kh1"),
        ("lengthwise", f"conv --dt=u8:s8:u8 {QUANTIZED} g2mb2ic70oc4ih7kh1sh2"),
    ],
)
def test_the_default_is_right(name, text):
    assert_right(text, config={"schedule": name}, threads=3)


@pytest.mark.parametrize(
    ("tile", "text"),
    [
        (2, "mb1ic20oc20ih9kh5ph2"),
        (3, "--dt=bf16 mb2ic20oc20ih7kh3ph1"),
        (4, "--dt=f16:f16:f32 mb1ic20oc20ih3iw9kh1kw3ph0pw1"),
        (3, "mb1ic9oc20ih12iw9kh2kw4sh2sw1ph0pw1"),
    ],
)
def test_winograd_keeps_its_bound_in_other_sizes_and_types(tile, text):
    assert_right(f"conv --alg=wino {text}", "avx2", {"schedule": "winograd", "tile": tile})


@pytest.mark.parametrize(("target", "name"), [("avx2", "winograd"), ("amx", "conv")])
def test_bf16_takes_winograd_only_where_it_would_be_multiplied_as_f32(target, name):
    problem = parse("conv --alg=auto --dt=bf16 mb1ic128oc128ih28kh3ph1")
    assert default_config(problem, machine(target))["schedule"] == name


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("conv --dir=BWD_WB --dt=bf16 mb3ic3oc32ih13iw11kh7kw7sh2sw2ph3pw3", 12),
        ("conv --dir=BWD_W --dt=bf16 mb4ic1oc31ih12kh3ph1", 7),
        ("deconv --dir=BWD_W --dt=bf16 mb1ic16oc2ih5kh4sh2ph1", 8),
    ],
)
def test_windows_of_few_channels_are_the_rows_of_a_weight_gradient(text, rows):
    config = {"schedule": "weight_gradient", "rows": rows, "splits": 2}
    assert space_of(parse(text), machine("avx512_bf16"), config).swapped
    assert_right(text, "avx512_bf16", config)


def test_im2col_takes_a_batch_that_varies():
    text = "conv --size=n=1:20 mb{n}ic8oc32ih4kh4ph0"
    assert "im2col" in default_config(parse(text), machine_or_skip()).values()
    assert_right_at_sizes(text)


def test_a_nan_is_overlap_added_only_where_a_tap_takes_it():
    src = np.ones((32, 20))
    src[0, 9] = np.nan
    text, config = "deconv mb1ic32oc2iw20kw3sw2pw0", {"schedule": "overlap_add"}
    spoilt = np.isnan(assert_right(text, config=config, inputs={"src": src}))
    assert spoilt[0, :, 18:21].all()
    assert spoilt.sum() == 2 * 3


@pytest.mark.parametrize("target", ["avx2", "avx512_vnni"])
@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("deconv mb1ic1026oc1iw100kw1024sw256pw0", "overlap_add"),
        ("conv --dir=BWD_D mb8ic3oc64ih224kh7sh2ph3", "overlap_add"),
        ("conv mb1ic64oc3ih128kh9ph4", "overlap_add"),
        ("conv --stag=abx --dtag=abx mb64ic1oc100ih15kh5ph0iw200kw200pw0", "im2col"),
        ("conv mb8ic256oc1024ih7kh7ph0", "im2col"),
        ("conv --stag=abx --dtag=abx mb1ic96oc24ih56kh1", "swapped"),
        ("matmul 5504x40:40x1", "lengthwise"),
        ("conv mb1ic512oc2ih64kh1", "lengthwise"),
        ("conv --dir=BWD_W mb8ic3oc64ih224kh7sh2ph3", "direct_gradient"),
        ("conv --dir=BWD_W g32mb8ic128oc128ih56kh3ph1", "depthwise_gradient"),
        ("conv --dir=BWD_W mb2ic256oc256ih14kh3ph1", "weight_gradient"),
        ("conv mb2ic256oc256ih7kh3ph1", "conv"),
        ("matmul 512x512:512x512", "gemm"),
    ],
)
def test_the_default_algorithm_suits_the_shape(text, name, target):
    assert default_config(parse(text), machine(target))["schedule"] == name


def test_a_line_that_one_vector_would_fit_exactly_still_gets_a_wider_tile():
    config = default_config(parse("deconv g2mb1ic384oc384ih13kh3ph1"), machine("avx2"))
    assert config.vectors > 1


def test_the_padding_of_a_wide_dilation_is_skipped():
    config = default_config(parse("conv mb1ic512oc256ih33kh3dh11ph12"), machine())
    assert (config.src, config.skip) == ("place", "pixels")


def test_an_overlap_add_holds_the_products_of_one_box():
    problem = parse("deconv mb64ic64oc3ih512kh4sh2ph1")
    run = compiler.build(problem, machine(), default_config(problem, machine())).run
    assert run.shared_bytes == 0 < run.own_bytes <= machine().l2
