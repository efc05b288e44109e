"""A graph has no knobs of its own. Its config lists those of its kernels."""

from collections.abc import Mapping

from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine


class NetworkSpace(Space):
    name = "network"
    drivers = ("graph",)
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, Network)
        self.network = problem

    def default(self) -> Config:
        return self.joined({})

    def joined(self, tuned: Mapping[Problem, Config]) -> Config:
        """Knob `rows` of the third kernel is `2.rows`. A kernel that is left out is untuned."""
        knobs = {
            f"{i}.{name}": value
            for i, kernel in enumerate(self.network.kernels)
            for name, value in tuned.get(kernel, {}).items()
        }
        return Config({"schedule": self.name, **knobs})

    def parted(self, config: Config) -> dict[Problem, Config | None]:
        """The config of each problem, run in a call or in packing. None is its default."""
        kernels = list(self.network.kernels)
        given: dict[Problem, dict[str, int | str]] = {s.problem: {} for s in self.network.steps}
        for name, value in config.items():
            position, dot, knob = name.partition(".")
            if dot:
                given[kernels[int(position)]][knob] = value
        return {problem: Config(knobs) if knobs else None for problem, knobs in given.items()}
