"""Inputs on which other matmul libraries have failed, and results that can be worked by hand."""

import mmap

import numpy as np
import pytest

import tilewright as tw
from support import assert_right
from tilewright.problems.post_ops import BINARY, ELTWISE

X86 = ("avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx")


@pytest.mark.parametrize("target", ["avx2", "avx512_bf16", "amx", "neon"])
def test_nan_in_one_row_stays_out_of_the_depths_tail_in_another(target):
    src = np.full((16, 32, 33), np.nan)
    src[:, 0] = 1
    dst = assert_right("matmul --dt=bf16 16x32x33:16x33x64", target, inputs={"src": src, "wei": 1})
    assert (dst[:, 0] == 33).all()


@pytest.mark.parametrize(
    "options",
    [
        "--dt=f32:bf16:f32 64x576:576x64",
        "--dt=f32:f16:f32 --dtag=acb 1x1x66:1x66x108",
        "--strides=:1x40: 8x33:33x17",
        "--strides=50x1:1x40:20x1 --weights=variable 8x33:33x17",
        *(f"--dt=bf16 --attr-post-ops=add:bf16:{mask} 2x3x8:2x8x17" for mask in range(8)),
        "--attr-post-ops=add:f32:3+sum 64x64:64x64",
        "--attr-post-ops=sum+add:f32:3 64x64:64x64",
        "--attr-post-ops=sum+relu+sum:2 64x64:64x64",
    ],
)
def test_tails_strides_and_the_order_of_post_ops(options):
    assert_right(f"matmul {options}")


def test_an_empty_depth_gives_the_bias_and_post_ops_of_zero():
    text = "matmul --bia-dt=f32 --attr-post-ops=linear:2:1 16x0:0x16"
    assert (assert_right(text, inputs={"bia": 3}) == 7).all()
    assert assert_right("matmul 0x4:4x3").shape == (0, 3)


@pytest.mark.parametrize("target", [*X86, "neon"])
@pytest.mark.parametrize("rows", [1, 16])
def test_sums_of_pairs_do_not_saturate(target, rows):
    text = f"matmul --dt=u8:s8:s32 {rows}x2:2x1"
    assert (assert_right(text, target, inputs={"src": 255, "wei": 127}) == 64770).all()


def test_offsets_past_two_to_the_31():
    """The rows lie a gibibyte apart, in a mapping of which only a few pages are ever touched."""
    stride, depth = 2**30 + 64, 40
    memory = np.frombuffer(mmap.mmap(-1, 4 * stride + depth), np.uint8)
    src = np.lib.stride_tricks.as_strided(memory, (5, depth), (stride, 1))
    src[:] = np.arange(1, 6)[:, None]
    kernel = tw.compile(f"matmul --dt=u8:s8:s32 --strides={stride}x1:: 5x{depth}:{depth}x3")
    dst = kernel(src=src, wei=np.ones((depth, 3), np.int8))
    assert (dst == depth * np.arange(1, 6)[:, None]).all()


@pytest.mark.parametrize("alg", sorted(ELTWISE))
def test_every_eltwise_post_op(alg):
    assert_right(f"matmul --attr-post-ops=abs+{alg}:0.25:1.5 7x9:9x19")


@pytest.mark.parametrize("op", [*(f"{alg}:s8:3" for alg in BINARY), "select:f32", "prelu:per_oc"])
def test_every_post_op_with_an_operand(op):
    """Integers, so that comparisons meet equal values."""
    rng = np.random.default_rng(0)
    inputs = {"src": rng.integers(0, 2, (7, 4)), "wei": rng.integers(-1, 2, (4, 19))}
    if ":s8" in op:
        inputs["post_op0"] = rng.choice([-2, -1, 1, 2], (7, 19))
    assert_right(f"matmul --dt=u8:s8:f32 --attr-post-ops={op} 7x4:4x19", inputs=inputs)


def test_quantization_is_applied_in_onednns_order():
    """((7 - 2)(3 - 1) * 4 terms * 0.5 * 3 + 10) / 4 + 5, with relu between."""
    scales = "--attr-scales=src:common:0.5+wei:common:3+dst:common:4"
    zeros = "--attr-zero-points=src:common:2+wei:common:1+dst:common:5"
    text = f"matmul --dt=u8:s8:f32 --bia-dt=f32 {scales} {zeros} --attr-post-ops=relu 2x4:4x3"
    assert (assert_right(text, inputs={"src": 7, "wei": 3, "bia": 10}) == 22.5).all()


def test_given_row_sums_take_the_place_of_the_kernels_own():
    zeros = "--attr-zero-points=wei:per_ocic:s8:16x1"
    kernel = tw.compile(
        f"matmul --dt=u8:s8:s32 {zeros} --attr-precomputed-reductions=src:3:s32:1x16 3x32:32x5"
    )
    rng = np.random.default_rng(0)
    src, wei = rng.integers(0, 256, (3, 32), np.uint8), rng.integers(-128, 128, (32, 5), np.int8)
    zero, sums = rng.integers(-9, 9, (2, 5), np.int8), src.reshape(3, 2, 16).sum(2, np.int32)
    dst = kernel(src=src, wei=wei, wei_zero_points=zero, src_precomputed_reductions=sums)
    assert np.array_equal(dst, src.astype(int) @ (wei.astype(int) - zero.repeat(16, 0)))


@pytest.mark.parametrize("op", ["abs", "relu:-2", "elu:-2"])
def test_a_sum_that_rounds_to_zero_passes_an_activation_that_turns_there(op):
    """In float32, the first term is lost to the second. Its exact value is 2^-30."""
    inputs = {"src": [[2.0**-30, 1, -1]], "wei": 1}
    assert not assert_right(f"matmul --attr-post-ops={op} 1x3:3x16", inputs=inputs).any()
