"""An operator's tensors, restated in the few forms that every schedule and back end knows.

Authors may also use `tvm.te`, whose names need not differ and whose reductions may have offsets,
predicates and reducers of their own.
"""

from collections.abc import Mapping, Sequence

import tvm_ffi
from tvm import ir, te, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Mutator,
    Tensor,
    Var,
    cast,
    constant_of,
    expect,
    index,
    is_argument,
    is_binary,
    map_reads,
    operators,
    read,
    size_in,
    substitute,
    term_in,
    type_of,
)
from tilewright.dsl.expr.intervals import Interval, spans_of
from tilewright.dsl.expr.reads import unclamped
from tilewright.dsl.expr.recurrences import carried
from tilewright.dsl.expr.reductions import combined, combiner_of, identity_of, is_carried
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.sizes import least


def canonical(outputs: Mapping[str, Tensor], trace: operators.Trace) -> dict[str, Tensor]:
    """The same values, under a fresh trace."""
    restated: dict[Tensor, Tensor] = {}
    trace.names += ["partials", *outputs]  # Sums that threads share keep a tensor of that name.

    def restate(tensor: Tensor) -> Tensor:
        if is_argument(tensor):
            if not any(tensor.op.same_as(given.op) for given in trace.inputs.values()):
                raise InputError(f"{tensor.name} is not one of this operator's parameters")
            return tensor
        if not isinstance(tensor.op, te.ComputeOp):
            raise UnsupportedError(f"{tensor.name} is TVM's scan or extern; use lang.scan()")
        if tensor not in restated:
            sources = {source: restate(source) for source in tensor.op.input_tensors}
            name: str | None = tensor.op.name
            if any(tensor == output for output in outputs.values()):
                trace.names.remove(tensor.name)
            elif name in trace.names or not tensor.op.name.isidentifier():
                name = None
            for i, each in enumerate(_restated(tensor, sources, name, trace)):
                restated[tensor.op.output(i) if is_carried(tensor) else tensor] = each
        return restated[tensor]

    with trace.active():
        return {name: restate(tensor) for name, tensor in outputs.items()}


def _restated(
    tensor: Tensor, sources: Mapping[Tensor, Tensor], name: str | None, trace: operators.Trace
) -> tuple[Tensor, ...]:
    body, axes = tensor.op.body[tensor.value_index], [*tensor.op.axis, *tensor.op.reduce_axis]
    sizes = [size_in(axis.dom.extent) or 0 for axis in axes]
    if 0 in sizes:
        raise UnsupportedError(f"{tensor.name} must have constant sizes; mask terms with where()")
    kept, over = sizes[: tensor.ndim], sizes[tensor.ndim :]

    def moved(term: Expr, at: Sequence[Expr]) -> Expr:
        term = substitute(term, {a.var: i + a.dom.min for a, i in zip(axes, at, strict=True)})
        term = map_reads(term, lambda old, at: cast(read(sources[old], *at), str(old.dtype)))
        extents = {expect(i, Var): size for i, size in zip(at, sizes, strict=True)}
        term = _rewritten(term, spans_of(extents), trace)
        return map_reads(term, lambda t, at: unclamped(t, at, extents, trace.terms))

    if is_carried(tensor):
        whole = expect(body, tirx.Reduce)
        combiner = combiner_of(
            whole.combiner.identity_element,
            lambda a, b: [_rewritten(x, {}, trace) for x in combined(whole.combiner, a, b)],
        )

        def terms(at: Sequence[Expr], k: Sequence[Expr]) -> list[Expr]:
            return [moved(term, [*at, *k]) for term in whole.source]

        return carried(kept, over, terms, lambda _: combiner, trace.name(name, "fold"))
    how = _how(tensor.name, body) if isinstance(body, tirx.Reduce) else None

    def value(*at: Expr) -> Expr:
        term = _widened(term_in(body) if how else body)
        if how and constant_of(condition := expect(body, tirx.Reduce).condition) != 1:
            nothing = identity_of(operators.REDUCERS[how], type_of(term))
            term = operators.where(condition, term, nothing)
        return moved(term, at)

    if how:
        return (operators.reduce(kept, over, value, how, name),)
    return (operators.compute(kept, value, name),)


