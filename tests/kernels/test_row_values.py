"""Softmax, the normalizations and reductions, on inputs whose results are known."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_right
from tilewright.kernels.reference import expected
from tilewright.problems.errors import InputError
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.check.results import Expectation

WAYS = [{"rows": "keep"}, {"rows": "whole"}, {"rows": "split"}]
LARGE = np.float32([40000, 40001, 40002, 40003])
NORMALIZED = np.float32([-1.5, -0.5, 0.5, 1.5]) / np.sqrt(1.25 + 1 / 16)


@pytest.mark.parametrize("config", WAYS)
def test_a_masked_row_gives_zeros_and_leaves_the_others(config):
    src = np.float32([[-np.inf] * 17, [0, 0, *[-np.inf] * 15]])
    dst = assert_right("softmax --alg=SOFTMAX_INF_AS_ZERO 2x17", config=config, inputs={"src": src})
    assert dst.tolist() == [[0] * 17, [0.5, 0.5, *[0] * 15]]


@pytest.mark.parametrize("alg", ["softmax", "logsoftmax"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_stays_in_its_row(alg, bad):
    src = np.zeros((3, 37), np.float32)
    src[1, 20], src[2, :5] = bad, [-3e38, -1e30, -np.inf, 1e4, 1e4]
    dst = assert_right(f"softmax --alg={alg} 3x37", inputs={"src": src})
    assert np.isnan(dst).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("config", WAYS[1:])
@pytest.mark.parametrize("text", ["lnorm 1x4", "gnorm g1mb1ic1iw4", "bnorm mb1ic1iw4"])
def test_the_variance_does_not_cancel(text, config):
    out = assert_right(text, config=config, inputs={"src": LARGE})
    assert (out["mean"].item(), out["variance"].item()) == (40001.5, 1.25)
    np.testing.assert_allclose(out["dst"].ravel(), NORMALIZED, rtol=1e-6)


def test_the_reference_rejects_a_variance_that_cancels():
    problem = tw.problem("lnorm 1x4")
    bounds = expected(problem, {"src": LARGE[None]})
    careless = np.mean(LARGE * LARGE) - np.mean(LARGE) ** 2
    with pytest.raises(WrongResultError):
        Expectation("variance", problem.statistics, bounds["variance"]).compare(careless[None])


def test_rms_takes_no_mean():
    dst = assert_right("lnorm --dir=FWD_I --flags=M --eps=0 1x2", inputs={"src": [3, -3]})
    np.testing.assert_allclose(dst, [[1, -1]], rtol=1e-6)


def test_the_scale_of_src_multiplies_the_result():
    dst = assert_right(
        "softmax --sdt=s8 --ddt=u8 --attr-scales=src:common:64 1x4", inputs={"src": 7}
    )
    assert dst.tolist() == [[16] * 4]


@pytest.mark.parametrize("shape", ["1x3000000", "300000x3"])
def test_small_terms_of_a_long_sum_are_not_lost(shape):
    rows, columns = map(int, shape.split("x"))
    result = "1x1" if rows == 1 else f"1x{columns}"
    dst = assert_right(f"reduction --alg=mean {shape}:{result}", inputs={"src": 0.1})
    np.testing.assert_allclose(dst, 0.1, rtol=1e-4)


def test_integer_sums_are_exact_and_saturate():
    text = "reduction --sdt=s32 --ddt=s32 2x3:2x1"
    dst = assert_right(text, inputs={"src": [[2**31 - 1, 5, -(2**30)], [2**30, 2**30, 2**30]]})
    assert dst.tolist() == [[2**30 + 4], [2**31 - 1]]


def test_a_reduction_reaches_past_two_to_the_31():
    src = np.zeros((2**16 + 1, 2**15), np.uint8)  # untouched pages take no memory
    src[-1, -1] = 7
    kernel = tw.compile("reduction --sdt=u8 --ddt=u8 --alg=max 65537x32768:65537x1")
    assert kernel(src=src)[-2:].tolist() == [[0], [7]]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("softmax --axis=2 3x4", ["2", "3x4"]),
        ("binary 3x4:2x4", ["3x4", "2x4"]),
        ("prelu 3x4:3x2", ["3x4", "3x2"]),
        ("reduction 3x4:3x2", ["3x4", "3x2"]),
        ("concat --axis=0 3x4:3x5", ["3x4", "3x5"]),
    ],
)
def test_bad_shapes_are_refused_by_name(text, parts):
    with pytest.raises(InputError) as refusal:
        tw.compile(text)
    assert all(part in str(refusal.value) for part in parts)
