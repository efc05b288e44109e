"""Recurrent layers against their reference."""

import pytest

import tilewright as tw
from support import assert_right
from support.training_cases import RECURRENT
from tilewright.kernels import rnn_cells
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.check.inputs import random_inputs


@pytest.mark.parametrize("prop", ["FWD_D", "BWD_DW"])
@pytest.mark.parametrize("text", RECURRENT)
def test_training(text, prop):
    assert_right(text.replace("rnn ", f"rnn --prop={prop} "))


@pytest.mark.parametrize(
    "text",
    [
        "rnn --alg=VANILLA_LSTM --cfg=u8u8u8f32 --scaling=per_oc l3t3mb4sic64",
        "rnn --alg=VANILLA_GRU --cfg=f32s8f32s8 --direction=sum t3mb4sic64",
        "rnn --prop=BWD_DW --flags=O --alg=VANILLA_AUGRU t3mb4sic64",
    ],
)
def test_blocks_of_columns(text):
    assert_right(text, config={"blocks": 2}, threads=2)


def test_backward_with_one_hidden_unit():
    assert_right("rnn --prop=BWD_DW --alg=VANILLA_GRU t2mb1sic1")


@pytest.mark.parametrize(("cfg", "factor"), [("f32", 1.001), ("bf16", 1.1), ("u8u8u8u8", 1.3)])
def test_a_wrong_gate_fails_the_check(monkeypatch, cfg, factor):
    right = rnn_cells._sigmoid
    monkeypatch.setattr(rnn_cells, "_sigmoid", lambda x: right(x) * factor)
    with pytest.raises(WrongResultError):
        assert_right(f"rnn --alg=VANILLA_LSTM --cfg={cfg} t4mb3sic32")


def test_the_workspace_of_another_problem_is_refused():
    forward = tw.problem("rnn --prop=FWD_D --alg=LBR_GRU t2mb1sic4")
    backward = tw.problem("rnn --prop=BWD_DW --alg=VANILLA_GRU t2mb1sic4")
    workspace = tw.compile(forward)(**random_inputs(forward)).workspace
    with pytest.raises(tw.InputError, match=r"workspace has shape \(1, 1, 2, 4, 1, 4\)"):
        tw.compile(backward)(**random_inputs(backward) | {"workspace": workspace})
