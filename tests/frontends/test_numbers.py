"""A graph computes what was written: casts, scalars, promotion and attention's options."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2

import tilewright as tw
from support.kernels import assert_right

TARGETS = ["host", "avx2", pytest.param("cuda", marks=pytest.mark.gpu)]
TYPES = {"bf16": bfloat16, "f16": np.float16, "f8_e5m2": float8_e5m2}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("type", ["bf16", "f16"])
def test_rounding_in_a_kernel_is_that_of_a_store(type, target):
    upper = np.arange(2**16, dtype="u4")[:, None] << 16
    src = (upper | np.uint32([0, 0x1000, 0x1001, 0x3000, 0x8000, 0x8001, 0xEFFF, 0xF000])).view(
        "f4"
    )
    with np.errstate(all="ignore"):
        dst = assert_right(f"eltwise --alg=to_{type} 65536x8", target, inputs={"src": src})
        np.testing.assert_array_equal(dst, src.astype(TYPES[type]).astype("f4"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "text",
    [
        "eltwise --alg=divide --alpha=41 1x1x41",
        "reduction --alg=mean 1x1x41:1x1x1",
        "pool --alg=avg_p mb1ic1iw41kw41",
    ],
)
def test_41_divided_by_41_is_1(text, target):
    assert assert_right(text, target, inputs={"src": 41 * np.eye(1, 41)}).flat[0] == 1


@pytest.mark.parametrize(("type", "kernels"), [("bf16", 1), ("f16", 1), ("f8_e5m2", 2)])
def test_a_narrowing_cast_rounds_between_fused_operations(type, kernels):
    g = tw.Graph()
    product = g.matmul(g.input("x", (4, 16)), g.input("w", (16, 16)))
    problem = g.partition(y=g.binary("sub", g.cast(product, type), g.input("z", (4, 16))))
    x = np.random.default_rng(0).standard_normal((4, 16), "f4")
    y = tw.compile(problem)(x=x, w=np.eye(16, dtype="f4"), z=x)
    np.testing.assert_array_equal(y, x.astype(TYPES[type]).astype("f4") - x)
    assert len(problem.kernels) == kernels


def test_types_promote():
    g = tw.Graph()
    a, b, c = (g.input(type, (2, 2), type) for type in ("bf16", "f16", "f32"))
    assert g.binary("add", a, b).type == g.concat([a, b], 0).type == "f32"
    assert g.concat([b, c], 0).type == "f32"
    assert g.concat([b, b], 0).type == "f16"


def test_attention_takes_a_scale_and_a_mask_aligned_with_the_last_key():
    rng, g = np.random.default_rng(0), tw.Graph()
    given = {
        n: rng.standard_normal((1, 1, s, 8), "f4") for n, s in zip("qkv", (3, 7, 7), strict=True)
    }
    inputs = (g.input(name, array.shape) for name, array in given.items())
    problem = g.partition(y=g.attention(*inputs, is_causal=True, bottom_right=True, scale=0.9))
    assert len(problem.kernels) == 1
    powers = np.exp(0.9 * given["q"] @ given["k"].mT) * np.tri(3, 7, 4)
    expected = powers @ given["v"] / powers.sum(-1, keepdims=True)
    np.testing.assert_allclose(tw.compile(problem)(**given), expected, atol=1e-5)
