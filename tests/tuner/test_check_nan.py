"""A check must compare some number: NaN matches NaN, whatever the kernel computes."""

import numpy as np
import pytest

from support.kernels import assert_right
from tilewright import lang
from tilewright.problems import parse
from tilewright.tuner.check import inputs
from tilewright.tuner.check.case import Case, VacuousCheckError
from tilewright.tuner.check.errors import WrongResultError


@lang.operator()
def summed_logs(x):
    return lang.reduce((8, 1), 100, lambda i, _, k: lang.log(x[i, k] - 1e6))


def test_an_operator_that_gives_only_nan_needs_inputs(monkeypatch):
    problem = parse("summed_logs 8x100")
    with pytest.raises(VacuousCheckError, match="every value of dst is NaN"):
        Case(problem)
    monkeypatch.setattr(inputs, "examples", lambda *_: {"x": 1e6 + 1})
    case = Case(problem)
    case.check(lambda: case.buffers["dst"].write(np.zeros((8, 1), np.float32)))


@pytest.mark.parametrize("text", ["eltwise --alg=log 1", "matmul --attr-post-ops=sqrt 1x9:9x1"])
def test_a_primitive_gets_inputs_on_which_it_gives_a_number(text):
    for seed in range(8):
        case = Case(parse(text), seed)
        with pytest.raises(WrongResultError):
            case.check(lambda dst=case.buffers["dst"]: dst.read().fill(np.nan))


def test_nan_passes_where_it_is_the_only_result():
    assert np.isnan(assert_right("lnorm --dir=FWD_I --eps=0 3x1")).all()
