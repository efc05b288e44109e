"""A user's operator: its own NumPy function, or else TVM's plain loops for its expression.

This is the one reference that reads a declaration, and it is imported only when it is needed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import prod

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, s_tir, te, tirx

from tilewright.dsl.expr import (
    INDEX,
    TRANSCENDENTALS,
    Expr,
    Tensor,
    compute,
    element,
    find,
    index,
    inline,
    is_call,
    is_reduction,
    let,
    map_reads,
    reads_in,
    shape_of,
    substitute,
    type_of,
    unflatten,
)
from tilewright.dsl.expr.reads import clamped
from tilewright.dsl.expr.recurrences import SCAN, Scan, is_extern, is_scan
from tilewright.dsl.expr.reductions import extents_of, is_carried
from tilewright.kernels.custom import traced
from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, anything_where
from tilewright.kernels.reference.custom_attention import SLACK, some_rows
from tilewright.problems.custom import Custom, blaming
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.tensor import TensorSpec

_MARGIN = 8
"""How many times the worst error of plain float32 loops a kernel may have."""
_LEAST_ERRORS, _MOST_DRAWS = 64, 16
"""The worst of a few errors may be small by luck, so a small output is computed several times."""
_MOST_TERMS, _SAMPLES = 1 << 30, 1 << 13
"""Beside an author's reference, loops over more terms compute only a sample of each output."""
_SCATTER = 2654435761  # a prime
_SKIPPED = [
    *("s_tir.CompactBufferAllocation", "s_tir.StmtSimplify", "tirx.StmtSimplify"),
    *("tirx.RemoveNoOp", "s_tir.HoistIfThenElse", "s_tir.RenormalizeSplitPattern"),
]
"""Passes that gain nothing on plain loops, and can take minutes over a chain of choices."""
_JITTER = 2.0**-17
_Loops = Callable[[Mapping[str, Array]], dict[str, Array]]
_DOMAINS: tuple[Callable[[Array], Array], ...] = (
    lambda x: x,
    lambda x: np.abs(x) + 0.125,
    lambda x: np.abs(np.tanh(x)) * 0.875 + 0.0625,
    lambda x: np.abs(x) + 1.125,
    lambda x: -np.abs(x) - 0.125 if x.dtype.kind == "f" else x,
)
"""Where to look for inputs: anywhere, above zero, between zero and one, above one, below zero."""
_RUNAWAY = 2.0**24
"""A scan that grows so far has errors that would hide those of its other elements."""


def examples(problem: Custom, rng: np.random.Generator) -> dict[str, Array]:
    """The author's inputs, or else the random ones on which the most results are finite."""
    tensors = traced(problem)[1].tensors()
    drawn = {
        name: _drawn(spec, rng, _reach(name, tensors)) for name, spec in problem.inputs.items()
    }
    if own := problem.operator.inputs:
        with blaming(own):
            given = own(**drawn, **dict(problem.parameters))
            if not isinstance(given, Mapping) or given.keys() - drawn.keys():
                raise InputError(f"inputs must return a dict of some of {', '.join(drawn)}")
            return _stored(problem, {**drawn, **given})
    loops, best, most = _unscheduled(problem, "float32"), drawn, -1.0
    limit = _RUNAWAY if any(map(is_scan, tensors)) else np.inf
    for move in _DOMAINS:
        inputs = _stored(problem, {name: move(values) for name, values in drawn.items()})
        finite = np.mean([(np.abs(result) < limit).mean() for result in loops(inputs).values()])
        if finite > most:
            best, most = inputs, float(finite)
        if most == 1:
            break
    return best


def _reach(name: str, tensors: Sequence[Tensor]) -> int:
    """The longest dimension that `take` indexes with an input, or else 0."""
    reads = (read for tensor in tensors for read in reads_in(tensor.op.body[0]))
    places = (place for table, at in reads for place in zip(at, shape_of(table), strict=True))
    taken = ((reads_in(i), size) for i, size in places if clamped(i, size) is not None)
    return max(
        (size for sources, size in taken if [t.name for t, _ in sources] == [name]), default=0
    )


