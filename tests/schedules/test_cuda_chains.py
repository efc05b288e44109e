"""Gradients, recurrences, graphs and bundles on a GPU."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_right, machine_or_skip, training_cases
from support.graphs import gated_mlp

pytestmark = pytest.mark.gpu

FORWARD = training_cases.RECURRENT
BACKWARD = [text.replace("rnn ", "rnn --prop=BWD_DW ") for text in FORWARD[2:]]


@pytest.mark.parametrize(
    "text",
    [
        *BACKWARD,
        *FORWARD,
        *training_cases.ATTENTION,
        *training_cases.LAYERS,
        *training_cases.OTHERS,
        *training_cases.GROUPED,
        *training_cases.STAGED[:4],
        "matmul --dt=bf16:bf16:f8_e4m3 --attr-scales=dst:dynamic_fp:f8_e4m3:1x16 9x96:96x48",
    ],
)
def test_the_default(text):
    assert_right(text, "cuda")


@pytest.mark.parametrize("exported", [False, True])
def test_a_graph(exported, tmp_path):
    machine_or_skip("cuda")
    torch, (problem, weights, x, y) = pytest.importorskip("torch"), gated_mlp()
    if exported:
        tw.export([problem], tmp_path, targets=["cuda"])
    kernel = (
        tw.deploy.load(tmp_path).kernel(problem) if exported else tw.compile(problem, target="cuda")
    )
    layer = kernel.bind(**{name: torch.tensor(w).cuda() for name, w in weights.items()})
    np.testing.assert_allclose(layer(x=torch.tensor(x).cuda()).cpu(), y, atol=1e-5)


def test_the_back_end():
    machine_or_skip("cuda")
    torch = pytest.importorskip("torch")
    layers = torch.nn.LayerNorm(64), torch.nn.Linear(64, 128), torch.nn.GELU()
    model, x = torch.nn.Sequential(*layers).cuda().half(), torch.randn(2, 20, 64).cuda().half()
    with torch.no_grad():
        got = torch.compile(model, backend="tilewright", options={"db": None})(x)
        torch.testing.assert_close(got, model(x), atol=4e-3, rtol=4e-3)
        assert tw.pytorch.explain(model, x).share == 1
