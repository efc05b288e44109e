"""Users' operators over sizes that are known only at run time."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import lang


@lang.operator(constants=["y"])
def sized_distances(x, y):
    (m, d), (n, _) = lang.shape(x), lang.shape(y)
    dots = lang.reduce((m, n), d, lambda i, j, k: x[i, k] * y[j, k])
    xx = lang.reduce((m,), d, lambda i, k: x[i, k] * x[i, k])
    return lang.compute((m, n), lambda i, j: xx[i] - 2 * dots[i, j])


@lang.operator()
def sized_centred(x):
    m, n = lang.shape(x)
    total = lang.reduce((m, 1), n, lambda i, _, k: x[i, k])
    return lang.compute((m, n), lambda i, j: x[i, j] - total[i, 0] / n)


@lang.operator()
def sized_differences(x):
    (n,) = lang.shape(x)
    return lang.compute((n - 1,), lambda i: x[i + 1] - x[i] + x[n - 1 - i])


class RowBlocks(lang.Schedule):
    def plan(self, loops, c):
        (m, n), (k,) = loops.dims, loops.reduced
        mo, mt, r = m.split("mt", mo=4, mt=2, r=1)
        columns = n.whole()
        total = loops.total(mo, mt, k.whole(), r, columns)
        result = loops.result(mo, mt, r, columns)
        p = loops.plan()
        p.compute_at(total, result, mt)
        p.parallelize(result, [mo], 2)
        p.vectorize(total, columns)
        return p


@lang.operator(RowBlocks)
def sized_paths(a, b):
    (m, d), (_, n) = lang.shape(a), lang.shape(b)
    return lang.reduce((m, n), d, lambda i, j, k: a[i, k] + b[k, j], "min")


M, N = tw.Size("m", 0, 3), tw.Size("n", 2, 19)
CASES = {
    "contraction": (
        sized_distances,
        lambda m, n: {"x": (m, 8), "y": (5, 8)},
        lambda x, y: (x * x).sum(1, keepdims=True) - 2 * x @ y.T,
    ),
    "rows": (
        sized_centred,
        lambda m, n: {"x": (m, n)},
        lambda x: x - x.mean(1, keepdims=True),
    ),
    "elementwise": (
        sized_differences,
        lambda m, n: {"x": (n,)},
        lambda x: np.diff(x) + x[:0:-1],
    ),
    "written": (
        sized_paths,
        lambda m, n: {"a": (m, n), "b": (n, 7)},
        lambda a, b: (a[:, :, None] + b).min(1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_one_kernel_serves_the_range(case):
    operator, shapes, reference = CASES[case]
    problem = operator(*shapes(M, N).values())
    assert tw.problem(problem.text) == problem
    kernel, rng = tw.compile(problem), np.random.default_rng(0)
    for m, n in ((0, 2), (1, 19), (3, 17), (2, 3)):
        given = {name: rng.standard_normal(s, np.float32) for name, s in shapes(m, n).items()}
        np.testing.assert_allclose(kernel(**given), reference(**given), 1e-4, 1e-5)


def test_a_read_that_some_size_puts_outside_is_refused():
    @lang.operator()
    def sized_fifth(x):
        return lang.compute(lang.shape(x), lambda i: x[i] + x[4])

    sized_fifth((tw.Size("n", 5, 9),))
    with pytest.raises(tw.InputError, match="may read past dimension 0 of x"):
        sized_fifth((N,))


def test_a_size_cannot_steer_python():
    @lang.operator()
    def sized_branch(x):
        (n,) = lang.shape(x)
        return lang.compute((n,), lambda i: x[i] * (2 if n > 8 else 1))

    with pytest.raises(tw.UnsupportedError, match="known only at run time"):
        sized_branch((N,))