def _drawn(spec: TensorSpec, rng: np.random.Generator, reach: int) -> Array:
    """Indices cover their table, and now and then miss it."""
    if not spec.type.is_integer:
        return rng.standard_normal(spec.shape, np.float32)
    least, greatest = spec.type.limits if spec.type.bits <= 8 else (-100, 100)
    if spec.type.bits > 8 and 0 < reach < 2**30:
        least, greatest = -1 - reach // 32, reach + reach // 32
    values = rng.integers(least, greatest, spec.shape, np.int32, endpoint=True)
    # Booleans are u8, and must be false often enough.
    return values * (rng.random(spec.shape) > 0.25) if spec.type is DType.U8 else values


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
    bounds, open_choices = {}, _near_ties(problem, inputs, precise, exact)
    drifts = _drifts(problem, inputs, exact)
    for name, spec in problem.outputs.items():
        if name not in expected:
            raise InputError(f"the reference must give a dict of {', '.join(problem.outputs)}")
        if np.shape(value := expected[name]) != spec.shape:
            raise InputError(f"the reference gives {name} {np.shape(value)}, not {spec.shape}")
        gaps = np.abs([single[name].astype(np.float64) - double[name] for single, double in pairs])
        is_open = open_choices.get(name, np.array(False))
        error = _MARGIN * gaps.max(initial=0, where=np.isfinite(gaps) & ~is_open)
        if exact[name].dtype.kind == "f":
            size = exact[name] if exact[name].shape == spec.shape else value
            error += 2 * _MARGIN * EPSILON * np.abs(size) + TINY + drifts.get(name, 0)
        if (slack := exact.get(SLACK)) is not None:
            value, error = (
                np.where(slack < 0, 0, value),
                np.where(slack >= 0, error + slack, np.inf),
            )
        bounds[name] = Bounds.around(np.asarray(value, np.float64), error)
        if is_open.any():
            bounds[name] = anything_where(is_open, bounds[name])
    return bounds


def _drifts(
    problem: Custom, inputs: Mapping[str, Array], exact: Mapping[str, Array]
) -> dict[str, Array]:
    """How far each element moves if every transcendental errs the same way, by the 2 ulp that a
    kernel's may. A scan compounds that at each step, where the C library's errors cancel."""
    tensors = traced(problem)[1].tensors()
    calls = (call for tensor in tensors for call in find(tensor.op.body[0], ir.Call))
    if not (any(map(is_scan, tensors)) and any(is_call(c, *TRANSCENDENTALS) for c in calls)):
        return {}
    moved = _unscheduled(problem, "float64", 4 * EPSILON)(inputs)
    return {name: np.nan_to_num(np.abs(moved[name] - exact[name]), posinf=0) for name in moved}


def _near_ties(
    problem: Custom, inputs: Mapping[str, Array], precise: _Loops, exact: Mapping[str, Array]
) -> dict[str, Array]:
    """The elements that jump when inputs move by a few roundings, as where two terms of an argmax
    nearly tie. Equal inputs stay equal, so a true tie is still checked."""
    if not any(map(_jumps, traced(problem)[1].tensors())):
        return {}

    def moved(values: Array, by: float) -> Array:
        wide = values.astype(np.float64)
        noise = np.cos(wide.astype(np.float32).view(np.int32))
        return np.asarray(wide * (1 + by * noise))

    floats = [name for name, spec in problem.inputs.items() if not spec.type.is_integer]
    up, down = (
        precise({**inputs, **{name: moved(inputs[name], by) for name in floats}})
        for by in (_JITTER, -_JITTER)
    )
    jumps = {}
    for name, value in exact.items():
        rise, fall = (np.abs(side[name] - value.astype(np.float64)) for side in (up, down))
        # What is smooth moves as far one way as the other.
        jumps[name] = np.abs(rise - fall) > 0.5 * np.maximum(rise, fall) + _JITTER * np.abs(value)
        jumps[name] |= (rise + fall > 0) & (value.dtype.kind == "i")
    return jumps


def _jumps(tensor: Tensor) -> bool:
    """Whether it may make whole numbers of floats."""
    body = tensor.op.body[0]
    casts = (node for node in find(body, tirx.Cast) if "float" in type_of(node.value))
    calls = (call for call in find(body, ir.Call) if is_call(call, "floor", "nearbyint"))
    is_fold = is_carried(tensor) and "int" in str(tensor.dtype)
    return is_fold or any("int" in type_of(node) for node in casts) or next(calls, None) is not None


