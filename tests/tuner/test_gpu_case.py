"""Large problems are checked against the reference of one period. No GPU is needed to see how."""

import numpy as np
import pytest

from tilewright.kernels.reference import expected
from tilewright.problems import parse
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.check.gpu_case import RepeatedCase, case_for, period_of


def repeated(text):
    problem = parse(text)
    return RepeatedCase(problem, period_of(problem))


def computing(case, spoil=lambda values: None):
    """Stands in for a kernel, with the reference of the whole problem."""

    def run():
        inputs = {name: case.buffers[name].read() for name in case.problem.inputs}
        values = np.array(expected(case.problem, inputs)["dst"].value)
        spoil(values)
        case.buffers["dst"].write(values.astype(case.problem.dst.dtype))

    return run


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("matmul --dt=bf16 --wtag=ba --bia-dt=f32 --attr-post-ops=sum 600x8:8x520", (509, 509)),
        ("matmul --attr-post-ops=add:f32:per_tensor 5x4x7x8:1x4x8x9", (3, 3, 7, 9)),
        ("matmul --dt=s8:s8:f32 --attr-scales=wei:per_ocic:f32:32x128 510x32:32x640", (509, 640)),
        ("sdpa --mask=buffer 4x10x5x8:4x5x8x6:4x5x6x8", (3, 6, 5, 8)),
        ("sdpa --mask=causal_top_left 1x4x520x4:1x4x4x520:1x4x520x4", (1, 3, 520, 4)),
        ("conv --stag=aBx8b mb7ic3ih5oc4kh3", (3, 4, 3, 3)),
        ("softmax --inplace=true 600x5", (509, 5)),
    ],
)
def test_one_period_bounds_the_whole_result(text, shape):
    case = repeated(text)
    assert period_of(case.problem).dst.shape == shape
    assert case.check(computing(case)) < 0.01


@pytest.mark.parametrize("at", [(0, 0), (599, 3), (3, 519), (599, 519)])
def test_one_wrong_element_in_any_period_is_found(at):
    case = repeated("matmul 600x8:8x520")

    def spoil(values):
        values[at] += 0.01

    with pytest.raises(WrongResultError, match="1 of"):
        case.check(computing(case, spoil))


def test_an_unwritten_output_is_found():
    with pytest.raises(WrongResultError, match="is nan"):
        repeated("matmul 600x8:8x520").check(lambda: None)


@pytest.mark.parametrize("text", ["softmax --axis=0 600x5", "bnorm --dir=FWD_I mb600ic2ih2"])
def test_an_axis_that_is_summed_over_stays_whole(text):
    problem = parse(text)
    assert period_of(problem) is problem


def test_only_large_problems_repeat():
    assert not isinstance(case_for(parse("eltwise --alg=relu 600x64")), RepeatedCase)
    assert isinstance(case_for(parse("eltwise --alg=relu 20000x64")), RepeatedCase)


@pytest.mark.parametrize(
    ("text", "shape", "spoiled"),
    [
        ("sdpa --dir=BWD_D 4x10x520x4:4x5x4x6:4x5x6x4", (3, 6, 520, 4), "diff_value"),
        ("conv --dir=BWD_D mb7ic3ih5oc4kh3", (3, 4, 3, 3), "diff_src"),
        ("conv --dir=BWD_WB mb5ic9ih5oc16kh3", (5, 7, 3, 3), "diff_wei"),
        ("deconv --dir=BWD_WB g1mb5ic9ih3oc16kh3", (5, 7, 5, 5), "diff_wei"),
        ("conv --dir=BWD_WB g5mb4ic10ih5oc15kh3", (4, 9, 3, 3), "diff_bia"),
        ("ip --dir=BWD_WB mb520ic3oc520", (520, 509), "diff_wei"),
    ],
)
def test_a_gradient_repeats_along_what_it_keeps_and_each_output_is_checked(text, shape, spoiled):
    case = repeated(text)
    assert period_of(case.problem).forward.dst.shape == shape
    inputs = {name: case.buffers[name].read() for name in case.problem.inputs}
    results = {name: np.float32(x.value) for name, x in expected(case.problem, inputs).items()}

    def run():
        for name, values in results.items():
            case.buffers[name].write(values)

    assert case.check(run) < 0.01
    results[spoiled].flat[-1] += 0.1
    with pytest.raises(WrongResultError, match=spoiled):
        case.check(run)
