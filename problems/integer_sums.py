"""Refusing sums of integers that could pass s32, in which kernels add them up."""

from math import gcd, prod

from tilewright.problems import masks
from tilewright.problems.drivers.brgemm import BatchReduceGemm
from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.drivers.conv import Deconvolution
from tilewright.problems.drivers.layer import Layer
from tilewright.problems.drivers.reorder import Reorder
from tilewright.problems.drivers.rnn import Recurrent
from tilewright.problems.drivers.sparse import Sparse
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.staged import Staged


def refuse_overflow(problem: Problem) -> None:
    """Such a problem still parses, so that a database which has it opens."""
    match problem:
        case Sparse():
            refuse_overflow(problem.dense)
        case Staged():
            refuse_overflow(problem.first)
        case ContractionProblem() if problem.src.type.is_integer:
            _limit(_terms(problem), _size(problem, "src") * _size(problem, "wei"))
        case Recurrent() if problem.src.type.is_integer:
            _limit(max(problem.src.shape[-1], problem.state, problem.hidden), 255 * 128)
        case Reorder():
            for name, mask in problem.compensations:
                terms = prod(masks.apply(~mask, problem.dst.shape))
                _limit(terms, 128 * (128 if name == "s8s8_comp" else 1))


def _limit(terms: int, size: int) -> None:
    if terms > (most := (2**31 - 1) // size):
        raise UnsupportedError(
            f"a sum of {terms} integers of up to {size} can overflow s32; split it into sums of "
            f"at most {most}"
        )


def _size(problem: ContractionProblem, name: str) -> int:
    """The largest magnitude of an operand less its zero point, which is one of its values."""
    least, greatest = problem.inputs[name].type.limits
    return greatest - least if f"{name}_zero_points" in problem.inputs else max(-least, greatest)


def _terms(problem: ContractionProblem) -> int:
    """How many products are added as integers. The parts between scales are added as floats."""
    if isinstance(problem, Layer):
        terms = prod(problem.wei.shape) // max(1, problem.dst.shape[1])
        if isinstance(problem, Deconvolution):  # An output meets one tap in each stride.
            axes = zip(
                problem.wei.shape[::-1],
                problem.strides[::-1],
                problem.dilations[::-1],
                strict=False,
            )
            for taps, stride, dilation in axes:
                terms = terms // taps * -(-taps * gcd(stride, dilation) // stride)
        return terms
    k = problem.src.shape[-1]
    for name, axis in (("src_scales", -1), ("wei_scales", -2)):
        if name in problem.inputs and (groups := problem.inputs[name].shape[axis]) > 1:
            return k // groups
    return k * (problem.src.shape[0] if isinstance(problem, BatchReduceGemm) else 1)
