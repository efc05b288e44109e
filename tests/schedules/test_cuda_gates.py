"""A gated pair of products: its text, its reference, and where a graph makes one kernel of it."""

import numpy as np
import pytest

import tilewright as tw
from support import machine_or_skip
from tilewright.kernels.reference import expected
from tilewright.problems import parse
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.schedules.registry import for_target

GATED = "matmul --attr-post-ops=gate:swish:1 3x5:5x4"


def mlp(ending="plain", columns=4096):
    g = tw.Graph("mlp")
    x = g.input("x", (9, 72), "bf16")
    gate, up = (g.constant(name, (columns, 72), "bf16") for name in ("gate", "up"))
    down = g.constant("down", (72, columns), "bf16")
    if ending == "gate last":
        other = g.linear(x, up)
        active = g.eltwise("swish", g.linear(x, gate), 1)
    else:
        active = g.eltwise("swish", g.linear(x, gate), 1)
        other = g.linear(x, up)
    y = g.linear(g.binary("add" if ending == "added" else "mul", active, other), down)
    if ending == "read again":
        y = g.binary("add", y, g.linear(active, down))
    return g.partition(y=y, **({"active": active} if ending == "result" else {}))


def test_the_text_parses_back_and_names_the_second_weights():
    problem = parse(GATED)
    assert parse(problem.text) == problem
    assert problem.inputs["gate"] == problem.inputs["wei"]


def test_the_reference_is_the_product_of_both():
    rng = np.random.default_rng(0)
    src, wei, gate = (rng.standard_normal(s, np.float32) for s in ((3, 5), (5, 4), (5, 4)))
    dst = expected(parse(GATED), {"src": src, "wei": wei, "gate": gate})["dst"]
    g = src @ gate
    np.testing.assert_allclose(dst.value, (src @ wei) * g / (1 + np.exp(-g)), rtol=1e-4)
    assert (dst.high - dst.low).max() < 1e-4


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("conv --attr-post-ops=gate mb1ic8oc8ih5kh3", "only a dense or grouped matmul"),
        ("matmul --attr-post-ops=gate+gate 3x5:5x4", "only one"),
        ("matmul --attr-post-ops=gate:sum 3x5:5x4", "takes an eltwise op"),
        ("matmul --dt=s8:s8:f32 --attr-post-ops=gate 3x5:5x4", "one float type"),
    ],
)
def test_a_gate_out_of_place_is_refused(text, reason):
    with pytest.raises(InputError, match=reason):
        parse(text)


def test_a_cpu_refuses_it_by_name():
    with pytest.raises(UnsupportedError, match="gate post-op needs a GPU"):
        tw.compile(GATED)


@pytest.mark.parametrize(
    ("ending", "columns", "joins"),
    [
        ("plain", 4096, True),
        ("gate last", 4096, True),
        ("plain", 64, False),
        ("added", 4096, False),
        ("read again", 4096, False),
        ("result", 4096, False),
    ],
)
def test_a_graph_joins_the_products_only_if_nothing_else_needs_the_first(ending, columns, joins):
    problem = mlp(ending, columns)
    adapted = for_target(problem, "cuda")
    assert len(adapted.steps) == len(problem.steps) - joins
    assert for_target(adapted, "cuda") == adapted


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["plain", "gate last", "read again"])
def test_the_graph_computes_what_was_written(ending):
    machine_or_skip("cuda")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    shapes = {"x": (9, 72), "gate": (4096, 72), "up": (4096, 72), "down": (72, 4096)}
    given = {name: (torch.randn(shape) / 3).bfloat16().cuda() for name, shape in shapes.items()}
    x, gate, up, down = (tensor.double() for tensor in given.values())
    active = torch.nn.functional.silu(x @ gate.T)
    wanted = (active * (x @ up.T) + active * (ending == "read again")) @ down.T
    got = tw.compile(mlp(ending), target="cuda")(**given)
    assert (got - wanted).norm() < 8e-3 * wanted.norm()
