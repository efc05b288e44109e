"""The convolution schedules, over geometry, layouts, targets and random configs."""

import random
from pathlib import Path

import numpy as np
import pytest

from support import assert_right, assert_sampled_configs_right
from support.random_conv import random_conv
from tilewright.problems import parse, read_workload
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, spaces_for
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS

WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"
QUANTIZED = "--attr-scales=wei:per_oc+dst:common:64 --attr-zero-points=src:common:3+dst:common:2"

WINOGRAD = [
    "conv --alg=wino --attr-post-ops=sum+relu mb3ic19oc35ih11iw14kh3kw3ph1pw0",
    "conv --alg=wino --stag=abx --dtag=aBx8b --weights=variable mb1ic9oc17ih9kh3sh2ph1",
]
SEPARABLE = [
    "conv --attr-post-ops=relu+dw:k3s1p1+add:f32:per_oc mb2ic19oc35ih9kh1",
    "conv --dt=bf16 --stag=abx --dtag=abx --attr-post-ops=dw:k5s2p2:bf16+sum ic8oc17ih11kh1",
    "conv --dt=u8:s8:u8 --attr-scales=dst:common:512+attr_post_op_dw_wei:per_oc"
    "+attr_post_op_dw_dst:common:64 --attr-post-ops=relu+dw:k3s2p1:s8 ic16oc24ih8kh1",
]
ON_MATRIX_UNITS = [
    "conv --dt=bf16 mb1ic35oc33ih4iw19kh3kw3ph1pw1",
    "conv --dt=bf16 mb1ic3oc20ih9iw41kh5kw5sh2sw2ph2pw2",
    f"conv --dt=s8:s8:u8 {QUANTIZED} g2mb1ic40oc36id3ih3iw18kd2kh2kw3pd1ph0pw2dw1",
    f"conv --dt=u8:s8:s8 {QUANTIZED} --stag=abx --dtag=abx mb1ic20oc20ih3iw17kh2kw3pw1",
    "deconv --dt=bf16 mb1ic34oc17iw18kw4sw2pw1",
    f"conv --dt=s8:s8:s8 {QUANTIZED} g20mb1ic20oc20ih7kh3ph1",
    "conv --dt=bf16 g6mb1ic24oc24ih7kh3ph1",
    "conv --dt=bf16 g3mb1ic30oc21ih3iw19kh2kw5sw2pw2",
    f"deconv --dt=u8:s8:u8 {QUANTIZED} mb1ic24oc20iw18kw5sw2pw1",
]


def machine(target="avx512_bf16", threads=2):
    return Machine("any", CPU_TARGETS[target], threads)


@pytest.mark.parametrize("seed", range(16))
def test_a_random_problem_is_right(seed):
    text = random_conv(random.Random(seed))
    assert_right(text)
    assert_sampled_configs_right(text, 1, threads=3)


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("text", WINOGRAD)
def test_winograd_keeps_its_bound(text, tile):
    assert_right(text, config={"schedule": "winograd", "tile": tile}, threads=3)


@pytest.mark.parametrize("text", SEPARABLE)
def test_the_dw_post_op_is_right(text):
    assert_right(text)
    assert_sampled_configs_right(text, 1, threads=3)


@pytest.mark.parametrize("target", ["avx512_bf16", "amx"])
@pytest.mark.parametrize("text", ON_MATRIX_UNITS)
def test_narrow_types_are_right_on_their_own_instructions(text, target):
    assert_right(text, target)


@pytest.mark.parametrize("target", ["avx512_bf16", "amx"])
@pytest.mark.parametrize(("groups", "channels"), [(1, 3), (2, 8)])
def test_a_nan_reaches_only_the_windows_that_hold_it(groups, channels, target):
    src = np.ones((groups * channels, 20))
    src[0, 9] = np.nan
    text = f"conv --dt=bf16 g{groups}mb1ic{groups * channels}oc{groups * 8}iw20kw3pw1"
    spoilt = np.isnan(assert_right(text, target, inputs={"src": src}).astype("float32"))
    assert spoilt[0, :8, 8:11].all()
    assert spoilt.sum() == 8 * 3


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("conv --dt=bf16 g32ic256oc256ih28kh3ph1", "merged"),
        ("conv --dt=u8:s8:u8 g32ic256oc256ih28kh3ph1", "depthwise"),
        ("conv --dt=u8:s8:u8 ic32oc64ih56kh3ph1", "merged"),
        ("conv --dt=u8:s8:u8 ic32oc32ih56kh3ph1", "wrapped"),  # Too few tiles would be saved.
        ("conv --dt=bf16 ic32oc32ih56kh3ph1", "wrapped"),
        ("conv --dt=bf16 ic16oc32ih56kh3ph2dh1", "wrapped"),
        ("conv --dt=bf16 ic32oc32ih64kh3ph1", "conv"),
        ("conv --dt=bf16 ic16oc32ih64kh3ph2dh1", "conv"),
    ],
)
def test_taps_are_merged_where_tiles_would_be_half_empty(text, name):
    assert default_config(parse(text), machine("amx"))["schedule"] == name


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("conv ic64oc64ih56kh3ph1", ["conv"]),
        ("conv --alg=auto ic64oc64ih56kh3ph1", ["winograd", "conv"]),
        ("conv --alg=auto ic3oc8ih56kh3ph1", ["conv"]),
        ("conv ic64oc64ih56kh1", ["gemm"]),
        ("conv g64ic64oc64ih56kh3ph1", ["depthwise"]),
    ],
)
def test_the_schedule_is_a_choice_among_those_that_suit(text, names):
    assert [space.name for space in spaces_for(parse(text), machine())] == names


@pytest.mark.parametrize("target", ["avx2", "amx", "neon"])
@pytest.mark.parametrize("log", ["resnet50-f32.log", "mobilenet-v2-bf16.log"])
def test_every_layer_of_a_model_has_a_config(log, target):
    workload = read_workload([str(WORKLOADS / log)])
    assert not workload.skipped
    for entry in workload.by_key():
        first, *_ = spaces_for(entry.problem, machine(target))
        assert first.default() in first


@pytest.mark.parametrize(
    "text",
    [
        "conv --dt=bf16 --mb={} ic3oc64ih224kh7sh2ph3",
        "conv --stag=abx --dtag=abx --mb={} ic64oc64ih56kh3ph1",
        "deconv --dt=s8:s8:s8 --mb={} ic128oc64ih28kh4sh2ph1",
        "conv --alg=wino --mb={} ic128oc128ih28kh3ph1",
    ],
)
def test_scratch_memory_does_not_grow_with_the_batch(text):
    problem, host = parse(text.format(10)), machine("avx2")
    run = compiler.build(problem, host, default_config(problem, host)).run
    assert run.shared_bytes == 0
    assert run.own_bytes <= 2 * host.l2
    if problem.alg == "direct":
        assert host.threads * run.own_bytes < problem.src.nbytes
