"""What an author writes in an operator is computed as written, or refused at its line."""

import math
import random

import ml_dtypes
import numpy as np
import pytest
from tvm import te, tirx

import tilewright as tw
from tilewright import lang
from tilewright.lang import where

pytestmark = pytest.mark.usefixtures("own_drivers")

X = np.arange(48, dtype="f4").reshape(6, 8) - 20
Y = np.array([3, -1, 0, 7, 8, 100, -9, 2], "i4")


def elementwise(value):
    @lang.operator()
    def each(x, y):
        return lang.compute((6, 8), lambda i, j: value(x, y, i, j))

    return each(X.shape, Y.shape, dtype=("f32", "s32"))


def of_x(function, x=X, dtype="f32"):
    @lang.operator()
    def whole(x):
        return function(x)

    return tw.compile(whole(x.shape, dtype=dtype))(x=x)


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (lambda x, y, i, j: 0.0 if i == j else x[i, j], "lang.where"),
        (lambda x, y, i, j: x[i, j] if y[j] != 0 else 0.0, "lang.where"),
        (lambda x, y, i, j: x[i, j] if i in (1, 2) else 0.0, "lang.where"),
        (lambda x, y, i, j: {0: 1.0}.get(i, 2.0), "lang.where"),
        (lambda x, y, i, j: where(i == 0 or j == 0, 1.0, 0.0), r"\|"),
        (lambda x, y, i, j: where(0 < i < 3, 1.0, 0.0), "&"),
        (lambda x, y, i, j: max(x[i, j], 0), "lang.maximum"),
        (lambda x, y, i, j: sum(x[i]), "lang.reduce"),
        (lambda x, y, i, j: math.exp(x[i, j]), "lang.exp"),
        (lambda x, y, i, j: x[i, j] ** 2, "multiply"),
        (lambda x, y, i, j: i / 2, "lang.real"),
        (lambda x, y, i, j: (i < 2) + (j < 2), "lang.real"),
        (lambda x, y, i, j: x[i, :], "no slices"),
        (lambda x, y, i, j: x[i], "takes 2 indices"),
        (lambda x, y, i, j: x[i, j * 0.5], "must be an integer"),
        (lambda x, y, i, j: x[-1, j], "does not count from the end"),
        (lambda x, y, i, j: where(j < 8, x[i, j + 1], 0.0), "index is 8 where i1 = 7"),
        (lambda x, y, i, j: where(j > 0, 0.0, x[i, j - 1]), "index is -1"),
        (lambda x, y, i, j: where((i > 0) | (j > 0), x[i, j - 1], 0.0), "index is -1"),
        (lambda x, y, i, j: where(x[i + 1, j] > 0, 1.0, 0.0), "index is 6"),
        (lambda x, y, i, j: where(y[j] < 8, x[i, y[j]], 0.0), "both its ends"),
        (lambda x, y, i, j: lang.reduce((1,), 8, lambda _, k: x[i, k])[0], "another tensor's"),
    ],
)
def test_a_mistake_is_refused_at_its_line(value, advice):
    with pytest.raises(tw.InputError, match=rf"expressions.py:\d+: .*{advice}"):
        elementwise(value)


def test_tvm_is_left_as_it_was():
    with pytest.raises(tw.InputError):
        elementwise(lambda x, y, i, j: 0.0 if i == j else 1.0)
    i, j = tirx.Var("i", "int64"), tirx.Var("j", "int64")
    assert i in [j, i] and i not in {j}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (lambda x, y, i, j: where(i == j, 0, x[i, j]), X * (1 - np.eye(6, 8))),
        (lambda x, y, i, j: x[i, y[j] % 8], X[:, Y % 8]),
        (lambda x, y, i, j: x[i, lang.minimum(lang.maximum(y[j], 0), 7)], X[:, Y.clip(0, 7)]),
        (
            lambda x, y, i, j: where((y[j] >= 0) & (y[j] < 8), x[i, y[j]], 0.0),
            X[:, Y % 8] * (Y % 8 == Y),
        ),
        (
            lambda x, y, i, j: where(y[j] != 0, 100 // y[j], 5),
            [[33, -100, 5, 14, 12, 1, -12, 50]] * 6,
        ),
    ],
)
def test_guards_and_gathers(value, expected):
    np.testing.assert_array_equal(tw.compile(elementwise(value))(x=X, y=Y), expected)


