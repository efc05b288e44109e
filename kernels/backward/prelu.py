"""The gradients of PReLU. At zero, that of src is the slope."""

from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, cast, compute, let, type_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.reductions import along
from tilewright.problems.drivers.prelu import PRelu
from tilewright.problems.gradient import Gradient


def _shared(problem: Gradient[PRelu]) -> list[int]:
    """The dimensions along which elements have one slope."""
    src, wei = problem.forward.src.shape, problem.forward.wei.shape
    return [d for d, size in enumerate(src) if size != wei[d]]


def declare(problem: Gradient[PRelu]) -> Declaration:
    inputs, shape = placeholders(problem), problem.forward.src.shape
    dy, x = inputs["diff_dst"], inputs["src"]

    def to_src(*at: Expr) -> Expr:
        slope = cast(broadcast(inputs["wei"], shape, at), type_of(dy(*at)))
        return let(dy(*at), lambda dy: tirx.Select(x(*at) > 0, dy, dy * slope))

    def to_slope(*at: Expr) -> Expr:
        return let(x(*at), lambda x: tirx.Select(x > 0, tirx.const(0, type_of(x)), x * dy(*at)))

    outputs = {"diff_src": compute(shape, to_src, "result")}
    if "diff_wei" in problem.outputs:
        sums = along(shape, _shared(problem), to_slope, "sums") if _shared(problem) else to_slope
        outputs["diff_wei"] = compute(problem.forward.wei.shape, sums, "slope_gradient")
    return Declaration(problem, outputs)
