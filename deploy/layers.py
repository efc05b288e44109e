"""Which instructions each layer of a model gets, found without building any kernel."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.deploy.database.records import FilePath
from tilewright.deploy.lookup import tuned
from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.errors import InputError
from tilewright.problems.model import Model, problem_in
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.schedules.registry import default_config, for_target
from tilewright.targets import host


@dataclass(frozen=True)
class Layer:
    """A product, a convolution or attention, which each call of the model runs `count` times.

    `types` are those of its operands. On a GPU, `instructions` names its schedule.
    """

    problem: Problem
    count: int
    types: str
    instructions: tuple[str, ...]

    def __str__(self) -> str:
        shape, how = self.problem.text.split()[-1], " or ".join(self.instructions)
        return f"{self.count:4} x {self.problem.driver} {self.types} {shape} runs on {how}"


class Layers(list[Layer]):
    def __str__(self) -> str:
        return "\n".join(map(str, self))


def explain(
    model: Model | Network,
    db: FilePath | None = None,
    target: str = "host",
    threads: int | None = None,
) -> Layers:
    """The layers of a model or a graph, with the instructions that `compile` would give them."""
    if not isinstance(model, Model | Network):
        raise InputError(f"explain takes a model or a graph, not a {type(model).__name__}")
    network = for_target(problem_in(model), target)
    assert isinstance(network, Network)
    return layers_of(network.kernels, db, target, threads)


def layers_of(
    kernels: Mapping[Problem, int], db: FilePath | None, target: str, threads: int | None
) -> Layers:
    machine, found = host.resolve(target, threads, runnable=False), Layers()
    for problem, count in kernels.items():
        if problem.operations == 0:
            continue
        adapted = for_target(problem, target)
        config = (db and tuned(db, adapted, machine).config) or default_config(adapted, machine)
        # A range has a config for each of its parts.
        used, schedules = (
            [str(value) for name, value in config.items() if name.split(".")[-1] == knob]
            for knob in ("dot", "schedule")
        )
        names = dict.fromkeys(used or (name for name in schedules if name != "range"))
        operands = list(problem.inputs.values())[: 1 + isinstance(problem, ContractionProblem)]
        found.append(Layer(problem, count, ":".join(x.type for x in operands), tuple(names)))
    return found