def _nudged(values: Array, spec: TensorSpec, rng: np.random.Generator) -> Array:
    """Nearly the same floats, which round otherwise."""
    if spec.type.is_integer:
        return values
    return values.astype(np.float32) * np.float32(rng.uniform(0.999, 1))


@lru_cache(maxsize=3)
def _unscheduled(problem: Custom, real: str, bias: float = 0) -> _Loops:
    """TVM's own scalar loops for the expression, which share none of our lowering.

    Each transcendental is too large by the fraction `bias`.
    """
    _, declaration, trace = traced(problem, real, plain=True, keeps_nan=False)
    given, outputs = trace.inputs, declaration.outputs
    sums = filter(is_reduction, declaration.tensors())
    terms = sum(prod([*shape_of(t), *extents_of(t.op.body[0]).values()]) for t in sums)
    # As parameters, since TVM would keep a value that nothing else reads for only one step.
    carried = dict.fromkeys(t.op for t in declaration.tensors() if is_carried(t))
    states = [op.output(n) for op in carried for n in range(op.num_outputs)]
    if isinstance(problem.like, AttentionProblem):
        outputs = some_rows(declaration, problem.like)
    elif problem.operator.reference and terms > _MOST_TERMS and not states:
        outputs = {name: _sample(tensor) for name, tensor in outputs.items()}
    function = te.create_prim_func([*given.values(), *outputs.values(), *states])
    body = tvm_ffi.structural_map(function.body, (s_tir.SBlock, _in_order))
    body = tvm_ffi.structural_map(body, ((tirx.Min, tirx.Max), _keeping_nan))

    def biased(call: ir.Call) -> Expr:
        return call * tirx.const(1 + bias, real) if is_call(call, *TRANSCENDENTALS) else call

    body = tvm_ffi.structural_map(body, (ir.Call, biased)) if bias else body
    with blaming(problem.operator.function), tvm.transform.PassContext(disabled_pass=_SKIPPED):
        loops = tvm.compile(function.with_body(body), "llvm")

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        operands = [
            tvm.runtime.tensor(inputs[n].astype(str(t.dtype), "C")) for n, t in given.items()
        ]
        results = {n: tvm.runtime.empty(shape_of(t), str(t.dtype)) for n, t in outputs.items()}
        scratch = [tvm.runtime.empty(shape_of(t), str(t.dtype)) for t in states]
        loops(*operands, *results.values(), *scratch)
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


def _in_order(block: s_tir.SBlock) -> s_tir.SBlock:
    """That of a scan reads its own last element, which TVM's loops have always written by then."""
    calls = [call for call in find(block.body, ir.Call) if is_extern(call, SCAN)]
    if not calls:
        return block
    scan, at = Scan.from_calls(calls), [span.min for span in block.writes[0].region]
    before = [i - 1 if d == scan.axis else i for d, i in enumerate(at)]
    tensors = [region.source for region in block.writes]
    previous = {
        var: tirx.if_then_else(at[scan.axis] > 0, tensor[before], first)
        for var, tensor, first in zip(scan.previous, tensors, scan.first, strict=True)
    }
    steps = zip(tensors, substitute(scan.step, previous), strict=True)
    body = tirx.stmt_seq(*(tirx.BufferStore(tensor, step, at) for tensor, step in steps))
    whole = [tirx.BufferRegion(t, [ir.Range(index(0), n) for n in t.shape]) for t in tensors]
    return s_tir.SBlock(block.iter_vars, [*block.reads, *whole], whole, block.name_hint, body)


def _keeping_nan(extreme: tirx.Min | tirx.Max) -> Expr:
    def either(a: Expr, b: Expr) -> Expr:
        return tirx.Select(tirx.isnan(a) | tirx.isnan(b), a + b, type(extreme)(a, b))

    if "float" not in type_of(extreme):
        return extreme
    return let(extreme.a, lambda a: let(extreme.b, lambda b: either(a, b)))
