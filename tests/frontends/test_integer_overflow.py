"""An operator's sum of narrow integers is right or refused."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import lang
from tilewright.problems.errors import UnsupportedError


def dot(x, y):
    return lang.reduce([1], lang.shape(x), lambda _, k: x[k] * y[k], name="total")


def nested(x, y):
    terms = lang.compute(lang.shape(x), lambda k: x[k] * y[k])
    parts = lang.reduce([2], lang.shape(x)[0] // 2, lambda i, k: terms[2 * k + i])
    return lang.reduce([1], 2, lambda _, i: parts[i], name="total")


@pytest.mark.parametrize("function", [dot, nested])
def test_the_longest_sum_that_fits_is_right_and_a_longer_one_is_refused(function):
    operator, most = lang.operator()(function), 2**31 // (255 * 128) // 2 * 2
    kernel = tw.compile(operator([most], [most], dtype=("u8", "s8")))
    result = kernel(x=np.full(most, 255, "u1"), y=np.full(most, -128, "i1"))
    assert result.item() == -255 * 128 * most
    with pytest.raises(UnsupportedError, match=r"total, a sum of \d+ integers .* overflow s32"):
        operator([most + 2], [most + 2], dtype=("u8", "s8"))


@pytest.mark.parametrize("types", [("s32", "s32"), ("s32", "s8"), ("f32", "s8")])
def test_sums_of_wider_data_are_not_refused(types):
    problem = lang.operator()(dot)([200_000], [200_000], dtype=types)
    assert problem.outputs["dst"].type == types[0]
