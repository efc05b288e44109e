"""The gradient of local response normalization.

With dst = src * base^-beta, an element moves its own result, and through the base those of its
window. Windows are symmetric, so these are the ones that it is in.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, all_of, compute, guarded, let
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.reductions import reduced
from tilewright.kernels.parameters import number
from tilewright.problems.drivers.lrn import LocalResponseNormalization
from tilewright.problems.gradient import Gradient


def declare(problem: Gradient[LocalResponseNormalization]) -> Declaration:
    lrn, inputs = problem.forward, placeholders(problem)
    dy, x, offset = inputs["diff_dst"], inputs["src"], number(lrn, inputs, "k")
    shape, dims, reach = lrn.src.shape, lrn.window_dims, (lrn.size - 1) // 2
    alpha: Expr | float = number(lrn, inputs, "alpha") / lrn.size ** len(dims)

    def window(name: str, value: Callable[..., Expr]) -> Tensor:
        def tap(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
            place = [i + k[dims.index(d)] - reach if d in dims else i for d, i in enumerate(at)]
            inside = all_of(tirx.And(place[d] >= 0, place[d] < shape[d]) for d in dims)
            return guarded(inside, value(*place))

        return reduced(shape, [2 * reach + 1] * len(dims) or [1], tap, name)

    squares = window("squares", lambda *at: let(x(*at), lambda x: x * x))
    bases = compute(shape, lambda *at: squares(*at) * alpha + offset, "bases")

    def direct(*at: Expr) -> Expr:
        if lrn.beta == 0.75:
            return let(tirx.sqrt(bases(*at)), lambda root: dy(*at) / (root * tirx.sqrt(root)))
        return dy(*at) * activation("pow", bases(*at), 1, -lrn.beta)

    # A sum of one term is kept, where anything else would be computed again at every tap.
    pulls = reduced(shape, [1], lambda at, _: direct(*at) * x(*at) / bases(*at), "pulls")
    pulled = window("pulled", pulls)

    def value(*at: Expr) -> Expr:
        return direct(*at) - x(*at) * pulled(*at) * (2 * alpha * lrn.beta)

    return Declaration(problem, {"diff_src": compute(shape, value, "result")})
