"""8-bit activations by 4-bit weights, both with a scale for each short group."""

import pytest

import tilewright as tw
from support.kernels import assert_right, assert_right_at_sizes
from tilewright.schedules.registry import default_config
from tilewright.targets import host

SCALES = "--attr-scales=src:3:f32:1x32+wei:3:bf16:32x1"
ZEROS = "--attr-zero-points=src:common:3+wei:3:u4:32x1"


@pytest.mark.parametrize("target", ["avx512_vnni", "avx2_vnni"])
@pytest.mark.parametrize("problem", ["--dt=s8:s4:f32 1x96", f"--dt=s8:u4:f32 {ZEROS} 23x96"])
def test_the_operands_are_exchanged(problem, target):
    assert_right(f"matmul {SCALES} {problem}:96x70", target, {"dot": "vpdpbusd_ba"})


def test_packed_weights_have_no_sums_of_columns():
    text = f"matmul --size=m=1:40 --dt=s8:s4:f32 {SCALES} {{m}}x256:256x192"
    config = default_config(tw.problem(text), host.resolve("host", None))
    if "vpdpbusd_ba" not in config.values():
        pytest.skip("the host takes another instruction")
    assert tw.compile(text).packed_bytes < 256 * 192 * 0.6
    assert_right_at_sizes(text)
