"""Gradients that are derived from an operator's expression, against float64 autograd."""

import pytest
from tvm import tirx

import tilewright as tw
from support import assert_right, machine_or_skip
from tilewright import lang
from tilewright.dsl.patterns.scatter_sum import ScatterSum
from tilewright.kernels import declare
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.tuner.check import first_build

torch = pytest.importorskip("torch")
functional = torch.nn.functional
pytestmark = pytest.mark.usefixtures("own_drivers")


def functions(x, y):
    def value(i, j):
        a, b = x[i, j], y[j]
        smooth = lang.erf(a) * lang.tanh(b) + lang.log(a * a + 1) / lang.sqrt(lang.absolute(b) + 1)
        rough = lang.maximum(a, b) - lang.minimum(a, 0.5) * lang.floor(b)
        return smooth + rough + lang.where(a > 0, lang.sqrt(a), lang.exp(a))

    return lang.compute(lang.shape(x), value)


def _functions(x, y):
    smooth = x.erf() * y.tanh() + (x * x + 1).log() / (y.abs() + 1).sqrt()
    rough = x.maximum(y) - x.clamp(max=0.5) * y.floor()
    return smooth + rough + torch.where(x > 0, x.abs().sqrt(), x.exp())


def distances(x, y):
    (m, d), (n, _) = lang.shape(x), lang.shape(y)
    dots = lang.reduce((m, n), d, lambda i, j, k: x[i, k] * y[j, k])
    xx = lang.reduce((m,), d, lambda i, k: x[i, k] * x[i, k])
    return lang.compute((m, n), lambda i, j: lang.tanh(xx[i] / 9 - dots[i, j]))


def cross_entropy(x, target):
    m, n = lang.shape(x)
    top = lang.reduce((m, 1), n, lambda i, _, j: x[i, j], "max")
    total = lang.reduce((m, 1), n, lambda i, _, j: lang.exp(x[i, j] - top[i, 0]))
    return lang.compute(
        (m,), lambda i: lang.log(total[i, 0]) + top[i, 0] - lang.take(x, i, target[i])
    )


