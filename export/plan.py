"""What goes into a bundle: each problem's config for every target and machine, compiled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.deploy.database.records import FilePath, Objective, Records
from tilewright.deploy.lookup import warn_of_rivals, winners
from tilewright.deploy.ranges import PartRecord, RangeRecords
from tilewright.problems import ranges
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model
from tilewright.problems.problem import Problem
from tilewright.problems.samples import Part, Point
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.runtime.portable.manifest import JsonObject
from tilewright.runtime.signature import signature
from tilewright.schedules.composite.range.space import RangeSpace
from tilewright.schedules.registry import spaces_for
from tilewright.targets import host
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS, Target
from tilewright.tuner.measure.building import build_all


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
class Variant:
    """A kernel for one target and machine. A range has `parts`, each with what it runs."""

    whole: Exported
    parts: Sequence[tuple[Part, Exported]] = ()

    @property
    def choices(self) -> list[Exported]:
        return [choice for _, choice in self.parts] or [self.whole]

    @property
    def is_tuned(self) -> bool:
        return any(choice.seconds is not None for choice in self.choices)


@dataclass(frozen=True)
class Source:
    """The records to take. A field that is empty or None does not narrow them."""

    db: FilePath | None
    models: Sequence[str]
    threads: int | None
    objective: str | None

    def winners(self, wanted: "Wanted", target: Target) -> Iterator[Variant]:
        if self.db is None:
            return
        problem, how = wanted.problem, (self.threads, self.objective, wanted.points)
        for match in winners(self.db, problem, target, *how):
            machine = match.machine
            if machine and match.config and (not self.models or machine.model in self.models):
                warn_of_rivals(match)
                whole = Exported(problem, machine, match.config, match.seconds, match.objective)
                yield _variant(wanted, whole, match.parts)


@dataclass(frozen=True)
class Wanted:
    """A kernel's problem. Several parts of a range that were `given` make one kernel."""

    problem: Problem
    given: Sequence[Problem]

    @property
    def points(self) -> list[Point]:
        listed = [each.sample_point for each in self.given if each.is_part]
        is_listed = len(listed) == len(self.given) and ranges.is_whole(self.problem)
        return [part.at for part in ranges.split(self.problem, listed)] if is_listed else []


@dataclass(frozen=True)
class ExportedKernel:
    """One kernel of a bundle. Its variants are in order of preference, each with its module."""

    problem: Problem
    given: Sequence[Problem]
    variants: list[tuple[Variant, CompiledModule]]
    model: Model | None = None

    @property
    def modules(self) -> list[CompiledModule]:
        return [module for _, module in self.variants]

    @property
    def on_device(self) -> bool:
        return self.modules[0].target.backend.on_device

    @cached_property
    def arguments(self) -> list[JsonObject]:
        """Its tensors. In C, its sizes follow them."""
        return signature(self.problem)

    @cached_property
    def packed(self) -> list[str]:
        """The arguments that packing takes, the same for a caller whichever variant runs."""
        read = {name for module in self.modules if module.pack for name in module.pack.arguments}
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
    choices = [_choices(wanted, machines, source) for wanted in groups]
    distinct = {_build_key(each.whole): each.whole for kernel in choices for each in kernel}
    jobs = [
        (c.problem, c.machine, c.config, f"{name}_code{i}_")
        for i, c in enumerate(distinct.values())
    ]
    modules = dict(zip(distinct, build_all(jobs), strict=True))
    return [
        ExportedKernel(w.problem, w.given, [(v, modules[_build_key(v.whole)]) for v in kernel])
        for w, kernel in zip(groups, choices, strict=True)
    ]


def _build_key(choice: Exported) -> tuple[object, ...]:
    return choice.problem.text, replace(choice.machine, model=""), choice.config


def _groups(problems: Sequence[Problem]) -> list[Wanted]:
    """Fixed problems first, so that C finds one before a range that covers it."""
    groups: dict[str, dict[str, Problem]] = {}
    for problem in sorted(problems, key=lambda problem: bool(problem.ranges)):
        whole = ranges.whole_of(problem) if problem.is_part else problem
        group = groups.setdefault(whole.text, {})
        if group.setdefault(problem.text, problem).identity != problem.identity:
            raise InputError(f"two different graphs are called {problem.text!r}; name them apart")
    listed = (list(group.values()) for group in groups.values())
    return [Wanted(ranges.whole_of(each[0]) if each[1:] else each[0], each) for each in listed]


def _choices(wanted: Wanted, machines: Sequence[Machine], source: Source) -> list[Variant]:
    variants: list[Variant] = []
    for base in machines:
        try:
            variants += _variants(wanted, base, source)
        except UnsupportedError as reason:
            # Its hosts are still served if another target needs only some of its features.
            if not any(other.target.features < base.target.features for other in machines):
                raise UnsupportedError(f"{wanted.problem} on {base.target}: {reason}") from None
    return variants


def _variants(wanted: Wanted, base: Machine, source: Source) -> list[Variant]:
    """A variant for each processor model with records, `base`'s first; without any, the default."""

    def preference(variant: Variant) -> tuple[object, ...]:
        machine = variant.whole.machine
        return machine.model != base.model, machine.model, machine != base, -machine.threads

    tuned: dict[str, Variant] = {}
    for variant in sorted(source.winners(wanted, base.target), key=preference):
        tuned.setdefault(variant.whole.machine.model, variant)
    return list(tuned.values()) or [_untuned(wanted, base)]


def _untuned(wanted: Wanted, machine: Machine) -> Variant:
    problem = wanted.problem
    if not isinstance(space := spaces_for(problem, machine)[0], RangeSpace):
        return Variant(Exported(problem, machine, space.default()))
    parts = [PartRecord(*each) for each in space.parted(space.default())]
    if wanted.points:
        parts, _ = RangeRecords(problem, machine).parts(wanted.points)
    config = space.listed([(each.part, each.config) for each in parts])
    return _variant(wanted, Exported(problem, machine, config), parts)


def _variant(wanted: Wanted, whole: Exported, parts: Sequence[PartRecord]) -> Variant:
    def exported(each: PartRecord) -> Exported:
        given = (p for p in wanted.given if p.is_part and p.sample_point == each.part.at)
        problem = next(given, wanted.problem.near(each.part.at))
        if not each.trial:
            return Exported(problem, whole.machine, each.config)
        return Exported(problem, whole.machine, each.config, each.trial.seconds, whole.objective)

    return Variant(whole, [(each.part, exported(each)) for each in parts])
