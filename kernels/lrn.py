"""Local response normalization."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tvm import tirx

from tilewright.dsl.expr import Expr, all_of, compute, guarded, let, read
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.quantization import real
from tilewright.dsl.expr.reductions import reduced
from tilewright.kernels import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected_activations import activated
from tilewright.kernels.expected_sums import sum_error
from tilewright.kernels.parameters import examples as examples
from tilewright.kernels.parameters import given, number
from tilewright.problems.drivers.lrn import LocalResponseNormalization


def _dims(problem: LocalResponseNormalization) -> list[int]:
    return [1] if problem.alg == "across" else list(range(2, len(problem.src.shape)))


def declare(problem: LocalResponseNormalization) -> Declaration:
    inputs = placeholders(problem)
    src, shape, dims = inputs["src"], problem.src.shape, _dims(problem)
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


def reference(
    problem: LocalResponseNormalization, inputs: Mapping[str, Array]
) -> dict[str, Bounds]:
    x, reach = expected.wide(inputs["src"]), (problem.size - 1) // 2
    total, count = x * x, problem.size ** len(_dims(problem))
    for dim in _dims(problem):
        padded = np.pad(total, [(reach, reach) if d == dim else (0, 0) for d in range(x.ndim)])
        total = sliding_window_view(padded, 2 * reach + 1, dim).sum(-1)
    alpha, k = (given(problem, inputs, name) for name in ("alpha", "k"))
    base = Bounds.around(total * alpha / count).widened(sum_error(count) / EPSILON + 2)
    factor = activated(expected.plus(base, np.array([k], np.float32)), "pow", 1, -problem.beta)
    return {"dst": expected.binary("mul", factor, x)}
