"""A graph's config: its choices of layout and fusion, and the knobs of the kernels they lead to."""

from collections.abc import Mapping

from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine


class NetworkSpace(Space):
    name = "network"
    family = "composite"
    drivers = ("graph",)
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, Network)
        self.network = problem

    def default(self) -> Config:
        return self.joined({})

    def joined(
        self, tuned: Mapping[Problem, Config], choices: Mapping[str, Value] | None = None
    ) -> Config:
        """Knob `rows` of the third kernel is `2.rows`. A kernel that is left out is untuned."""
        chosen = self.network.choices(choices or {})
        knobs = {
            f"{i}.{name}": value
            for i, kernel in enumerate(self.network.arranged(chosen).kernels)
            for name, value in tuned.get(kernel, {}).items()
        }
        return Config({"schedule": self.name, **chosen, **knobs})

    def of_kernels(self, config: Config) -> Config:
        """The config that says the same of the network that it has arranged."""
        return Config({name: v for name, v in config.items() if name not in self.network.knobs})

    def parted(self, config: Config) -> dict[Problem, Config | None]:
        """The config of each problem, run in a call or in packing. None is its default."""
        network = self.network.arranged(config)
        kernels = list(network.kernels)
        given: dict[Problem, dict[str, int | str]] = {s.problem: {} for s in network.steps}
        for name, value in config.items():
            position, dot, knob = name.partition(".")
            if dot:
                given[kernels[int(position)]][knob] = value
        return {problem: Config(knobs) if knobs else None for problem, knobs in given.items()}
