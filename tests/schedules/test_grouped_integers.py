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


@pytest.mark.parametrize(("src", "scales"), [("s8", "bf16"), ("u8", "f32")])
def test_blocks_of_several_groups(src, scales):
    text = f"matmul --dt={src}:s4:f32 {SCALES.replace('bf16', scales)} 19x1056:1056x37"
    assert_right(text, config={"schedule": "gemm", "k_block": 512, "vectors": 2, "rows": 7})


def test_the_largest_sums_are_exact():
    given = {"src": -128, "wei": [-8, 7], "src_scales": 1, "wei_scales": 255}
    dst = assert_right(f"matmul --dt=s8:s4:f32 {SCALES} 1x32:32x2", inputs=given)
    assert dst.tolist() == [[32 * 128 * 8 * 255, -32 * 128 * 7 * 255]]
