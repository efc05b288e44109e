"""Each primitive in NumPy, with bounds on its error. It shares no code with the declaration."""

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from tilewright.kernels.reference import (
    conv,
    elementwise,
    inputs,
    pointwise,
    products,
    rnn,
    rows,
    sdpa,
    staged,
    windows,
)
from tilewright.kernels.reference.backward import elementwise as backward_elementwise
from tilewright.kernels.reference.backward import layers as backward_layers
from tilewright.kernels.reference.backward import rows as backward_rows
from tilewright.kernels.reference.backward import sdpa as backward_sdpa
from tilewright.kernels.reference.backward import windows as backward_windows
from tilewright.kernels.reference.bounds import Array, Bounds
from tilewright.problems.custom import Custom
from tilewright.problems.problem import Problem
from tilewright.problems.staged import Staged

_NORMALIZATIONS = ("bnorm", "gnorm", "lnorm")
REFERENCES: dict[str, Callable[..., Mapping[str, Bounds]]] = {
    "matmul": products.matmul,
    "ip": products.ip,
    "brgemm": products.brgemm,
    "grouped": products.grouped,
    "sparse": products.sparse,
    "eltwise": elementwise.eltwise,
    "binary": elementwise.binary,
    "pointwise": pointwise.pointwise,
    "prelu": elementwise.prelu,
    "concat": elementwise.concat,
    "shuffle": elementwise.shuffle,
    "reorder": elementwise.reorder,
    "pool": windows.pool,
    "lrn": windows.lrn,
    "resampling": windows.resampling,
    "softmax": rows.softmax,
    "reduction": rows.reduction,
    "dynamic_quantize": rows.dynamic_quantize,
    "sum": elementwise.weighted_sum,
    "conv": conv.reference,
    "deconv": conv.reference,
    "sdpa": sdpa.reference,
    "rnn": rnn.reference,
    **dict.fromkeys(_NORMALIZATIONS, rows.normalization),
    "backward.ip": backward_layers.ip,
    "backward.conv": backward_layers.conv,
    "backward.eltwise": backward_elementwise.eltwise,
    "backward.prelu": backward_elementwise.prelu,
    "backward.shuffle": backward_elementwise.shuffle,
    "backward.pool": backward_windows.pool,
    "backward.lrn": backward_windows.lrn,
    "backward.resampling": backward_windows.resampling,
    "backward.softmax": backward_rows.softmax,
    "backward.deconv": backward_layers.conv,
    "backward.sdpa": backward_sdpa.reference,
    **{f"backward.{name}": backward_rows.normalization for name in _NORMALIZATIONS},
}


def expected(problem: Problem, given: Mapping[str, Array]) -> Mapping[str, Bounds]:
    """What each output must be before it is rounded to its type.

    Every one of `problem.inputs` is given, in its logical shape and own dtype.
    """
    with np.errstate(all="ignore"):
        if isinstance(problem, Custom):
            from tilewright.kernels.reference import custom

            return custom.reference(problem, given)
        if isinstance(problem, Staged):
            first = expected(problem.first, {name: given[name] for name in problem.first.inputs})
            return staged.reference(problem, given, first["dst"])
        return REFERENCES[problem.driver](problem, given)


@lru_cache(maxsize=1)
def examples(problem: Problem, seed: int) -> Mapping[str, Array]:
    """Random values for those inputs that must have some structure, such as indices."""
    if isinstance(problem, Custom):
        from tilewright.kernels.reference import custom

        return custom.examples(problem, np.random.default_rng(seed))
    return inputs.structured(problem, np.random.default_rng(seed))
