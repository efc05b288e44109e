"""A graph once it is partitioned: fused kernels in order, and where each finds its tensors."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from tilewright.problems import sizes
from tilewright.problems.places import At
from tilewright.problems.problem import Listed, Problem


@dataclass(frozen=True)
class Step:
    """A `constant` step reads only constants, so it runs when they are packed."""

    problem: Problem
    places: tuple[tuple[str, At], ...]
    constant: bool
    sizes: tuple[tuple[str, int], ...] = ()
    """What it gives the sizes of its problem. Those left out are the network's of the same name."""

    def point(self, values: Mapping[str, int]) -> dict[str, int]:
        """The sizes of its problem, at these of the network."""
        return {**values, **{name: sizes.evaluated(size, values) for name, size in self.sizes}}


class Arrangements(ABC):
    """Other ways to partition the graph that gave these `steps`. They stay in this process."""

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self.steps, self.made = steps, dict[object, "Network"]()

    @cached_property
    @abstractmethod
    def knobs(self) -> dict[str, tuple[int | str, ...]]:
        """The values of each, the usual one first."""

    @abstractmethod
    def arranged(self, choices: Mapping[str, int | str]) -> "Network": ...

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


@dataclass(frozen=True)
class Network(Listed):
    """Its steps use `shared_bytes` of scratch memory, and keep `kept_bytes` of folded constants.

    Its text names it, and does not parse: each of its `kernels` has records of its own.
    """

    driver = "graph"

    steps: tuple[Step, ...]
    shared_bytes: int
    kept_bytes: int
    limits: tuple[tuple[str, tuple[int, int]], ...] = ()
    """The least and greatest value of each input that indexes a table. Kernels clamp others."""
    arrangements: Arrangements | None = field(default=None, compare=False, repr=False)

    @property
    def knobs(self) -> Mapping[str, tuple[int | str, ...]]:
        """The choices of layout and fusion that tuning may make, the usual value first."""
        ways = self.arrangements
        return ways.knobs if ways and ways.steps is self.steps else {}

    def choices(self, config: Mapping[str, int | str]) -> dict[str, int | str]:
        """Those of its knobs to which a config gives another value than the usual one."""
        return {n: config[n] for n, values in self.knobs.items() if config.get(n) in values[1:]}

    def arranged(self, config: Mapping[str, int | str]) -> Self:
        """The same computation with the same arguments, in the steps that a config chooses."""
        if not (self.arrangements and (choices := self.choices(config))):
            return self
        made, key = self.arrangements.made, tuple(choices.items())
        new = made[key] = made.get(key) or self.arrangements.arranged(choices)
        return replace(
            self, steps=new.steps, shared_bytes=new.shared_bytes, kept_bytes=new.kept_bytes
        )

    @property
    def operations(self) -> int:
        return sum(step.problem.operations for step in self.steps)

    @cached_property
    def kernels(self) -> Mapping[Problem, int]:
        """Each distinct problem that a call runs, and how often."""
        return Counter(step.problem for step in self.steps if not step.constant)

    @cached_property
    def ranges(self) -> Mapping[str, sizes.Range]:
        inner = (
            dict(step.sizes).get(name, sizes.named(each))
            for step in self.steps
            for name, each in step.problem.ranges.items()
        )
        return sizes.ranges_in([*map(sizes.named, super().ranges.values()), *inner])

    def at(self, values: Mapping[str, int]) -> Self:
        """With numbers for all of its sizes, the steps that bind sizes become fixed too."""
        mapped = super().at(values)
        if not all(isinstance(values.get(name), int) for name in self.ranges):
            return mapped
        steps = (
            replace(new, problem=old.problem.at(old.point(values)), sizes=()) if old.sizes else new
            for old, new in zip(self.steps, mapped.steps, strict=True)
        )
        return replace(mapped, steps=tuple(steps))

    @property
    def text(self) -> str:
        return f"graph {self.label}"

    @property
    def identity(self) -> object:
        steps = [(s.problem.identity, s.places, s.constant, s.sizes) for s in self.steps]
        return self.text, self.arguments, self.results, steps, *self.ranges.values()