def _how(name: str, reduction: tirx.Reduce) -> str:
    combiner, type = reduction.combiner, type_of(reduction.source[0])
    step, start = combiner.result[0], combiner.identity_element[0]
    ends = {"min": tirx.max_value, "max": tirx.min_value}
    for how, reducer in operators.REDUCERS.items():
        if isinstance(step, reducer) and len(reduction.source) == 1 and not reduction.init:
            starts = [identity_of(reducer, type), *([ends[how](type)] if how in ends else [])]
            plain = is_binary(step) and {step.a, step.b} == {*combiner.lhs, *combiner.rhs}
            if plain and any(ir.prim.expr_deep_equal(start, each) for each in starts):
                return how
    raise UnsupportedError(
        f"{name} has a reducer or a first value of its own; use lang.reduce() or lang.fold()"
    )


def _widened(value: Expr) -> Expr:
    """Tensors hold no narrow types."""
    if (type := type_of(value)) in ("float32", "float64", "int32", INDEX, "bool"):
        return value
    return (
        cast(value, "int32")
        if "int" in type and type[-2:] in ("t8", "16")
        else operators.real(value)
    )


def _rewritten(value: Expr, ranges: Mapping[Var, Interval], trace: operators.Trace) -> Expr:
    def converted(node: tirx.Cast, mutator: Mutator) -> Expr:
        whole = _whole(node.value) if type_of(node) == INDEX != type_of(node.value) else None
        return mutator.default_mutate(node) if whole is None else mutator.mutate(whole)

    def divided(node: tirx.FloorDiv | tirx.FloorMod, mutator: Mutator) -> Expr:
        """By zero it gives zero, as NumPy does. Lanes that are masked out must not trap either."""
        node = mutator.default_mutate(node)
        if constant_of(node.b) is not None or least(size_in(node.b) or 0) > 0:
            return node
        zero, one = (tirx.const(number, type_of(node)) for number in (0, 1))
        unusable = tirx.EQ(node.b, zero)
        return tirx.Select(unusable, zero, type(node)(node.a, tirx.Select(unusable, one, node.b)))

    def extreme(node: tirx.Min | tirx.Max, mutator: Mutator) -> Expr:
        return trace.function(type(node))(mutator.mutate(node.a), mutator.mutate(node.b))

    def shifted(node: tirx.LShift | tirx.RShift, mutator: Mutator) -> Expr:
        """A count below zero, or of all the bits or more, shifts every bit out, as in PyTorch."""
        node = mutator.default_mutate(node)
        low, high = trace.terms.of(node.b, ranges).interval()
        last = node.ty.dtype.bits - 1
        if 0 <= low <= high <= last:
            return node
        fits = tirx.all(node.b >= 0, node.b <= last)
        kept = type(node)(node.a, tirx.Select(fits, node.b, cast(last, type_of(node.b))))
        zero = cast(0, type_of(node))
        return kept if isinstance(node, tirx.RShift) else tirx.Select(fits, kept, zero)

    def inverted(node: tirx.BitwiseNot, mutator: Mutator) -> Expr:
        value = mutator.mutate(node.a)
        return tirx.Not(value) if type_of(value) == "bool" else -1 - value

    rules = [
        ((tirx.LShift, tirx.RShift), shifted),
        (tirx.BitwiseNot, inverted),
        ((tirx.Min, tirx.Max), extreme),
        (te.Tensor, lambda tensor, _: tensor),
        (tirx.Cast, converted),
        ((tirx.FloorDiv, tirx.FloorMod), divided),
    ]
    return tvm_ffi.structural_mutate(value, rules)


def _whole(value: Expr) -> Expr | None:
    """A float made from integers, as by minimum(i + 1, 7), as an exact index."""
    if isinstance(value, tirx.Cast) and "int" in type_of(value.value):
        return index(value.value) if "float" in type_of(value) else None
    if isinstance(value, tirx.FloatImm):
        return index(int(value.value)) if value.value.is_integer() else None
    if isinstance(value, tirx.Min | tirx.Max | tirx.Add | tirx.Sub | tirx.Mul):
        a, b = _whole(value.a), _whole(value.b)
        return None if a is None or b is None else type(value)(a, b)
    return None
