"""Local response normalization."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.expr import Expr, all_of, compute, guarded, let, read
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.quantization import real
from tilewright.dsl.expr.reductions import reduced
from tilewright.kernels.parameters import number
from tilewright.problems.drivers.lrn import LocalResponseNormalization


def declare(problem: LocalResponseNormalization) -> Declaration:
    inputs = placeholders(problem)
    src, shape, dims = inputs["src"], problem.src.shape, problem.window_dims
    alpha, offset = (number(problem, inputs, name) for name in ("alpha", "k"))
    reach = (problem.size - 1) // 2

    def square(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        place = [i + k[dims.index(d)] - reach if d in dims else i for d, i in enumerate(at)]
        inside = all_of(tirx.And(place[d] >= 0, place[d] < shape[d]) for d in dims)
        return guarded(inside, let(real(read(src, *place)), lambda x: x * x))

    window = reduced(shape, [2 * reach + 1] * len(dims) or [1], square, "window")

    def value(*at: Expr) -> Expr:
        x = real(read(src, *at))
        base = window(*at) * (alpha / problem.size ** len(dims)) + offset
        if problem.beta == 0.75:  # AlexNet's, and nearly everyone's since
            return let(tirx.sqrt(base), lambda root: x / (root * tirx.sqrt(root)))
        return x * activation("pow", base, 1, -problem.beta)

    return Declaration(problem, {"dst": compute(shape, value, "result")})