def strided_convolution(x, w):
    (c, n), (o, _, taps) = lang.shape(x), lang.shape(w)

    def term(j, i, channel, k):
        at = 2 * i + k - 1
        return lang.where((at >= 0) & (at < n), x[channel, at], 0.0) * w[j, channel, k]

    return lang.reduce((o, (n + 1) // 2), (c, taps), term)


def moves(x):
    """A roll, a swap of pairs, a repeat, a tile, a flip, a diagonal and a clamp to the edge."""
    m, n = lang.shape(x)

    def value(i, j):
        others = x[i // 2, j % 3] * x[m - 1 - i, j] + x[i, i] + lang.take(x, i - 1, j + 1)
        return x[i, (j + 3) % n] * x[i, j ^ 1] + others

    return lang.compute((m, n), value)


def _moves(x):
    i, j = torch.arange(5)[:, None], torch.arange(12)
    others = x[i // 2, j % 3] * x[4 - i, j] + x[i, i] + x[(i - 1).clamp(0), (j + 1).clamp(max=11)]
    return x[i, (j + 3) % 12] * x[i, j ^ 1] + others


def reducers(x):
    """Rounding makes ties and zeros."""
    m, n = lang.shape(x)
    y = lang.compute((m, n), lambda i, j: lang.where(x[i, j] > -0.5, x[i, j], x[i, j] * 0.0))
    return {
        "least": lang.reduce((m,), n, lambda i, j: lang.maximum(x[i, j], 0.1), "min"),
        "product": lang.reduce((n,), m, lambda j, i: y[i, j], "prod"),
    }


def _reducers(x):
    return x.clamp(min=0.1).amin(1), torch.where(x > -0.5, x, x * 0).prod(0)


def bags(table, ids):
    (n, count), (_, d) = lang.shape(ids), lang.shape(table)
    return lang.reduce((n, d), count, lambda i, j, k: lang.take(table, ids[i, k], j))


def recurrence(gate, x, start):
    def step(previous, t, j):
        return lang.tanh(previous * gate[t, j]) + x[t, j]

    return lang.scan(lang.shape(x), 0, lambda j: start[j], step)


def _recurrence(gate, x, start):
    return torch.stack(
        [start := (start * g).tanh() + each for g, each in zip(gate, x, strict=True)]
    )


def moments_and_best(x):
    m, n = lang.shape(x)
    mean, variance = lang.welford((m,), n, lambda i, j: x[i, j])
    best, places = lang.top_k((m,), n, lambda i, j: x[i, j], 2)
    scaled = lang.compute((m, 2), lambda i, r: (best[i, r] - mean[i]) * variance[i])
    return {"scaled": scaled, "places": places}


def _moments_and_best(x):
    return (x.topk(2).values - x.mean(1, True)) * x.var(1, correction=0, keepdim=True)


CASES = {
    functions: (_functions, (7, 19), (19,)),
    distances: (lambda x, y: ((x * x).sum(1, True) / 9 - x @ y.T).tanh(), (7, 9), (19, 9)),
    cross_entropy: (lambda x, t: functional.cross_entropy(x, t, reduction="none"), (7, 19), [7]),
    strided_convolution: (lambda x, w: functional.conv1d(x, w, None, 2, 1), (3, 21), (6, 3, 3)),
    moves: (_moves, (5, 12)),
    reducers: (_reducers, (6, 19)),
    bags: (lambda table, ids: table[ids].sum(1), (19, 21), [9, 4]),
    recurrence: (_recurrence, (9, 5), (9, 5), (5,)),
    moments_and_best: (_moments_and_best, (5, 19)),
}
PLACES = [("host", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("target", "device"), PLACES)
@pytest.mark.parametrize("function", CASES)
def test_a_gradient_agrees_with_autograd(function, target, device, monkeypatch):
    """A shape that is a list is that of indices."""
    machine_or_skip(target)
    monkeypatch.setattr(first_build, "_runs_here", lambda _: False)
    torch.manual_seed(0)
    theirs, *shapes = CASES[function]
    given = [torch.randint(19, s) if isinstance(s, list) else torch.randn(s) for s in shapes]
    problem = lang.operator()(function)(*shapes, dtype=[x.dtype for x in given])
    wide = [x.double().requires_grad_() if x.is_floating_point() else x for x in given]
    results = results if isinstance(results := theirs(*wide), tuple) else [results]
    seeds = [torch.randn(each.shape) for each in results]
    expected = torch.autograd.grad(results, [x for x in wide if x.requires_grad], seeds)

    gradient = lang.gradient(problem)
    tensors = dict(zip(gradient.inputs, (x.to(device) for x in (*given, *seeds)), strict=True))
    found = tw.compile(gradient, target=target)(**tensors)
    found = [each.cpu().double() for each in (found if isinstance(found, tuple) else [found])]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("target", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sum_at_places_that_are_data_is_a_scatter_add(target):
    """The random places reach past both ends."""

    @lang.operator()
    def histogram(bins, x):
        b, n = lang.shape(bins)

        def term(i, v, k):
            return lang.where(k > 2, lang.where(bins[i, k - 3] == v, x[i, k] + lang.real(v), 0), 0)

        return lang.reduce((b, 70), n, term)

    problem = histogram((3, 20000), (3, 20000), dtype=("s32", "f32"))
    assert ScatterSum.of(next(filter(lang.is_reduction, declare(problem).tensors())))
    assert_right(problem, target)


def test_inverted_indices_are_right_at_run_time_sizes():
    n = tw.Size("n", 1, 9)
    gradient = lang.gradient(lang.operator()(strided_convolution)((3, n), (6, 3, 3)), "x")
    kernel, w = tw.compile(gradient), torch.randn(6, 3, 3)
    for length in 1, 2, 7:
        x, seed = torch.randn(3, length, requires_grad=True), torch.randn(6, (length + 1) // 2)
        (expected,) = torch.autograd.grad(functional.conv1d(x, w, None, 2, 1), x, seed)
        torch.testing.assert_close(kernel(x=x.detach(), w=w, diff_dst=seed), expected)


def test_the_gradient_of_a_product_is_products_of_its_own_type():
    gradient = lang.gradient(lang.operator()(distances)((64, 32), (48, 32), dtype="bf16"))
    products = [kernel.like for kernel in gradient.kernels if kernel.operations]
    assert [(p.src.type, p.wei.type) for p in products] == [("bf16", "bf16")] * 3
    assert [spec.type for spec in gradient.outputs.values()] == ["bf16"] * 2


def test_what_has_no_gradient_is_refused_only_when_it_is_asked_for():
    @lang.operator()
    def thresholded(x, limit, ids):
        return lang.compute(lang.shape(x), lambda i: lang.where(x[i] > limit[i], x[i], ids[i]))

    @lang.operator()
    def bits(x):
        def value(i):
            return tirx.atan(x[i])

        return lang.compute(lang.shape(x), value, "angles")

    problem = thresholded((5,), (5,), (5,), dtype=("f32", "f32", "s32"))
    assert list(lang.gradient(problem, "x").outputs) == ["diff_x"]
    with pytest.raises(
        UnsupportedError, match=r"gradients.py:\d+: .* by limit, which it uses only"
    ):
        lang.gradient(problem)
    with pytest.raises(InputError, match="ids has no gradient; the inputs of floats are: x, limit"):
        lang.gradient(problem, ["ids"])
    with pytest.raises(UnsupportedError, match="in angles, atan has no known derivative"):
        lang.gradient(bits((5,)))
