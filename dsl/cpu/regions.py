"""Parallel regions of several plans, for algorithms that carry state from block to block."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.expr import Expr, Stmt, Var


@dataclass(frozen=True)
class Code:
    """Statements that are vectors already, over flat buffers. `outline` tells a reader of them."""

    body: Stmt
    outline: Sequence[str]


@dataclass(frozen=True)
class Loop:
    """For each `var` below `extent`: name some `values`, and run the body `where` a test holds.

    The plans in the body may use these variables, and pass data through reserved memory. The steps
    of an outermost loop are shared among `threads`.
    """

    var: Var
    extent: Expr | int
    body: Sequence["Plan | Loop | Code"]
    values: Mapping[Var, Expr] = field(default_factory=dict)
    where: Expr | None = None
    threads: int = 1


def plans_in(step: Plan | Loop | Code) -> Iterator[Plan]:
    if isinstance(step, Plan):
        yield step
    elif isinstance(step, Loop):
        for inner in step.body:
            yield from plans_in(inner)
