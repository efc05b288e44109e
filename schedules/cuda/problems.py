"""How a problem changes on its way to a GPU. The result is what kernels and records are for."""

from dataclasses import replace

from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.schedules.cuda.gating import with_gates
from tilewright.schedules.cuda.scores import with_float_scores
from tilewright.schedules.gpu.shape import FP8, HALVES


def on_gpu(problem: Problem) -> Problem:
    """Dense weights that wgmma can read as they lie are not packed, so their layout joins the key.
    And fp8 products go to the tensor cores, whose sums are `relaxed`, unless `f32` is asked for.
    A graph's gated pairs of products become one kernel each."""
    if isinstance(problem, Network):
        problem = with_float_scores(problem)
        steps = (replace(step, problem=on_gpu(step.problem)) for step in problem.steps)
        return replace(problem, steps=with_gates(list(steps)))
    names = ("query", "key", "value") if problem.driver == "sdpa" else ("src", "wei")
    if not all(name in problem.inputs for name in names):
        return problem
    fp8 = all(problem.inputs[name].type in FP8 for name in names)
    if fp8 and problem.attributes.acc_mode == "strict":
        problem = replace(problem, attributes=replace(problem.attributes, acc_mode="relaxed"))
    if problem.driver == "sdpa":
        return problem
    src, wei = problem.inputs["src"], problem.inputs["wei"]
    along_sum = len(wei.shape) - 2 if problem.driver == "matmul" else 1
    readable = wei.type in HALVES or wei.order[-1] == along_sum
    dense = src.type.bits == wei.type.bits and not wei.layout.blocks
    if problem.driver in ("matmul", "ip") and dense and readable:
        return problem.in_place_weights()
    return problem