def test_a_gather_under_a_reduction():
    @lang.operator()
    def bag(x, y):
        return lang.reduce((8,), 8, lambda j, k: x[y[k] % 6, j])

    kernel = tw.compile(bag(X.shape, Y.shape, dtype=("f32", "s32")))
    np.testing.assert_array_equal(kernel(x=X, y=Y), X[Y % 6].sum(0))


def test_a_read_is_accepted_exactly_when_it_is_in_range():
    rng, verdicts = random.Random(0), set()

    def index():
        a, b, c = rng.randint(-2, 2), rng.randint(-1, 1), rng.randint(-3, 8)
        outer = rng.choice(["{}", "{}", "({}) // 2", "({}) % 9", "({}) & 11", "({}) ^ 1"])
        return outer.format(f"j + i * {a} * {b} + {c}")

    def condition():
        return f"({index()} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {rng.randint(0, 8)})"

    for _ in range(80):
        guard = eval(f"lambda i, j: {condition()} {rng.choice('&|')} ~{condition()}")
        at, grid = eval(f"lambda i, j: {index()}"), np.indices(X.shape)
        inside = bool((~guard(*grid) | ((at(*grid) >= 0) & (at(*grid) < 8))).all())
        try:
            accepted = bool(
                elementwise(lambda x, y, i, j, g=guard, a=at: where(g(i, j), x[i, a(i, j)], 0.0))
            )
        except tw.InputError:
            accepted = False
        assert accepted == inside
        verdicts.add(inside)
    assert verdicts == {True, False}


def test_te_reductions_keep_their_names_offsets_and_predicates_apart():
    def rows(x, how, span, when=lambda k: None):
        k = te.reduce_axis(span, "i")
        return te.compute((6,), lambda i: how(x[i, k], axis=k, where=when(k)))

    def mixed(x):
        a, b = rows(x, te.sum, (1, 8)), rows(x, te.max, (0, 8), lambda k: k < 3)
        return te.compute((6,), lambda i: a[i] - b[i], name="x")

    np.testing.assert_array_equal(of_x(mixed), X[:, 1:].sum(1) - X[:, :3].max(1))


def own_reducer(x):
    k = te.reduce_axis((0, 8))
    fold = te.comm_reducer(lambda a, b: a + b, lambda type: tirx.const(1, type))
    return te.compute((6,), lambda i: fold(x[i, k], axis=k))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (own_reducer, "first value of its own"),
        (lambda x: te.compute((6,), lambda i: x[i + 1, 0]), "may read past"),
        (lambda x: te.placeholder((6, 8), "float32", "x"), "not one of this operator's"),
        (lambda x: {"x": x}, "both an input and an output"),
    ],
)
def test_other_forms_are_refused(function, reason):
    with pytest.raises(tw.InputError, match=reason):
        of_x(function)


def test_an_index_and_a_count_are_not_rounded_to_the_inputs_type():
    def summary(x):
        top = lang.reduce((1,), 1000, lambda _, k: x[k], "max")
        at = lang.reduce((1,), 1000, lambda _, k: where(x[k] == top[0], k, math.inf), "min")
        return {"top": top, "at": at, "zeros": lang.reduce((1,), 1000, lambda _, k: x[k] == 0)}

    x = (np.arange(1000) == 777).astype(ml_dtypes.bfloat16)
    top, at, zeros = of_x(summary, x, "bf16")
    assert (top.dtype, at[0], zeros[0]) == (x.dtype, 777, 999)


def test_an_integer_beyond_f32_stays_an_integer():
    kernel = tw.compile(elementwise(lambda x, y, i, j: y[j] + j))
    assert kernel(x=X, y=np.full(8, 2**24, "i4"))[0, 1] == 2**24 + 1


def test_maxima_keep_nan():
    def peak(x):
        return lang.reduce((6,), 8, lambda i, k: lang.minimum(x[i, k], x[0, k]), "max")

    x = np.where(X == -1, np.float32("nan"), X)
    np.testing.assert_array_equal(of_x(peak, x), np.minimum(x, x[0]).max(1))


def test_revisions_are_those_that_stored_records_have():
    @lang.Intrinsic
    def half(x):
        return x * 0.5

    @lang.operator()
    def peak(x):
        return lang.reduce((6,), 8, lambda i, k: half(where(k > 0, x[i, k - 1], 0.0)), "max")

    assert peak((6, 8)).text == "peak --dt=f32 --ddt=f32 --revision=ed314cf4 6x8"
