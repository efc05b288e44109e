"""Maxima and minima keep NaN, wherever it stands among the terms."""

import numpy as np
import pytest

from support.kernels import assert_right

TARGETS = ["host", "avx2", pytest.param("cuda", marks=pytest.mark.gpu)]


def one_nan_a_row(rows, length):
    """Odd rows have a NaN, each in another place, from the first to the last."""
    src = np.random.default_rng(0).standard_normal((rows, length))
    src[np.arange(1, rows, 2), np.linspace(0, length - 1, rows // 2).astype(int)] = np.nan
    return src


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("options", "rows", "length"),
    [
        ("--alg=max", 74, 37),
        ("--alg=min --sdt=bf16 --stag=ba", 74, 37),
        ("--alg=max --sdt=f64 --ddt=f64", 10, 5),
        ("--alg=min", 6, 70001),
    ],
)
def test_reductions(options, rows, length, target):
    text = f"reduction {options} {rows}x{length}:{rows}x1"
    dst = assert_right(text, target, inputs={"src": one_nan_a_row(rows, length)})
    assert np.isnan(dst).ravel().tolist() == [False, True] * (rows // 2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("options", ["--tag=abx", "--tag=axb --dt=f16 --attr-post-ops=relu"])
def test_pooling(options, target):
    src = one_nan_a_row(50, 25).reshape(1, 50, 5, 5)
    dst = assert_right(f"pool {options} mb1ic50ih5oh3kh3sh2ph1", target, inputs={"src": src})
    assert np.isnan(dst).any((0, 2, 3)).tolist() == [False, True] * 25


@pytest.mark.parametrize("target", TARGETS)
def test_the_gradient_of_pooling_goes_to_the_last_nan(target):
    src = np.float32([np.nan, 9, 1, 9, np.nan, 1, np.nan, np.nan, 9, 1, 9, 9])
    text = "pool --dir=BWD_D mb1ic1iw12ow4kw3sw3"
    found = assert_right(text, target, inputs={"src": src, "diff_dst": 1})
    assert np.flatnonzero(found).tolist() == [0, 4, 7, 10]


@pytest.mark.parametrize("target", TARGETS)
def test_either_operand_and_post_ops(target):
    inputs = dict(zip(("src0", "src1", "post_op0"), np.where(np.eye(3, 4), np.nan, 2), strict=True))
    text = "binary --alg=max --attr-post-ops=min:f32:1+relu+clip:0:1 4:4"
    np.testing.assert_array_equal(assert_right(text, target, inputs=inputs), [*[np.nan] * 3, 1])
