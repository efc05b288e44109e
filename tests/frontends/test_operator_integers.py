"""Integer, 4-bit and boolean tensors in users' operators: casts, clamps and `take`."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright import lang

pytestmark = pytest.mark.usefixtures("own_drivers")

TARGETS = ["host", pytest.param("cuda", marks=pytest.mark.gpu)]
RNG = np.random.default_rng(0)
IDS = np.array([3, -1, 0, 6, 7, 2**40 + 1, -(2**63), 2**63 - 1, 2**32 + 2])


def run(function, target="host", **arrays):
    types = [array.dtype for array in arrays.values()]
    problem = lang.operator()(function)(*(a.shape for a in arrays.values()), dtype=types)
    return tw.compile(problem, target=target)(**arrays)


def each(x, **values):
    shape = lang.shape(x)
    return {name: lang.compute(shape, value) for name, value in values.items()}


@pytest.mark.parametrize("target", TARGETS)
def test_take_clamps_an_index_of_any_size(target):
    def lookup(table, ids):
        return lang.compute((9, 21), lambda i, j: lang.take(table, ids[i], j))

    table = RNG.random((7, 21), np.float32)
    np.testing.assert_array_equal(run(lookup, target, table=table, ids=IDS), table[IDS.clip(0, 6)])


@pytest.mark.parametrize("target", TARGETS)
def test_four_bit_codes_and_booleans(target):
    def decode(codes, levels, keep):
        return each(codes, dst=lambda i, j: lang.where(keep[j], lang.take(levels, codes[i, j]), 0))

    codes, levels = RNG.integers(0, 16, (3, 37)), RNG.random(16, np.float32)
    keep = RNG.random(37) < 0.5
    got = run(decode, target, codes=codes.astype(ml_dtypes.uint4), levels=levels, keep=keep)
    np.testing.assert_array_equal(got, levels[codes] * keep)


@pytest.mark.parametrize("target", TARGETS)
def test_s64_stays_exact(target):
    def exact(ids):
        total = lang.reduce((1,), 6, lambda _, k: ids[k])
        return each(
            ids,
            mixed=lambda i: (~ids[i] >> 3) ^ total[0],
            held=lambda i: lang.clamp(ids[i], -5, 2**35),
            place=lambda i: lang.cast(i, "s64"),
            byte=lambda i: lang.cast(ids[i] & 511, "s8"),
        )

    got = run(exact, target, ids=IDS)
    wanted = (~IDS >> 3) ^ IDS[:6].sum(), IDS.clip(-5, 2**35), np.arange(9), IDS.astype("i1")
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("target", TARGETS)
def test_casts_of_floats(target):
    def casts(x):
        return each(
            x,
            byte=lambda i: lang.cast(x[i], "s8"),
            nearest=lambda i: lang.cast(lang.rint(x[i]), "u8"),
            word=lambda i: lang.cast(lang.floor(x[i]), "s32"),
            truth=lambda i: lang.cast(x[i], "bool"),
            held=lambda i: lang.clamp(x[i], -1, 2.25),
        )

    x = np.array([2.5, -2.75, 0, 3.5, 300, -np.inf, np.nan], "f4")
    got = run(casts, target, x=x)
    assert [a.dtype.name for a in got] == ["int8", "uint8", "int32", "uint8", "float32"]
    assert got.byte.tolist() == [2, -2, 0, 3, 127, -128, 0]
    assert got.nearest.tolist() == [2, 0, 0, 4, 255, 0, 0]
    assert got.word.tolist() == [2, -3, 0, 3, 300, -(2**31), 0]
    assert got.truth.tolist() == [1, 1, 0, 1, 1, 1, 1]
    np.testing.assert_array_equal(got.held, x.clip(-1, 2.25))


def test_a_four_bit_output():
    def quantize(x):
        return lang.compute((3, 7), lambda i, j: lang.cast(x[i, j], "s4"))

    x = RNG.integers(-12, 12, (3, 7)).astype("f4")
    np.testing.assert_array_equal(run(quantize, x=x).astype("i1"), x.clip(-8, 7))
    with pytest.raises(tw.UnsupportedError, match="s4"):
        lang.loop_nest(lang.operator()(quantize)((3, 7)), "cuda:sm_90a")


@pytest.mark.parametrize("target", TARGETS)
def test_a_shift_by_any_count(target):
    def shifts(x, n):
        return each(x, left=lambda i: x[i] << n[i], right=lambda i: x[i] >> n[i])

    x, n = np.array([5, -5, 5, -5, 5], "i4"), np.array([1, 1, 32, 40, -1], "i4")
    left, right = run(shifts, target, x=x, n=n)
    assert (left.tolist(), right.tolist()) == ([10, -10, 0, 0, 0], [2, -3, 0, -1, 0])


def with_sizes(value):
    @lang.operator()
    def sized(x, table, ids):
        return lang.compute(lang.shape(x), lambda i, j: value(x, table, ids, i, j))

    b, n, half = tw.Size("b", 1, 64), tw.Size("n", 1, 4096), tw.Size("half", 1, 4096)
    return sized((b * n, 2 * half), (n, half), (b * n,), dtype=("f32", "f32", "s64"))


def rows(table):
    return lang.shape(table)[0]


@pytest.mark.parametrize(
    "value",
    [
        lambda x, t, ids, i, j: x[i, j + 1 - 2 * (j % 2)] * t[i % rows(t), j // 2],
        lambda x, t, ids, i, j: x[i, j // 2 * 2 + 1] + x[i, j ^ 1],
        lambda x, t, ids, i, j: lang.where(j % 2 == 0, x[i, j + 1], x[i, j - 1]),
        lambda x, t, ids, i, j: t[ids[i] % rows(t), 0] + t[lang.clamp(ids[i], 0, rows(t) - 1), 0],
        lambda x, t, ids, i, j: lang.take(t, ids[i], j),
    ],
)
def test_bounds_are_proven_through_division_at_every_size(value):
    assert with_sizes(value).ranges


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (lambda x, t, ids, i, j: x[i, j // 2 * 2 + 2], "may read past"),
        (lambda x, t, ids, i, j: x[i, j ^ 2], "may read past"),
        (lambda x, t, ids, i, j: t[0, (j + 1) // 2], "may read past"),
        (lambda x, t, ids, i, j: t[i % (rows(t) + 1), 0], "may read past"),
        (lambda x, t, ids, i, j: lang.where(j % 2 == 1, x[i, j + 1], 0.0), "may read past"),
        (lambda x, t, ids, i, j: t[lang.clamp(ids[i], 0, rows(t)), 0], "may read past"),
        (lambda x, t, ids, i, j: t[lang.clamp(ids[i], high=rows(t) - 1), 0], "may read past"),
        (lambda x, t, ids, i, j: lang.take(t, x[i, j], 0), "must be an integer"),
        (lambda x, t, ids, i, j: lang.take(t, ids[i]), "takes 2 indices"),
        (lambda x, t, ids, i, j: lang.take(t[0, 0], 0), "whole tensor"),
        (lambda x, t, ids, i, j: lang.where(~ids[i], 1.0, 0.0), "comparison"),
        (lambda x, t, ids, i, j: lang.cast(x[i, j], "bf16"), "--ddt"),
    ],
)
def test_a_mistake_is_refused(value, advice):
    with pytest.raises(tw.InputError, match=rf"integers.py:\d+: .*{advice}"):
        with_sizes(value)
