"""Reading a sum as a scatter-add, as in a histogram or the gradient of `take`.

total[v, j] = sum over k of where(ids[k] == v, x[k, j], 0)    ->    total[ids[k], j] += x[k, j]
"""

from dataclasses import dataclass

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    element,
    guarded,
    index,
    is_reduction,
    reads_in,
    shape_of,
    substitute,
    term_in,
    type_of,
    variables,
)
from tilewright.dsl.expr.indices import variables_for
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.dsl.patterns.matching import unguarded
from tilewright.problems.sizes import greatest

_LEAST_PLACES = 16
"""Below this, testing every place costs less."""


@dataclass(frozen=True)
class ScatterSum:
    """At each step `over` the sum, `value` is added at the `position` along `axis`, if that exists.

    Both are in terms of those steps and of the tensor's `other` axes. `at` has all of its axes.
    """

    at: list[Var]
    axis: Var
    other: dict[Var, int]
    over: dict[Var, int]
    places: int
    position: Expr
    value: Expr

    @classmethod
    def of(cls, tensor: Tensor) -> "ScatterSum | None":
        if not is_reduction(tensor) or reducer_of(tensor.op.body[0]) is not tirx.Add:
            return None
        at = variables_for(shape_of(tensor))
        whole, guards = element(tensor, list(at)), list[Expr]()
        test, value = unguarded(term_in(whole))
        while test is not None:
            for axis, position in _equated(test):
                places = at.get(axis, 0)
                if greatest(places) >= _LEAST_PLACES and axis not in variables([position, *guards]):
                    value = substitute(value, {axis: position})
                    for guard in reversed(guards):
                        position = guarded(guard, position, index(-1))
                    other = {var: n for var, n in at.items() if not var.same_as(axis)}
                    return cls(list(at), axis, other, extents_of(whole), places, position, value)
            guards.append(test)
            test, value = unguarded(value)
        return None


def _equated(test: Expr) -> list[tuple[Var, Expr]]:
    """A variable, and the index that is data to which the test says that it is equal."""
    if not isinstance(test, tirx.EQ) or "int" not in type_of(test.a):
        return []
    sides = (test.a, test.b), (test.b, test.a)
    return [(a, index(b)) for a, b in sides if isinstance(a, tirx.Var) and reads_in(b)]
