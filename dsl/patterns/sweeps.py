"""The steps that compute one line: loops, the states that they carry, values and stores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, Var, reads_in


@dataclass(frozen=True)
class Value:
    var: Var
    value: Expr


@dataclass(frozen=True)
class Write:
    """To an output by its name, or to the scratch memory of a tensor."""

    target: str | Tensor
    at: list[Expr]
    value: Expr


@dataclass(frozen=True)
class Carry:
    """`state` is `first` before its sweep, and becomes `step` here. After the sweep it is the last.

    If it has a `combiner`, a step combines the state with `terms`, and steps can be regrouped. The
    state is then the last of the combiner's values, and any before it are their identities.
    """

    state: list[Var]
    first: list[Expr]
    step: list[Expr]
    combiner: tirx.CommReducer | None
    terms: list[Expr]
    is_scan: bool = False


@dataclass(eq=False)
class Sweep:
    var: Var
    extent: int
    steps: list["Step"] = field(default_factory=list)

    @property
    def carries(self) -> list[Carry]:
        return [step for step in self.steps if isinstance(step, Carry)]

    @property
    def takes_lanes(self) -> bool:
        """Whether several of its steps can be taken at once."""
        is_leaf = not any(isinstance(step, Sweep) for step in self.steps)
        return is_leaf and all(carry.combiner is not None for carry in self.carries)


Step: TypeAlias = Value | Write | Carry | Sweep


def walk(
    steps: Sequence[Step], around: tuple[Sweep, ...]
) -> Iterator[tuple[Step, tuple[Sweep, ...]]]:
    for step in steps:
        yield step, around
        if isinstance(step, Sweep):
            yield from walk(step.steps, (*around, step))


def accesses(step: Step) -> Iterator[tuple[str | Tensor, list[Expr]]]:
    """What a step itself reads or writes."""
    if isinstance(step, Write):
        yield step.target, step.at
    for value in values_in(step):
        yield from reads_in(value)


def values_in(step: Step) -> list[Expr]:
    """What a step itself computes."""
    if isinstance(step, Sweep):
        return []
    return step.step if isinstance(step, Carry) else [step.value]


def is_gather(at: Sequence[Expr]) -> bool:
    return any(map(reads_in, at))
