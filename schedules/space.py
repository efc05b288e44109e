"""Knobs, configs and the legal space that they form."""

import hashlib
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar, Generic, TypeVar

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.targets.machine import Machine

V = TypeVar("V", bound=Value, covariant=True)


@dataclass(frozen=True)
class Knob(Generic[V]):
    """`values(space, config)` gives the legal values, given those of the knobs before it."""

    values: Callable[[Any, Config], Iterable[V]]
    changes_packing: bool = False


def knob(values: Callable[[Any, Config], Iterable[V]]) -> Knob[V]:
    """Declare a method of a space as a knob. It must always offer at least one value."""
    return Knob(values)


def packing_knob(values: Callable[[Any, Config], Iterable[V]]) -> Knob[V]:
    """Declare a knob that changes the packed weights, and so the deployment contract."""
    return Knob(values, changes_packing=True)


class Space(ABC):
    """The configs of one schedule for one problem and machine.

    Knobs are chosen in the order of their declaration, each among the values that the earlier
    choices leave, so every config is legal by construction. A constructor raises
    `UnsupportedError`, with the reason, for a problem that the schedule cannot take.

    `problem` has only numbers. Where sizes are known only at run time, it is the sample point of
    the `ranged` problem, whose code must be right at every size: a `plan` takes its extents from
    the declaration, and only rules of thumb from the space.
    """

    name: ClassVar[str]
    drivers: ClassVar[tuple[str, ...]]
    version: int
    """Raised whenever the same config comes to mean other code, which makes records stale."""
    knobs: ClassVar[dict[str, Knob[Value]]] = {}
    family: ClassVar[str] = ""
    """The folder of schedules/ that has its `plan`, if that is not the back end's own."""
    is_embedded = False
    """Not public. Whether its product is only a part of an operator's declaration."""
    rivals: tuple[str, ...] = ()
    """The names of far faster schedules. Where one of them takes the problem, this is left out."""

    def __init_subclass__(cls) -> None:
        cls.knobs = cls.knobs | {k: v for k, v in vars(cls).items() if isinstance(v, Knob)}

    def __init__(self, problem: Problem, machine: Machine) -> None:
        self.problem = self.ranged = problem
        self._pinned: Mapping[str, Value | None] = {}
        self.machine = machine
        self.version = type(self).version + problem.revision
        # A GPU's gelu_erf has had two forms, whatever the schedule.
        self.version += machine.target.backend.on_device and "gelu_erf" in problem.text

    @abstractmethod
    def default(self) -> Config:
        """A good config, derived from the machine's description without running anything."""

    def admit(self, ranged: Problem) -> None:
        """Refuse, unless the schedule's code is right at every size of this problem's ranges."""
        raise UnsupportedError(f"the schedule {self.name} needs fixed sizes")

    def pin(self, knobs: Mapping[str, Value | None]) -> bool:
        """Leave some knobs just one value each. False if they cannot have those values."""
        self._pinned = knobs
        return all(self.nearest({})[name] == value for name, value in knobs.items())

    def version_of(self, config: Config) -> int:
        """What a trial is recorded under. For a user's code, it follows every edit."""
        return self.version

    def leads(self) -> bool:
        """Whether, for this problem, it should be the default ahead of the usual schedule."""
        return False

    def cycles(self, config: Config) -> float | None:
        """Not public. Its own estimate, if any, by which a range's configs take turns."""
        return None

    def choose(self, pick: Callable[[str, Sequence[Value]], Value]) -> Config:
        """Build a config, asking `pick(knob, legal values)` for each knob in turn."""
        chosen: dict[str, Value] = {"schedule": self.name}
        for name, declared in self.knobs.items():
            legal = list(declared.values(self, Config(chosen)))
            chosen[name] = pick(name, [v for v in legal if v == self._pinned.get(name)] or legal)
        return Config(chosen)

    def sample(self, rng: random.Random) -> Config:
        return self.choose(lambda _, values: rng.choice(values))

    def nearest(self, wanted: Mapping[str, Value]) -> Config:
        """The legal config closest to `wanted`; a knob left out takes its first value."""
        return self.choose(lambda name, values: _closest(values, wanted.get(name)))

    def neighbours(self, config: Config) -> list[Config]:
        """The configs that one changed knob leads to."""
        found = (
            self.nearest({**config, name: value})
            for name, declared in self.knobs.items()
            for value in declared.values(self, config)
            if value != config[name]
        )
        return list(dict.fromkeys(found))

    def mutant(self, config: Config, rng: random.Random, changes: int) -> Config:
        """Not public. The config with new values, drawn at random, for so many of its knobs."""
        names = rng.sample(list(self.knobs), min(changes, len(self.knobs)))
        drawn = {name: rng.choice(list(self.knobs[name].values(self, config))) for name in names}
        return self.nearest({**config, **drawn})

    def __contains__(self, config: Mapping[str, Value]) -> bool:
        return self.nearest(config) == config


def revised(version: int, *code: object) -> int:
    """A version that changes with a description of the code."""
    return int(hashlib.sha256(repr((version, code)).encode()).hexdigest()[:12], 16)


class DelegatingSpace(Space):
    """The knobs that the `delegate` has for another problem, its `model`."""

    delegate: ClassVar[type[Space]]

    def __init_subclass__(cls, delegate: type[Space] | None = None) -> None:
        def delegated(theirs: Knob[Value]) -> Knob[Value]:
            values = wraps(theirs.values)(lambda space, c: theirs.values(space.inner, c))
            return Knob(values, theirs.changes_packing)

        if delegate:
            cls.delegate = delegate
            cls.knobs = {name: delegated(theirs) for name, theirs in delegate.knobs.items()}
        super().__init_subclass__()

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.inner: Any = self.delegate(self.model(), machine)

    @abstractmethod
    def model(self) -> Problem: ...

    def default(self) -> Config:
        return self.nearest(self.inner.default())

    def cycles(self, config: Config) -> float | None:
        estimate: float | None = self.inner.cycles(config)
        return estimate


def _closest(values: Sequence[Value], wanted: Value | None) -> Value:
    numbers = [value for value in values if isinstance(value, int)]
    if numbers and isinstance(wanted, int) and wanted >= 0:
        return min(numbers, key=lambda value: abs(math.log((value + 1) / (wanted + 1))))
    return wanted if wanted is not None and wanted in values else values[0]
