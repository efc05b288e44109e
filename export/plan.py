"""What goes into a bundle: each problem's config for every target and machine, compiled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tqdm import tqdm

from tilewright.deploy import ranges
from tilewright.deploy.database.records import FilePath, Objective, Records
from tilewright.deploy.lookup import warn_of_rivals, winners
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.runtime.portable.manifest import JsonObject
from tilewright.runtime.signature import signature
from tilewright.schedules.registry import default_config
from tilewright.targets import host
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS, Target
from tilewright.tuner.check import first_build


@dataclass(frozen=True)
class Exported:
    """One config in a bundle: the winner on `machine` if it has `seconds`, or else its default."""

    problem: Problem
    machine: Machine
    config: Config
    seconds: float | None = None
    objective: Objective | None = None

    @property
    def target(self) -> Target:
        return self.machine.target

    @property
    def match(self) -> str:
        return "default" if self.seconds is None else "exact"


@dataclass(frozen=True)
class Source:
    """The records to take. A field that is empty or None does not narrow them."""

    db: FilePath | None
    models: Sequence[str]
    threads: int | None
    objective: str | None

    def winners(self, problem: Problem, target: Target) -> Iterator[Exported]:
        if self.db is None:
            return
        for match in winners(self.db, problem, target, self.threads, self.objective):
            machine = match.machine
            if machine and match.config and (not self.models or machine.model in self.models):
                warn_of_rivals(match)
                yield Exported(problem, machine, match.config, match.seconds, match.objective)


@dataclass(frozen=True)
class KernelPart:
    choice: Exported
    module: CompiledModule


Variant = list[KernelPart]
"""A kernel for one target and machine: a part for each problem of a range, or just the one."""


@dataclass(frozen=True)
class ExportedKernel:
    """One kernel of a bundle. Its variants are in order of preference."""

    problems: list[Problem]
    variants: list[Variant]

    @property
    def problem(self) -> Problem:
        return self.problems[-1]

    @property
    def on_device(self) -> bool:
        return self.variants[0][0].choice.target.backend.on_device

    @property
    def has_rows(self) -> bool:
        return bool(self.problem.ranges)

    @property
    def arguments(self) -> list[JsonObject]:
        return signature(self.problem)

    @property
    def packed(self) -> list[str]:
        """The arguments that packing takes, the same for a caller whichever variant runs."""
        packs = [part.module.pack for variant in self.variants for part in variant]
        read = {name for pack in packs if pack for name in pack.arguments}
        if not self.on_device:
            read.update(self.problem.constants[:1])
        return [name for name in self.problem.inputs if name in read]


def bases(
    db: FilePath | None, targets: Sequence[str], models: Sequence[str], threads: int | None
) -> list[Machine]:
    """For each target, the preferred first, the machine whose defaults serve without a record."""
    known: list[Machine] = []
    if db is not None:
        with Records(db) as records:
            known = records.machines()
    for model in models:
        if model not in (names := sorted({machine.model for machine in known})):
            raise InputError(f"no records of machine {model!r}; the database has {names or 'none'}")
    chosen = [m for m in known if m.model in models and threads in (None, m.threads)]
    found = {}
    for name in targets or [machine.target.name for machine in chosen] or ["host"]:
        here = host.resolve(name, threads, runnable=False)
        found[here.target] = next((m for m in chosen if m.target == here.target), here)
    if len({target.architecture for target in found}) > 1:
        mixed = ", ".join(target.name for target in found)
        raise InputError(f"one bundle is for one architecture; export {mixed} separately")
    if sum(target.backend.on_device for target in found) > 1:
        raise InputError("one bundle is for one GPU architecture; export each separately")
    preferred = [found[target] for target in reversed(CPU_TARGETS.values()) if target in found]
    return preferred or list(found.values())


def plan(
    problems: Sequence[Problem], machines: Sequence[Machine], source: Source, name: str
) -> list[ExportedKernel]:
    groups = _groups(problems)
    choices = [_choices(group, machines, source) for group in groups]
    distinct = {
        _build_key(choice): choice for kernel in choices for variant in kernel for choice in variant
    }
    progress = tqdm(distinct.items(), "compiling", unit="kernel", leave=False, disable=None)
    modules = {
        key: first_build.build(choice.problem, choice.machine, choice.config, f"{name}_code{i}_")
        for i, (key, choice) in enumerate(progress)
    }
    return [
        ExportedKernel(
            group, [[KernelPart(c, modules[_build_key(c)]) for c in variant] for variant in kernel]
        )
        for group, kernel in zip(groups, choices, strict=True)
    ]


def _build_key(choice: Exported) -> tuple[object, ...]:
    return choice.problem.text, replace(choice.machine, model=""), choice.config


def _groups(problems: Sequence[Problem]) -> list[list[Problem]]:
    """Problems of one shape alone, then together those that differ only in their nominal rows."""
    groups: dict[tuple[bool, str], dict[str, Problem]] = {}
    for problem in problems:
        key = False, problem.text
        if groups.get(key, {}).get(problem.text, problem).identity != problem.identity:
            raise InputError(f"two different graphs are called {problem.text!r}; name them apart")
        if ranges.has_runtime_rows(problem):
            key = True, f"{ranges.family(problem)} {[f['strides'] for f in signature(problem)]}"
        elif problem.ranges:
            raise UnsupportedError(f"{problem}: a bundle takes only --runtime_dims_masks")
        groups.setdefault(key, {})[problem.text] = problem
    return [
        sorted(group.values(), key=ranges.nominal_rows) if ranged else list(group.values())
        for (ranged, _), group in sorted(groups.items(), key=lambda item: item[0][0])
    ]


def _choices(
    group: list[Problem], machines: Sequence[Machine], source: Source
) -> list[list[Exported]]:
    variants: list[list[Exported]] = []
    for base in machines:
        try:
            variants += _variants(group, base, source)
        except UnsupportedError as reason:
            # Its hosts are still served if another target needs only some of its features.
            if not any(other.target.features < base.target.features for other in machines):
                raise UnsupportedError(f"{group[0]} on {base.target}: {reason}") from None
    return variants


def _variants(group: list[Problem], base: Machine, source: Source) -> Iterator[list[Exported]]:
    """A variant for each processor model with records, `base`'s first; without any, the default."""
    records = {
        (problem, each.machine): each
        for problem in group
        for each in source.winners(problem, base.target)
    }
    tuned: dict[str, Machine] = {}
    for machine in sorted(
        (machine for _, machine in records),
        key=lambda m: (m.model != base.model, m.model, m != base, -m.threads),
    ):
        tuned.setdefault(machine.model, machine)
    for machine in tuned.values() or [base]:
        yield [
            records.get((problem, machine))
            or Exported(problem, machine, default_config(problem, machine))
            for problem in group
        ]
