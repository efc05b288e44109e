"""A user's operator: its own NumPy function, or else TVM's plain loops for its expression.

This is the one reference that reads a declaration, and it is imported only when it is needed.
"""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np
import tvm
import tvm_ffi
from tvm import te, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    compute,
    element,
    index,
    inline,
    is_reduction,
    let,
    map_reads,
    shape_of,
    substitute,
    type_of,
    unflatten,
)
from tilewright.dsl.expr.reductions import extents_of
from tilewright.kernels.custom import traced
from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds
from tilewright.problems.custom import Custom, blaming
from tilewright.problems.errors import InputError
from tilewright.problems.tensor import TensorSpec

_MARGIN = 8
"""How many times the worst error of plain float32 loops a kernel may have."""
_LEAST_ERRORS, _MOST_DRAWS = 64, 16
"""The worst of a few errors may be small by luck, so a small output is computed several times."""
_MOST_TERMS, _SAMPLES = 1 << 30, 1 << 13
"""Beside an author's reference, loops over more terms compute only a sample of each output."""
_SCATTER = 2654435761  # a prime
_DOMAINS: tuple[Callable[[Array], Array], ...] = (
    lambda x: x,
    lambda x: np.abs(x) + 0.125,
    lambda x: np.abs(np.tanh(x)) * 0.875 + 0.0625,
    lambda x: np.abs(x) + 1.125,
)
"""Where to look for inputs: anywhere, above zero, between zero and one, and above one."""


def examples(problem: Custom, rng: np.random.Generator) -> dict[str, Array]:
    """The author's inputs, or else the random ones on which the most results are finite."""
    drawn = {name: _drawn(spec, rng) for name, spec in problem.inputs.items()}
    if own := problem.operator.inputs:
        with blaming(own):
            given = own(**drawn, **dict(problem.parameters))
            if not isinstance(given, Mapping) or given.keys() - drawn.keys():
                raise InputError(f"inputs must return a dict of some of {', '.join(drawn)}")
            return _stored(problem, {**drawn, **given})
    loops, best, most = _unscheduled(problem, "float32"), drawn, -1.0
    for move in _DOMAINS:
        inputs = _stored(problem, {name: move(values) for name, values in drawn.items()})
        finite = np.mean([np.isfinite(result).mean() for result in loops(inputs).values()])
        if finite > most:
            best, most = inputs, float(finite)
        if most == 1:
            break
    return best


def _drawn(spec: TensorSpec, rng: np.random.Generator) -> Array:
    if not spec.type.is_integer:
        return rng.standard_normal(spec.shape, np.float32)
    least, greatest = spec.type.limits if spec.type.bits <= 8 else (-100, 100)
    return rng.integers(least, greatest, spec.shape, np.int32, endpoint=True)


def _stored(problem: Custom, values: Mapping[str, Array]) -> dict[str, Array]:
    specs = problem.inputs.items()
    return {n: np.broadcast_to(values[n], spec.shape).astype(spec.dtype) for n, spec in specs}


def reference(problem: Custom, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    rough, precise = (_unscheduled(problem, real) for real in ("float32", "float64"))
    expected = exact = precise(inputs)
    if own := problem.operator.reference:
        wide = {name: array.astype(np.float64) for name, array in inputs.items()}
        with blaming(own):
            given = own(**wide, **dict(problem.parameters))
        expected = dict(given) if isinstance(given, Mapping) else {"dst": given}
    pairs, rng = [(rough(inputs), exact)], np.random.default_rng(0)
    fewest = min(prod(spec.shape) for spec in problem.outputs.values())
    terms = sum(array.size for array in inputs.values())
    for _ in range(min(_MOST_DRAWS, _LEAST_ERRORS // fewest, 2**24 // terms)):
        nudged = {name: _nudged(array, problem.inputs[name], rng) for name, array in inputs.items()}
        pairs.append((rough(nudged), precise(nudged)))
    bounds = {}
    for name, spec in problem.outputs.items():
        if name not in expected:
            raise InputError(f"the reference must give a dict of {', '.join(problem.outputs)}")
        if np.shape(value := expected[name]) != spec.shape:
            raise InputError(f"the reference gives {name} {np.shape(value)}, not {spec.shape}")
        gaps = np.abs([single[name].astype(np.float64) - double[name] for single, double in pairs])
        error = _MARGIN * gaps.max(initial=0, where=np.isfinite(gaps))
        if exact[name].dtype.kind == "f":
            size = exact[name] if exact[name].shape == spec.shape else value
            error += 2 * _MARGIN * EPSILON * np.abs(size) + TINY
        bounds[name] = Bounds.around(np.asarray(value, np.float64), error)
    return bounds


def _nudged(values: Array, spec: TensorSpec, rng: np.random.Generator) -> Array:
    """Nearly the same floats, which round otherwise."""
    if spec.type.is_integer:
        return values
    return values.astype(np.float32) * np.float32(rng.uniform(0.999, 1))


def _unscheduled(problem: Custom, real: str) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """TVM's own scalar loops for the expression, which share none of our lowering."""
    _, declaration, trace = traced(problem, real, plain=True, keeps_nan=False)
    given, outputs = trace.inputs, declaration.outputs
    sums = filter(is_reduction, declaration.tensors())
    terms = sum(prod([*shape_of(t), *extents_of(t.op.body[0]).values()]) for t in sums)
    if problem.operator.reference and terms > _MOST_TERMS:
        outputs = {name: _sample(tensor) for name, tensor in outputs.items()}
    function = te.create_prim_func([*given.values(), *outputs.values()])
    body = tvm_ffi.structural_map(function.body, ((tirx.Min, tirx.Max), _keeping_nan))
    with blaming(problem.operator.function):
        loops = tvm.compile(function.with_body(body), "llvm")

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        operands = [
            tvm.runtime.tensor(inputs[n].astype(str(t.dtype), "C")) for n, t in given.items()
        ]
        results = {n: tvm.runtime.empty(shape_of(t), str(t.dtype)) for n, t in outputs.items()}
        loops(*operands, *results.values())
        return {name: result.numpy() for name, result in results.items()}

    return run


def _sample(tensor: Tensor) -> Tensor:
    """Elements from all over a tensor, with only those of its last reductions that they read."""
    if prod(shape := shape_of(tensor)) <= _SAMPLES:
        return tensor
    number = tirx.Var("number", INDEX)

    def along(value: Expr, name: str) -> Tensor:
        return compute([_SAMPLES], lambda i: substitute(value, {number: i}), name)

    def narrowed(source: Tensor, at: list[Expr]) -> Expr | None:
        if not is_reduction(source):
            return None
        # A read under a condition may lie outside.
        at = [tirx.max(tirx.min(i, n - 1), 0) for i, n in zip(at, shape_of(source), strict=True)]
        return along(element(source, at), f"{source.name}_sample")(number)

    at = unflatten(number * index(_SCATTER) % prod(shape), shape)
    return along(map_reads(inline(tensor(*at)), narrowed), tensor.name)


def _keeping_nan(extreme: tirx.Min | tirx.Max) -> Expr:
    def either(a: Expr, b: Expr) -> Expr:
        return tirx.Select(tirx.isnan(a) | tirx.isnan(b), a + b, type(extreme)(a, b))

    if "float" not in type_of(extreme):
        return extreme
    return let(extreme.a, lambda a: let(extreme.b, lambda b: either(a, b)))
