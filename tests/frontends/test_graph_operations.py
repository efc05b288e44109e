"""A graph's operations between its layers, and the idioms that it recognises, against PyTorch."""

import math

import numpy as np
import pytest

import tilewright as tw
from support.kernels import machine_or_skip

torch = pytest.importorskip("torch")
F = torch.nn.functional
TARGETS = ["host", pytest.param("cuda", marks=pytest.mark.gpu)]


def rand(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def drivers(problem):
    return sorted(step.problem.driver for step in problem.steps if not step.constant)


def partitioned(build, given, constants=()):
    g = tw.Graph()
    tensors = {
        name: (g.constant if name in constants else g.input)(name, x.shape, x.dtype)
        for name, x in given.items()
    }
    results = build(g, **tensors)
    results = results if isinstance(results, tuple) else (results,)
    return g.partition(**{f"y{i}": result for i, result in enumerate(results)})


def assert_gives(problem, given, expected, target="host"):
    machine_or_skip(target)
    device = "cpu" if target == "host" else target
    got = tw.compile(problem, target=target)(**{n: x.to(device) for n, x in given.items()})
    got, expected = (x if isinstance(x, tuple) else (x,) for x in (got, expected))
    for ours, theirs in zip(got, expected, strict=True):
        theirs = theirs.to(torch.uint8) if theirs.dtype == torch.bool else theirs
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_tables_and_position_arithmetic(target):
    def build(g, table, ids):
        seen = g.compare("ne", ids, 1)
        places = g.binary("mul", g.cumsum(seen, 1), seen)
        rows = g.binary("add", g.embedding(table, ids), g.embedding(table, places))
        picked = g.gather(rows, 2, g.reshape(g.binary("mod", places, 8), (2, 11, 1)))
        return rows, picked, g.argmax(rows, 1), g.reduce("sum", ids, [1])

    table, ids = rand(12, 8), (rand(2, 11).abs() * 4).long()
    places = (ids != 1).cumsum(1) * (ids != 1)
    rows = table[ids] + table[places]
    expected = rows, rows.gather(2, places[..., None] % 8), rows.argmax(1, True), ids.sum(1, True)
    problem = partitioned(build, given := {"table": table, "ids": ids})
    assert dict(problem.limits) == {"ids": (0, 11)}
    assert_gives(problem, given, expected, target)


@pytest.mark.parametrize("target", TARGETS)
def test_padding_resizing_and_strided_slices(target):
    def build(g, x):
        sides = [(0, 0), (0, 0), (1, 2), (3, -1)]
        return (
            *(g.pad(x, sides, 0.5), g.pad(x, sides, mode="reflect")),
            *(
                g.resize(x, (7, 9)),
                g.resize(x, (9, 4), "linear"),
                g.resize(x, (8, 8), "cubic", True),
            ),
            g.concat([g.slice(x, 3, 1, None, 2), g.slice(x, 3, -2, 0, -1)], 3),
        )

    x = rand(2, 3, 5, 6)
    expected = (
        *(F.pad(x, (3, -1, 1, 2), value=0.5), F.pad(x, (3, -1, 1, 2), "reflect")),
        *(F.interpolate(x, (7, 9)), F.interpolate(x, (9, 4), mode="bilinear")),
        F.interpolate(x, (8, 8), mode="bicubic", align_corners=True),
        torch.cat([x[..., 1::2], x[..., [4, 3, 2, 1]]], 3),
    )
    assert_gives(partitioned(build, {"x": x}), {"x": x}, expected, target)


@pytest.mark.parametrize("target", TARGETS)
def test_projections_are_one_product_whose_slices_are_read_in_place(target):
    def build(g, x, q, k, v, bias, cos, sin):
        def heads(w, b=None):
            return g.permute(g.reshape(g.linear(x, w, b), (2, 5, -1, 16)), (0, 2, 1, 3))

        query, key = (g.rotary(each, cos, sin) for each in (heads(q, bias), heads(k)))
        return g.attention(query, key, heads(v), is_causal=True)

    given = {"x": rand(2, 5, 24), "q": rand(32, 24) / 5, "k": rand(16, 24) / 5, "bias": rand(32)}
    given |= {"v": given["k"].flip(0), "cos": rand(5, 16).cos(), "sin": rand(5, 16).sin()}
    problem = partitioned(build, given, ("q", "k", "v", "bias"))
    assert drivers(problem) == ["matmul", "pointwise", "pointwise", "sdpa"]
    q, k, v = (
        F.linear(given["x"], given[w], b).view(2, 5, -1, 16).transpose(1, 2)
        for w, b in (("q", given["bias"]), ("k", None), ("v", None))
    )
    q, k = (
        t * given["cos"] + torch.cat([-t[..., 8:], t[..., :8]], 3) * given["sin"] for t in (q, k)
    )
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    assert_gives(problem, given, expected, target)


class Spelled:
    """A graph's tensor with operators, so that one formula serves it and PyTorch."""

    def __init__(self, g, tensor):
        self.g, self.tensor = g, tensor

    def __getattr__(self, alg):
        alg = {"sigmoid": "logistic"}.get(alg, alg)
        return lambda: Spelled(self.g, self.g.eltwise(alg, self.tensor))

    def mean(self, dim, keepdim):
        return Spelled(self.g, self.g.reduce("mean", self.tensor, [dim]))

    def __pow__(self, exponent):
        return Spelled(self.g, self.g.eltwise("pow", self.tensor, 1, exponent))


for _name, _alg in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():

    def _method(x, y, alg=_alg):
        return Spelled(x.g, x.g.binary(alg, x.tensor, getattr(y, "tensor", y)))

    setattr(Spelled, f"__{_name}__", _method)

ROOT = math.sqrt(2 / math.pi)
IDIOMS = [
    ("gelu_erf", lambda x: x * ((x / 1.4142135).erf() + 1) * 0.5),
    ("gelu_erf", lambda x: x * (((x * 0.70710678).erf() + 1) * 0.5)),
    ("gelu_tanh", lambda x: x * 0.5 * (((x + x**3 * 0.044715) * ROOT).tanh() + 1)),
    ("gelu_tanh", lambda x: x * 0.5 * ((x * ROOT * (x * 0.044715 * x + 1)).tanh() + 1)),
    ("swish", lambda x: x * (x * 1.702).sigmoid()),
    ("--flags=M", lambda x: x * ((x * x).mean(-1, True) + 1e-3) ** -0.5),
    ("lnorm", lambda x: (d := x - x.mean(-1, True)) / ((d**2).mean(-1, True) + 1e-3).sqrt()),
]
NEAR_MISSES = [
    lambda x: x * ((x / 1.5).erf() + 1) * 0.5,
    lambda x: x * ((x / 1.4142135).erf() + 2),
    lambda x: x / ((x * x).mean(0, True) + 1e-3).sqrt(),
    lambda x: (d := x - x.mean(0, True)) / ((d**2).mean(-1, True) + 1e-3).sqrt(),
]


@pytest.mark.parametrize(("kernel", "formula"), [*IDIOMS, *((None, f) for f in NEAR_MISSES)])
def test_a_spelled_out_function_is_one_kernel_and_a_like_one_is_not_taken_for_it(kernel, formula):
    given = {"x": rand(16, 16)}
    problem = partitioned(lambda g, x: formula(Spelled(g, x)).tensor, given)
    assert kernel is None or [kernel in step.problem.text for step in problem.steps] == [True]
    assert_gives(problem, given, formula(given["x"]))


@pytest.mark.parametrize("mask", ["added", "filled", "causal", "idle"])
def test_spelled_out_attention_is_one_kernel(mask):
    least = torch.finfo(torch.float32).min

    def build(g, q, k, v, seen):
        rows, columns = (g.reshape(x, (6, 5, 16)) for x in (g.binary("mul", q, 0.5), k))
        scores = g.reshape(g.matmul(rows, g.permute(columns, (0, 2, 1))), (2, 3, 5, 5))
        scores, i, j = g.binary("div", scores, 3), g.positions(scores, 2), g.positions(scores, 3)
        seen = {"causal": g.compare("le", j, i), "idle": g.compare("ge", i, 0)}.get(mask, seen)
        hidden = g.binary("mul", g.binary("sub", 1, g.cast(seen, "f32")), least)
        added = g.binary("add", scores, hidden)
        return g.matmul(g.softmax(added if mask == "added" else g.where(seen, scores, least)), v)

    q, k, v = rand(3, 2, 3, 5, 16)
    seen = torch.tensor([[1, 0, 1, 1, 0], [0] * 5]).view(2, 1, 1, 5)
    problem = partitioned(build, given := {"q": q, "k": k, "v": v, "seen": seen})
    assert drivers(problem) == ["pointwise"] * (mask in ("added", "filled")) + ["sdpa"]
    seen = {"causal": torch.ones(5, 5).tril(), "idle": torch.ones(1)}.get(mask, seen)
    expected = torch.where(seen != 0, q @ k.mT / 6, least).softmax(-1) @ v
    assert_gives(problem, given, expected)


def test_sizes_are_numbers_and_what_depends_on_them_is_not_folded():
    g, n = tw.Graph(), tw.Size("n", 1, 9)
    x, table = g.input("x", (n, 4)), g.constant("table", (9, 4))
    placed = g.binary("add", g.binary("mul", g.slice(table, 0, 0, n), 2), x)
    backwards = g.embedding(table, g.binary("sub", n - 1, g.arange(n)))
    problem = g.partition(y=g.binary("div", g.binary("add", placed, backwards), n))
    assert drivers(problem) == ["pointwise"]
    kernel = tw.compile(problem).bind(table=(table_ := rand(9, 4).numpy()))
    for rows in (1, 4, 9):
        x_ = rand(rows, 4).numpy()
        expected = (2 * table_[:rows] + x_ + table_[:rows][::-1]) / rows
        np.testing.assert_allclose(kernel(x=x_), expected, atol=1e-6)
    with pytest.raises(tw.InputError, match="indices from 0 to 9 can leave"):
        g.embedding(table, g.arange(n + 1))
