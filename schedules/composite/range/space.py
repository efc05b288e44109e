"""A problem with ranges has no knobs of its own. Its config lists its parts, and theirs."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright.problems.problem import Problem
from tilewright.problems.samples import Part, Point, parts_of
from tilewright.runtime.config import Config, Value
from tilewright.schedules.composite.range import waves
from tilewright.schedules.space import Space, revised
from tilewright.targets.machine import Machine

Spaces = Callable[[Problem, Machine], list[Space]]
_NO_LIMIT = "any"


class RangeSpace(Space):
    """`2.at` is the third part's sample point, `2.to` its limits, and `2.rows` its knob `rows`."""

    name = "range"
    family = "composite"
    drivers = ()
    version = 1

    def __init__(self, problem: Problem, machine: Machine, spaces: Spaces) -> None:
        super().__init__(problem, machine)
        self._spaces, self.parts = spaces, parts_of(problem, machine.target.backend.on_device)
        self._lead = spaces(problem.near(self.parts[-1].at), machine)[0]
        self._packing: dict[Value, list[str]] = {}

    def default(self) -> Config:
        lead = self._lead.default()
        parts = [(part, self.space_at(part, lead).default()) for part in self.parts]
        return self.joined(self.in_turns(parts))

    def in_turns(self, parts: Sequence[tuple[Part, Config]]) -> Sequence[tuple[Part, Config]]:
        """On a GPU, a few of the configs of `self.parts` over finer intervals: see waves.py."""
        if not self.machine.target.backend.on_device:
            return parts
        lead = parts[-1][1]
        return waves.in_turns(self.problem, parts, lambda at: self.space_at(Part(at, ()), lead))

    def sample(self, rng: random.Random) -> Config:
        lead = self._lead.sample(rng)
        parts = []
        for part in self.parts:
            space = self.space_at(part, lead)
            own = space.sample(rng) if space is not self._lead else lead
            alike = space is self._lead or self.layout(part, own) == self.layout(part, lead)
            parts.append((part, own if alike else space.default()))
        return self.joined(parts)

    def is_legal(self, config: Config) -> bool:
        """Whether it lists legal parts, of one layout, of which the last takes any call."""
        try:
            parts = self.parted(config)
            legal = all(own in self._space_of(part, own) for part, own in parts)
        except (LookupError, ValueError, StopIteration):
            return False
        ends = [part.limits for part, _ in parts] or [()]
        unlimited = (None,) * len(self.problem.measures)
        if not legal or ends[-1] != unlimited or {len(each) for each in ends} != {len(unlimited)}:
            return False
        groups = {each[:i] for each in ends for i in range(len(each))}
        closed = all(any(e[: len(g) + 1] == (*g, None) for e in ends) for g in groups)
        return closed and len({self.layout(part, own) for part, own in parts}) == 1

    def version_of(self, config: Config) -> int:
        """It follows the versions of the parts' schedules."""
        spaces = ((self._space_of(part, own), own) for part, own in self.parted(config))
        return revised(self.version, [space.version_of(own) for space, own in spaces])

    def spaces_at(self, part: Part) -> list[Space]:
        return self._spaces(self.problem.near(part.at), self.machine)

    def layout(self, part: Part, config: Config) -> Config:
        """The knobs on which parts must agree, to read one packed copy of the weights."""
        if not self.problem.constants:
            return Config({})
        if config["schedule"] not in self._packing:
            space = self._space_of(part, config)
            self._packing[space.name] = [n for n, k in space.knobs.items() if k.changes_packing]
        return Config({n: config[n] for n in ("schedule", *self._packing[config["schedule"]])})

    def narrowed(self, part: Part, layout: Config) -> list[Space]:
        """The spaces of a part, pinned to a layout. There may be none."""
        if not layout:
            return self.spaces_at(part)
        packing = {name: value for name, value in layout.items() if name != "schedule"}
        spaces = (space for space in self.spaces_at(part) if space.name == layout["schedule"])
        return [space for space in spaces if space.pin(packing)]

    def space_at(self, part: Part, lead: Config) -> Space:
        """The space of a part, narrowed to read weights as the `lead` config packs them."""
        return next(iter(self.narrowed(part, self.layout(self.parts[-1], lead))), self._lead)

    def joined(self, parts: Sequence[tuple[Part, Config]]) -> Config:
        """Neighbours that have one config become one part."""
        kept: list[tuple[Part, Config]] = []
        for part, config in parts:
            if config not in self._spaces_with(part, config):
                part = replace(part, at=parts[-1][0].at)
            if kept and (kept[-1][0].limits[:-1], kept[-1][1]) == (part.limits[:-1], config):
                kept.pop()
            kept.append((part, config))
        return self.listed(kept)

    def listed(self, parts: Sequence[tuple[Part, Config]]) -> Config:
        knobs: dict[str, Value] = {"schedule": self.name}
        for i, (part, config) in enumerate(parts):
            at = "+".join(f"{name}:{value}" for name, value in part.at.items())
            limits = "+".join(_NO_LIMIT if limit is None else str(limit) for limit in part.limits)
            own: Mapping[str, Value] = {"at": at, "to": f"<{limits}", **config}
            knobs |= {f"{i}.{name}": value for name, value in own.items()}
        return Config(knobs)

    def parted(self, config: Config) -> list[tuple[Part, Config]]:
        given: dict[str, dict[str, Value]] = {}
        for name, value in config.items():
            position, dot, knob = name.partition(".")
            if dot:
                given.setdefault(position, {})[knob] = value
        parts = []
        for _, knobs in sorted(given.items(), key=lambda item: int(item[0])):
            pairs = (pair.split(":") for pair in str(knobs.pop("at")).split("+"))
            ends = str(knobs.pop("to")).removeprefix("<").split("+")
            limits = tuple(None if end == _NO_LIMIT else int(end) for end in ends)
            parts.append((Part({name: int(value) for name, value in pairs}, limits), Config(knobs)))
        return parts

    def homes(self, config: Config) -> list[Point]:
        """The sample point of each part's code: the last among those that share it. They have
        one config, and agree in the `variant` of any space whose code takes one from the point."""
        parts = self.parted(config)
        kinds = [(own, getattr(self._space_of(part, own), "variant", None)) for part, own in parts]
        points = {kind: part.at for kind, (part, _) in zip(kinds, parts, strict=True)}
        return [points[kind] for kind in kinds]

    def _spaces_with(self, part: Part, config: Config) -> Sequence[Config]:
        spaces = self.spaces_at(part)
        return [space.nearest(config) for space in spaces if space.name == config["schedule"]]

    def _space_of(self, part: Part, config: Config) -> Space:
        return next(space for space in self.spaces_at(part) if space.name == config["schedule"])
