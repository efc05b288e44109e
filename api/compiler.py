"""From a problem to a kernel that can be called, through caches that keep TVM out of a restart."""

from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module
from typing import overload

from tilewright.deploy.database.records import FilePath
from tilewright.deploy.lookup import tuned
from tilewright.problems import Problem, parse
from tilewright.problems.errors import InputError
from tilewright.problems.model import Model
from tilewright.runtime import module_cache
from tilewright.runtime.config import Config, Value
from tilewright.runtime.executable import link
from tilewright.runtime.module import CompiledModule
from tilewright.runtime.portable.kernel import Kernel
from tilewright.runtime.portable.model import CompiledModel
from tilewright.schedules.composite.range.space import RangeSpace
from tilewright.schedules.registry import (
    default_config,
    for_target,
    space_of,
    spaces_for,
    steps_version,
)
from tilewright.targets import host
from tilewright.targets.machine import Machine


@overload
def compile(
    problem: Problem | str,
    db: FilePath | None = ...,
    target: str = ...,
    threads: int | None = ...,
    config: Mapping[str, Value] | None = ...,
    objective: str | None = ...,
) -> Kernel: ...
@overload
def compile(
    problem: Model,
    db: FilePath | None = ...,
    target: str = ...,
    threads: int | None = ...,
    config: Mapping[str, Value] | None = ...,
    objective: str | None = ...,
) -> CompiledModel: ...
def compile(
    problem: Problem | str | Model,
    db: FilePath | None = None,
    target: str = "host",
    threads: int | None = None,
    config: Mapping[str, Value] | None = None,
    objective: str | None = None,
) -> Kernel | CompiledModel:
    """A kernel with this machine's winner in `db`, or else the default config.

    `config` forces one instead. Knobs that it leaves out stay as near their defaults as is legal.
    `objective` picks among the records of several.
    A user's own operator is checked against its reference when it is first built.
    A model comes back with its weights bound, and takes its own input names.
    """
    if isinstance(problem, Model):
        return bound(problem, compile(problem.network, db, target, threads, config, objective))
    problem, machine = for_target(parse(problem), target), host.resolve(target, threads)
    if config is not None:
        chosen, match = completed(problem, machine, config), "given"
    elif db is not None and (found := tuned(db, problem, machine, objective)).config:
        chosen, match = found.config, found.kind
    else:
        chosen, match = default_config(problem, machine), "default"
    module = _linked_module(problem, machine, chosen, steps_version(problem, machine, chosen))
    kernel: Kernel = machine.target.backend.load(module, machine, match)
    return kernel


def bound(model: Model, whole: Kernel) -> CompiledModel:
    """The kernel of its network, with its weights."""
    state = {name: model.network.inputs[name] for name in model.state}
    return CompiledModel(
        whole.bind(**model.weights), model.inputs, model.outputs, state, model.cache
    )


def completed(problem: Problem, machine: Machine, given: Mapping[str, Value]) -> Config:
    """The legal config that has the `given` knobs, and is otherwise near the default."""
    if not isinstance(given, Mapping):
        raise InputError(f"config must map knobs to values, not be a {type(given).__name__}")
    if isinstance(space := spaces_for(problem, machine)[0], RangeSpace):
        return _completed_range(space, given)
    space = space_of(problem, machine, {**space.default(), **given})
    if unknown := given.keys() - space.knobs.keys() - {"schedule"}:
        raise InputError(f"{space.name} has no knob {min(unknown)!r}; use {', '.join(space.knobs)}")
    config = space.nearest({**space.default(), **given})
    for name, knob in space.knobs.items():
        if name in given and config[name] != given[name]:
            legal = ", ".join(map(str, knob.values(space, config)))
            raise InputError(f"{name}={given[name]!r} is not legal here; use {legal}")
    return config


def _completed_range(space: RangeSpace, given: Mapping[str, Value]) -> Config:
    """Either a list of parts, or knobs for the last part, which the others follow."""
    if given.get("schedule") == space.name:
        if not space.is_legal(config := Config(given)):
            raise InputError(f"the config does not list legal parts of {space.problem}")
        return config
    lead = completed(space.problem.near(space.parts[-1].at), space.machine, given)
    spaces = [(part, space.space_at(part, lead)) for part in space.parts]
    return space.joined([(p, own.nearest({**own.default(), **given})) for p, own in spaces])


@lru_cache(maxsize=256)
def _linked_module(
    problem: Problem, machine: Machine, config: Config, version: int
) -> CompiledModule:
    """`version` keeps the edits of a user's schedule apart."""

    def build() -> CompiledModule:
        return link(
            import_module("tilewright.tuner.check.first_build").build(problem, machine, config)
        )

    return module_cache.remembered(f"linked {version}", problem, machine, config, build)
