"""A user's operator as a `torch.library` operator: eager, traced, and in our back end's regions."""

import pytest

from support import machine_or_skip
from tilewright import lang
from tilewright.problems.errors import InputError

torch = pytest.importorskip("torch")

from tilewright import pytorch  # noqa: E402
from tilewright.frontends.pytorch import eager  # noqa: E402

pytestmark = pytest.mark.usefixtures("own_drivers")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def gated_halves(x, *, gain=1.0):
    m, n = lang.shape(x)
    half = n // 2
    values = lang.compute((m, half), lambda i, j: gain * x[i, j] * lang.tanh(x[i, j + half]))
    return {"values": values, "sums": lang.reduce((m,), half, lambda i, j: values[i, j])}


def _gated_halves(x, gain):
    a, b = x.chunk(2, 1)
    return (values := gain * a * b.tanh()), values.sum(1)


def projection(x, w):
    (m, d), (n, _) = lang.shape(x), lang.shape(w)
    return lang.reduce((m, n), d, lambda i, j, k: x[i, k] * w[j, k])


def cube(x):
    return lang.compute(lang.shape(x), lambda *i: x[i] * x[i] * x[i])


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.fixture
def built(monkeypatch):
    problems, compile = [], eager.compile
    monkeypatch.setattr(eager, "compile", lambda p, *a: problems.append(p) or compile(p, *a))
    return problems


@pytest.mark.parametrize("device", DEVICES)
def test_a_whole_graph_with_dynamic_shapes_and_its_gradient(device, built, monkeypatch):
    monkeypatch.setattr(eager, "_HIGHS", [32])
    machine_or_skip("cuda" if device == "cuda" else "host")
    ours = pytorch.register(lang.operator()(gated_halves), db=None)

    def loss(function, x):
        values, sums = function(x * 2, gain=0.5)
        return (values.sin().sum(1) * sums).sum()

    backend = "inductor" if device == "cuda" else "aot_eager"
    traced = torch.compile(loss, fullgraph=True, dynamic=True, backend=backend)
    for rows in 5, 7, 30:
        x = torch.randn(rows, 12, device=device, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            found, expected = traced(ours, x), loss(_gated_halves, x.double())
        gradients = (torch.autograd.grad(each, x)[0] for each in (found, expected))
        torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)
    assert [bool(each.ranges) for each in built] == [False, False, True, True]


def test_constants_follow_their_tensors():
    ours = pytorch.register(lang.operator(constants=["w"])(projection), db=None)
    x, w = torch.randn(24, 3).T, torch.randn(37, 24)
    for _ in range(3):
        torch.testing.assert_close(ours(x, w), x @ w.T)
        w.numpy()[5] += 1
    with pytest.raises(InputError, match=r"call it as projection\(x, w\)"):
        ours(x)
    with pytest.raises(InputError, match="may read past dimension 1 of w"):
        ours(x, w[:, :9])


@pytest.mark.parametrize("device", DEVICES)
def test_it_joins_a_region_of_our_back_end(device, built):
    machine_or_skip("cuda" if device == "cuda" else "host")
    cubed, halves = (pytorch.register(lang.operator()(each)) for each in (cube, gated_halves))
    linear = torch.nn.Linear(16, 12, device=device).requires_grad_(False)

    def model(x, cubed=cubed, halves=halves):
        values, sums = halves(cubed(linear(x)).flatten(0, 1), gain=2.0)
        return values + sums[:, None]

    x, options = torch.randn(2, 5, 16, device=device), {"db": None}
    report = pytorch.explain(model, x, options=options, dynamic=True)
    assert not report.left and sum(report.workload.values()) == 3
    built.clear()
    found = torch.compile(model, fullgraph=True, backend="tilewright", options=options)(x)
    torch.testing.assert_close(found, model(x, lambda x: x**3, _gated_halves))
    assert not built
