"""A user's operator in a graph, and defined where no file has it."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import lang
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.tuner.check.errors import WrongResultError

pytestmark = pytest.mark.usefixtures("own_drivers")


def squared_relu(x, *, gain=1.0):
    return lang.compute(lang.shape(x), lambda *i: gain * lang.maximum(x[i], 0) * x[i])


def similarities(x, y):
    (m, d), (n, _) = lang.shape(x), lang.shape(y)
    return lang.reduce((m, n), d, lambda i, j, k: x[i, k] * y[j, k])


def centered(x):
    m, n = lang.shape(x)
    mean = lang.reduce((m, 1), n, lambda i, _, j: x[i, j] / n)
    return {"rest": lang.compute((m, n), lambda i, j: x[i, j] - mean[i, 0]), "mean": mean}


def drawn(problem):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(spec.shape, "f4") for name, spec in problem.inputs.items()}


def layer(rows=5, dtype="f32"):
    g = tw.Graph()
    x = g.input("x", (2, rows, 24), dtype)
    w, b = g.constant("w", (40, 24), dtype), g.constant("b", (40,), dtype)
    h = g.reshape(g.linear(g.reshape(x, (-1, 24)), w, b), (2, -1, 40))
    return g.partition(y=g.eltwise("tanh", g.apply(lang.operator()(squared_relu), h, gain=0.1)))


def test_a_pointwise_operator_is_the_epilogue_of_a_matmul_in_a_bundle_too(tmp_path):
    [kernel] = (problem := layer()).kernels
    assert kernel.like.constants == ("wei",)
    given = drawn(problem)
    h = given["x"] @ given["w"].T + given["b"]
    tw.export([problem], tmp_path / "bundle")
    for kernel in (tw.compile(problem), tw.deploy.load(tmp_path / "bundle").kernel(problem)):
        np.testing.assert_allclose(kernel(**given), np.tanh(0.1 * h.clip(0) * h), atol=1e-5)
    [kernel] = layer(tw.Size("rows_", 1, 64), "bf16").kernels
    assert kernel.like.src.type == kernel.like.wei.type == "bf16"


def graph_of_neighbours(dtype):
    g, operator = tw.Graph(), lang.operator(constants=["y"])(similarities)
    x, y = g.input("x", (5, 24), dtype), g.input("y", (19, 24), dtype, "ba")
    dots = g.apply(operator, g.eltwise("gelu_erf", x), y)
    parts = g.apply(lang.operator()(centered), g.binary("mul", dots, g.eltwise("logistic", dots)))
    return g.partition(rest=parts["rest"], mean=parts["mean"])


def test_elementwise_neighbours_join_an_operator_that_keeps_its_schedule():
    torch = pytest.importorskip("torch")
    problem = graph_of_neighbours("f32")
    assert len(problem.kernels) == 2
    assert len(graph_of_neighbours("bf16").kernels) == 3  # A computed factor would be f32.
    x, y = map(torch.tensor, drawn(problem).values())
    rest, mean = tw.compile(problem)(x=x, y=y)
    h = torch.nn.functional.silu(torch.nn.functional.gelu(x) @ y.T)
    torch.testing.assert_close((rest, mean), (h - h.mean(1, True), h.mean(1, True)))


def test_an_operator_in_a_graph_is_checked_and_its_mistakes_are_named():
    g, operator = tw.Graph(), lang.operator(reference=lambda x, gain: x)(squared_relu)
    x = g.input("x", (5, 7))
    with pytest.raises(WrongResultError, match="fails its check"):
        tw.compile(g.partition(y=g.apply(operator, x)))
    with pytest.raises(InputError, match="squared_relu takes a tensor for each of x"):
        g.apply(operator, x, x)
    with pytest.raises(InputError, match=r"--gian=2.* is not an option"):
        g.apply(operator, x, gian=2)


def test_python_cannot_branch_on_whether_a_run_time_size_is_a_number():
    @lang.operator()
    def branching(x):
        (n,) = lang.shape(x)
        return lang.compute((n,), lambda i: x[i] * (2.0 if n == 8 else 1.0))

    assert branching((tw.Size("n", 9, 64),)).ranges
    with pytest.raises(UnsupportedError, match="cannot branch on a size"):
        branching((tw.Size("n", 1, 64),))


CELL = """
from tilewright import lang

def doubled(value):
    return value * FACTOR

FACTOR = 2.0

@lang.operator()
def from_a_cell(x):
    return lang.compute(lang.shape(x), lambda i: doubled(x[i]))
"""


def test_one_from_a_notebook_is_tuned_and_so_is_one_that_is_fused(tmp_path):
    exec(compile(CELL, "<cell>", "exec"), scope := {"__name__": "__main__"})
    problems, db = [scope["from_a_cell"]((100,)), layer()], tmp_path / "tuning.db"
    tw.tune(problems, db, trials=1, progress=False)
    assert [tw.deploy.query(db, problem).kind for problem in problems] == ["exact"] * 2
