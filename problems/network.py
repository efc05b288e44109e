"""A graph once it is partitioned: fused kernels in order, and where each finds its tensors."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.problems import sizes
from tilewright.problems.places import At
from tilewright.problems.problem import Listed, Problem


@dataclass(frozen=True)
class Step:
    """A `constant` step reads only constants, so it runs when they are packed."""

    problem: Problem
    places: tuple[tuple[str, At], ...]
    constant: bool


@dataclass(frozen=True)
class Network(Listed):
    """Its steps use `shared_bytes` of scratch memory, and keep `kept_bytes` of folded constants.

    Its text names it, and does not parse: each of its `kernels` is tuned and stored on its own.
    """

    driver = "graph"

    steps: tuple[Step, ...]
    shared_bytes: int
    kept_bytes: int

    @property
    def operations(self) -> int:
        return sum(step.problem.operations for step in self.steps)

    @cached_property
    def kernels(self) -> Mapping[Problem, int]:
        """Each distinct problem that a call runs, and how often."""
        return Counter(step.problem for step in self.steps if not step.constant)

    @cached_property
    def ranges(self) -> Mapping[str, sizes.Range]:
        inner = (sizes.named(r) for step in self.steps for r in step.problem.ranges.values())
        return sizes.ranges_in([*map(sizes.named, super().ranges.values()), *inner])

    @property
    def text(self) -> str:
        return f"graph {self.label}"

    @property
    def identity(self) -> object:
        steps = [(step.problem.identity, step.places, step.constant) for step in self.steps]
        return self.text, self.arguments, self.results, steps, *self.ranges.values()
