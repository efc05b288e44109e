"""Checking that a declaration says what a schedule assumes."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    as_read,
    element,
    expect,
    extent_of,
    find,
    index,
    inline,
    is_call,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    simplify,
    substitute,
    term_in,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import Reducer, reducer_of
from tilewright.problems.errors import UnsupportedError

_Kind = TypeVar("_Kind", bound=Expr)

# Otherwise a refusal raised within one of TVM's traversals comes out as a RuntimeError.
tvm_ffi.register_error(UnsupportedError.__name__, UnsupportedError)


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"the schedule needs a declaration in which {what}")


def require(holds: object, what: str) -> None:
    """Refuse a declaration unless a condition holds. `what` says in words what is needed."""
    if not holds:
        raise refusal(what)


def matched(node: Expr | None, kind: type[_Kind], what: str) -> _Kind:
    """The node, or a refusal if it is not of this kind."""
    if not isinstance(node, kind):
        raise refusal(what)
    return node


def factors_in(reduction: Expr) -> tuple[Expr, Expr]:
    """The two factors of each term, given the `element` of a sum of products."""
    product = matched(term_in(reduction), tirx.Mul, "the sum is one of products")
    return product.a, product.b


def unguarded(value: Expr) -> tuple[Expr | None, Expr]:
    """The condition without which a value is zero, or else None, and the value where that holds."""
    if is_call(value, "if_then_else") and getattr(value.args[2], "value", None) == 0:
        return value.args[0], value.args[1]
    return None, value


def unguarded_reads(value: Expr) -> list[tuple[Tensor, list[Expr]]]:
    """The reads that lie under no condition, and so are in bounds at every index."""
    calls = find(value, ir.Call)
    branches = (side for call in calls if is_call(call, "if_then_else") for side in call.args[1:])
    hidden = {call for side in branches for call in find(side, ir.Call)}
    return [read for call in calls if call not in hidden and (read := as_read(call))]


def axes(name: str, shape: Sequence[int]) -> dict[Var, int]:
    """A variable for each dimension, with its extent."""
    return {tirx.Var(f"{name}{d}", INDEX): size for d, size in enumerate(shape)}


def same(a: Expr, b: Expr, extents: Mapping[Var, int]) -> bool:
    """Whether two expressions are written alike, once the indices of their reads are simplified."""

    def named(tensor: Tensor, at: list[Expr]) -> Expr:
        indices = (simplify(i, extents) for i in at)
        return tirx.call_pure_extern(str(tensor.dtype), tensor.name, *indices)

    return bool(tvm_ffi.structural_equal(map_reads(a, named), map_reads(b, named)))


def term_of(
    reduction: Tensor, at: Sequence[Expr], over: Mapping[Var, int], reducer: Reducer = tirx.Add
) -> Expr:
    """What one element combines at each step of `over`, which must be all of its steps."""
    node = expect(element(reduction, at), tirx.Reduce)
    name, extents = reduction.name, list(over.values())
    require(reducer_of(node) is reducer, f"{name} combines its terms by {reducer.__name__}")
    ranges = [(int(axis.dom.min), extent_of(axis.dom.extent)) for axis in node.axis]
    require(ranges == [(0, n) for n in extents], f"{name} runs over {extents} steps")
    steps = {axis.var: var for axis, var in zip(node.axis, over, strict=True)}
    return inline(substitute(node.source[0], steps))


def around_sum(
    declaration: Declaration,
    over: Sequence[int],
    term: Callable[[Sequence[Expr], Sequence[Expr]], Expr],
    meaning: str,
) -> Callable[[Sequence[Expr], Expr], Expr]:
    """The only output as a function of its position and of its sum, which must be that of
    `term(at, k)` over the extents `over`. `meaning` names that sum in a refusal."""
    (output,) = declaration.outputs.values()
    at, k = axes("i", shape_of(output)), axes("k", over)
    value, assumed = inline(output(*at)), inline(term(list(at), list(k)))
    terms = [term_of(t, where, k) for t, where in reads_in(value) if is_reduction(t)]
    require(terms and all(same(t, assumed, at | k) for t in terms), f"the sum is {meaning}")

    def finish(position: Sequence[Expr], total: Expr) -> Expr:
        moved = substitute(value, dict(zip(at, map(index, position), strict=True)))
        return map_reads(moved, lambda tensor, _: total if is_reduction(tensor) else None)

    return finish
