"""Declaring reductions, and reading them back."""

from collections.abc import Callable, Sequence

from tvm import ir, te, tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    compute,
    expect,
    extent_of,
    is_binary,
    is_reduction,
    reduce_axis,
    substitute,
    type_of,
)
from tilewright.dsl.expr.extremes import extreme_of, minimum
from tilewright.problems.errors import UnsupportedError

CARRIED = "carried"

Reducer = Callable[[Expr, Expr], Expr]
"""tirx.Add, Mul, Min or Max, or the `minimum` or `maximum` that keeps NaN."""


def identity_of(reducer: Reducer, type: str) -> Expr:
    """The value that a reduction starts from."""
    if reducer in (tirx.Add, tirx.Mul):
        return tirx.const(int(reducer is tirx.Mul), type)
    least = reducer in (tirx.Min, minimum)
    if type.startswith("float"):
        return tirx.const(float("inf" if least else "-inf"), type)
    return tirx.max_value(type) if least else tirx.min_value(type)


def reduced(
    shape: Sequence[int],
    over: Sequence[int],
    term: Callable[[Sequence[Expr], Sequence[Expr]], Expr],
    name: str,
    reducer: Reducer = tirx.Add,
) -> Tensor:
    """The tensor of `term(at, k)` combined over every `k` within the extents `over`."""
    axes = [reduce_axis(extent, f"k{i}") for i, extent in enumerate(over)]
    combine = te.comm_reducer(lambda x, y: reducer(x, y), lambda t: identity_of(reducer, str(t)))

    def total(*at: Expr) -> Expr:
        value = term(at, [axis.var for axis in axes])
        if 0 in over:
            return identity_of(reducer, type_of(value))
        return combine(value, axis=axes) if axes else value

    return compute(shape, total, name)


def along(
    shape: Sequence[int],
    dims: Sequence[int],
    value: Callable[..., Expr],
    name: str,
    reducer: Reducer = tirx.Add,
) -> Tensor:
    """`value(*at)` over `shape`, combined along some dimensions, which stay with a size of 1."""

    def term(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        return value(*(k[dims.index(d)] if d in dims else i for d, i in enumerate(at)))

    kept = [1 if d in dims else size for d, size in enumerate(shape)]
    return reduced(kept, [shape[d] for d in dims], term, name, reducer)


def step_parts(step: Expr) -> tuple[Reducer, Expr, Expr]:
    """The reducer, the total and the term of one step of a reduction."""
    if isinstance(step, ir.Call) and (extreme := extreme_of(step)):
        return extreme, step.args[1], step.args[2]
    assert is_binary(step)
    return type(step), step.a, step.b


def combiner_of(
    identities: Sequence[Expr], combine: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
) -> tirx.CommReducer:
    """That of a fold or a scan, which is known by the names of its variables."""
    a, b = ([tirx.Var(f"{CARRIED}_{side}", type_of(x)) for x in identities] for side in "ab")
    return tirx.CommReducer(a, b, list(combine(a, b)), list(identities))


def combined(combiner: tirx.CommReducer, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
    values = dict(zip([*combiner.lhs, *combiner.rhs], [*a, *b], strict=True))
    return substitute(list(combiner.result), values)


def is_carried(tensor: Tensor) -> bool:
    """Whether a tensor is one of those that `scan` or `fold` gives."""
    return is_reduction(tensor) and reducer_of(tensor.op.body[0]) is carry


def carry(total: Expr, term: Expr) -> Expr:
    """Stands for the reducer of a scan or a fold, which no step for a plain one can take."""
    raise UnsupportedError(
        "a scan or a fold is no sum, prod, min or max; use loops.lines() or loops.passes()"
    )


def reducer_of(reduction: Expr) -> Reducer:
    if expect(reduction, tirx.Reduce).combiner.lhs[0].name.startswith(CARRIED):
        return carry
    return step_parts(expect(reduction, tirx.Reduce).combiner.result[0])[0]


def extents_of(reduction: Expr) -> dict[Var, int]:
    """The variables that a `Reduce` runs over."""
    return {axis.var: extent_of(axis.dom.extent) for axis in expect(reduction, tirx.Reduce).axis}
