"""The records of whole networks: configs that were timed against the untuned one, call for call."""

import hashlib

from tilewright.deploy.database.records import (
    IN_CONTEXT,
    Records,
    Task,
    Trial,
    in_order,
    staleness,
)
from tilewright.problems.errors import InputError
from tilewright.problems.network import Network
from tilewright.runtime.config import Config
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.registry import space_of, spaces_for
from tilewright.schedules.space import revised
from tilewright.targets.machine import Machine


def key_of(network: Network) -> str:
    """Its name, and a digest of its steps: two models of one name have records of their own."""
    return f"{network.key} {hashlib.sha256(repr(network.identity).encode()).hexdigest()[:16]}"


def task_of(network: Network, machine: Machine) -> Task:
    return Task(key_of(network), machine, IN_CONTEXT)


def version_of(space: NetworkSpace, config: Config) -> int:
    """It changes with the steps that the config arranges, and with any of their schedules."""
    versions = [
        space_of(kernel, space.machine, own).version_of(own)
        for kernel, own in space.parted(config).items()
        if own
    ]
    return revised(space.version, key_of(space.network.arranged(config)), versions)


def winner(records: Records, network: Network, machine: Machine) -> Trial | None:
    """The fastest of the configs that were last timed together, if it is current."""
    task, space = task_of(network, machine), NetworkSpace(network, machine)
    numbers = (n for n, t in records.tasks(task.problem).items() if t.identity == task.identity)
    trials = [trial for number in numbers for trial in records.ranking(number)]
    best = max(trials, key=lambda trial: (trial.measured, trial.rank), default=None)
    return best if best and _is_current(space, task, best) else None


def ordered(network: Network, machine: Machine, config: Config) -> Config:
    """A stored config, with each kernel's knobs together and in their declared order."""
    space = NetworkSpace(network, machine)
    given = space.parted(config).items()
    return space.joined({k: in_order(c, spaces_for(k, machine)) for k, c in given if c}, config)


def _is_current(space: NetworkSpace, task: Task, trial: Trial) -> bool:
    try:
        if trial.version != version_of(space, trial.config):
            return False
    except (InputError, IndexError):  # It is for kernels that the network no longer has.
        return False
    for kernel, own in space.parted(trial.config).items():
        if own:
            theirs = space_of(kernel, space.machine, own)
            if staleness(task, Trial(own, theirs.version_of(own)), [theirs]):
                return False
    return True
