"""A user's operator. Its reference is its own NumPy function, or else its unscheduled form."""

from collections.abc import Mapping

import numpy as np
import tvm
from tvm import te

from tilewright.dsl.declaration import Declaration, placeholders, value_type
from tilewright.dsl.expr import shape_of
from tilewright.dsl.language import traced
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected_activations import TINY
from tilewright.problems.custom import Custom
from tilewright.problems.errors import InputError

_MARGIN = 8
"""How many times the worst error of plain float32 loops a kernel may have."""


def declare(problem: Custom, plain: bool = False) -> Declaration:
    function, parameters = problem.operator.function, dict(problem.parameters)
    return Declaration(problem, traced(function, placeholders(problem), parameters, plain=plain))


def reference(problem: Custom, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    rough, exact = (_unscheduled(problem, inputs, real) for real in ("float32", "float64"))
    expected = exact
    if own := problem.operator.reference:
        wide = {name: array.astype(np.float64) for name, array in inputs.items()}
        given = own(**wide, **dict(problem.parameters))
        expected = dict(given) if isinstance(given, Mapping) else {"dst": given}
    bounds = {}
    for name, spec in problem.outputs.items():
        if np.shape(value := expected.get(name, ())) != spec.shape:
            raise InputError(f"the reference gives {name} {np.shape(value)}, not {spec.shape}")
        gaps = np.abs(rough[name].astype(np.float64) - exact[name])
        error = _MARGIN * gaps.max(initial=0, where=np.isfinite(gaps))
        if exact[name].dtype.kind == "f":
            error += 2 * _MARGIN * EPSILON * np.abs(exact[name]) + TINY
        bounds[name] = Bounds.around(np.asarray(value, np.float64), error)
    return bounds


def _unscheduled(problem: Custom, inputs: Mapping[str, Array], real: str) -> dict[str, Array]:
    """TVM's own scalar loops for the expression, which share none of our lowering."""
    types = {
        n: value_type(s.type) if s.type.is_integer else real for n, s in problem.inputs.items()
    }
    given = {n: te.placeholder(t.shape, types[n], n) for n, t in placeholders(problem).items()}
    outputs = traced(problem.operator.function, given, dict(problem.parameters), real, plain=True)
    loops = tvm.compile(te.create_prim_func([*given.values(), *outputs.values()]), "llvm")
    operands = [tvm.runtime.tensor(inputs[name].astype(types[name], "C")) for name in given]
    results = {n: tvm.runtime.empty(shape_of(t), str(t.dtype)) for n, t in outputs.items()}
    loops(*operands, *results.values())
    return {name: result.numpy() for name, result in results.items()}
