"""The steps of scans that can be regrouped, and so be taken many at a time as a prefix."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    cast,
    clamp,
    compute,
    guarded,
    index,
    inline,
    is_argument,
    map_reads,
    read,
    reads_in,
    shape_of,
    substitute,
    type_of,
    variables,
)
from tilewright.dsl.expr.extremes import extreme_of
from tilewright.dsl.expr.indices import variables_for
from tilewright.dsl.expr.recurrences import Scan, scanned
from tilewright.dsl.expr.reductions import combined, combiner_of, identity_of, step_parts
from tilewright.targets.sizes import ceil_div


def associative(
    state: Sequence[Var], step: Sequence[Expr]
) -> tuple[tirx.CommReducer | None, list[Expr]]:
    """A combiner and its terms, for a running sum, product or extreme, or `a * previous + b`."""
    if len(state) > 1:
        return None, []
    (previous,), (value,), type = state, step, type_of(step[0])
    # TVM's own extremes of floats depend on the order of their operands.
    plain = (tirx.Add, tirx.Mul, *(tirx.Min, tirx.Max) * ("int" in type))
    if extreme_of(value) or isinstance(value, plain):
        reducer, *sides = step_parts(value)
        for own, term in (sides, sides[::-1]):
            if previous.same_as(own) and previous not in variables(term):
                start = [identity_of(reducer, type)]
                return combiner_of(start, lambda a, b: [reducer(a[0], b[0])]), [term]
    if (line := _linear(value, previous)) is None:
        return None, []
    start = [cast(1, type), cast(0, type)]
    return combiner_of(start, lambda a, b: [a[0] * b[0], b[0] * a[1] + b[1]]), list(line)


def in_chunks(tensor: Tensor, size: int) -> tuple[list[Tensor], Tensor] | None:
    """A scan that can be regrouped, as one within chunks of its axis, which are independent.

    It gives what each chunk combines to, and the scan with that axis cut in two. Each chunk starts
    from a scan over those totals. The last is padded.
    """
    shape, name = shape_of(tensor), tensor.name
    at = list(variables_for(shape))
    scan = Scan.of(tensor, at)
    combiner, terms = associative(scan.previous, scan.step)
    if combiner is None:
        return None
    axis, (previous,), (first,), nothing = (
        scan.axis,
        scan.previous,
        scan.first,
        combiner.identity_element,
    )
    chunks = (*shape[:axis], ceil_div(shape[axis], size), *shape[axis + 1 :])

    def within(start: Expr, step: Expr, label: str) -> Tensor:
        """In `start`, the index along the axis is the chunk's."""

        def calls(there: Sequence[Expr]) -> list[Expr]:
            own = dict(zip(at, [*there[: axis + 1], *there[axis + 2 :]], strict=True))
            position = there[axis] * size + there[axis + 1]
            position = (
                position
                if shape[axis] % size == 0
                else clamp(position, None, index(shape[axis] - 1))
            )
            moved = substitute(step, own | {at[axis]: position})
            return Scan(axis + 1, [substitute(start, own)], [previous], [moved]).calls()

        return scanned((*chunks[: axis + 1], size, *chunks[axis + 1 :]), calls, f"{name}_{label}")[
            0
        ]

    def total(start: Expr, step: Expr, label: str) -> Tensor:
        local = within(start, step, label)
        return compute(
            chunks,
            lambda *i: read(local, *i[: axis + 1], size - 1, *i[axis + 1 :]),
            f"{local.name}_total",
        )

    totals = [total(nothing[0], previous * factor, "factor") for factor in terms[:-1]]
    totals.append(total(nothing[-1], scan.step[0], "chunk"))
    step = combined(combiner, [*nothing[:-1], previous], [each(*at) for each in totals])[-1]
    outer = Scan(axis, [first], [previous], [step]).calls()
    (ends,) = scanned(
        chunks, lambda i: substitute(outer, dict(zip(at, i, strict=True))), f"{name}_ends"
    )
    before = ends(*(i - 1 if d == axis else i for d, i in enumerate(at)))
    return totals, within(guarded(at[axis] > 0, before, first), scan.step[0], "whole")


def over_chunks(result: Tensor, scan: Tensor, axis: int, chunks: Tensor) -> Tensor | None:
    """A result in the shape of a scan's `chunks`, if those have no padding, and it reads only
    arguments and the scan's element at its own place."""
    shape, (count, size) = shape_of(scan), shape_of(chunks)[axis : axis + 2]
    if shape_of(result) != shape or count * size != shape[axis]:
        return None
    at = list(variables_for(shape))
    value = inline(result(*at))
    for tensor, there in reads_in(value):
        if not (is_argument(tensor) or (tensor == scan and all(map(Var.same_as, at, there)))):
            return None

    def element(*i: Expr) -> Expr:
        own = map_reads(value, lambda tensor, _: chunks(*i) if tensor == scan else None)
        merged = *i[:axis], i[axis] * size + i[axis + 1], *i[axis + 2 :]
        return substitute(own, dict(zip(at, merged, strict=True)))

    return compute(shape_of(chunks), element, f"{result.name}_chunks")


def _linear(value: Expr, var: Var) -> tuple[Expr, Expr] | None:
    """The a and b of `a * var + b`, where `var` occurs once."""
    zero, one = (cast(n, type_of(value)) for n in (0, 1))
    if var.same_as(value):
        return one, zero
    if not isinstance(value, tirx.Add | tirx.Sub | tirx.Mul | tirx.Div):
        return None
    is_left = var in variables(value.a)
    own, other = (value.a, value.b) if is_left else (value.b, value.a)
    if var in variables(other) or (line := _linear(own, var)) is None:
        return None
    a, b = line
    if isinstance(value, tirx.Add):
        return a, b + other
    if isinstance(value, tirx.Sub):
        return (a, b - other) if is_left else (-a, other - b)
    if isinstance(value, tirx.Div) and not (is_left and "float" in type_of(value)):
        return None
    return type(value)(a, other), b if var.same_as(own) else type(value)(b, other)
