"""Parallel regions of several plans, for algorithms that carry state from block to block."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.expr import Expr, Var


@dataclass(frozen=True)
class Loop:
    """For each `var` below `extent`: name some `values`, and run the body `where` a test holds.

    The plans in the body may use these variables, and pass data through reserved memory. The steps
    of an outermost loop are shared among `threads`.
    """

    var: Var
    extent: Expr | int
    body: Sequence["Plan | Loop"]
    values: Mapping[Var, Expr] = field(default_factory=dict)
    where: Expr | None = None
    threads: int = 1


def plans_in(step: Plan | Loop) -> Iterator[Plan]:
    if isinstance(step, Plan):
        yield step
    else:
        for inner in step.body:
            yield from plans_in(inner)
