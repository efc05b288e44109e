"""A problem with ranges has no knobs of its own. Its config lists its parts, and theirs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright.problems.problem import Problem
from tilewright.problems.samples import Part, parts_of
from tilewright.runtime.config import Config, Value
from tilewright.schedules.composite.range import waves
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine

Spaces = Callable[[Problem, Machine], list[Space]]
_NO_LIMIT = "any"


class RangeSpace(Space):
    """`2.at` is the third part's sample point, `2.to` its limits, and `2.rows` its knob `rows`."""

    name = "range"
    drivers = ()
    version = 1

    def __init__(self, problem: Problem, machine: Machine, spaces: Spaces) -> None:
        super().__init__(problem, machine)
        self._spaces, self.parts = spaces, parts_of(problem, machine.target.backend.on_device)
        self._lead = spaces(problem.near(self.parts[-1].at), machine)[0]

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

    def space_at(self, part: Part, lead: Config) -> Space:
        """The space of a part, narrowed to read weights as the `lead` config packs them."""
        spaces = self._spaces(self.problem.near(part.at), self.machine)
        if not self.problem.constants:
            return spaces[0]
        for space in spaces:
            packing = {name: lead.get(name) for name, k in space.knobs.items() if k.changes_packing}
            if space.name == lead["schedule"] and space.pin(packing):
                return space
        return self._lead

    def joined(self, parts: Sequence[tuple[Part, Config]]) -> Config:
        """Neighbours that have one config become one part."""
        kept: list[tuple[Part, Config]] = []
        for part, config in parts:
            if config not in self._spaces_with(part, config):
                part = replace(part, at=parts[-1][0].at)
            if kept and (kept[-1][0].limits[:-1], kept[-1][1]) == (part.limits[:-1], config):
                kept.pop()
            kept.append((part, config))
        knobs: dict[str, Value] = {"schedule": self.name}
        for i, (part, config) in enumerate(kept):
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

    def _spaces_with(self, part: Part, config: Config) -> Sequence[Config]:
        spaces = self._spaces(self.problem.near(part.at), self.machine)
        return [space.nearest(config) for space in spaces if space.name == config["schedule"]]
