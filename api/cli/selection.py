"""From the words of a command line to the problems that a command goes on with."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from zipfile import BadZipFile

import click
import numpy as np

from tilewright.deploy.database.records import Objective
from tilewright.deploy.lookup import query
from tilewright.problems import Problem, ranges, read_workload, sizes, values
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model
from tilewright.problems.network import Network
from tilewright.problems.workload import Skipped, Workload
from tilewright.runtime.config import Config
from tilewright.schedules.registry import default_config, for_target, spaces_for
from tilewright.targets.machine import Machine

_MODEL_FILES = (".onnx", ".pt2")


@dataclass
class Selection:
    """`calls` has the sizes that a log gives its ranges, as parts. A model is among the `weights`
    as its network, or as that network's kernels."""

    weights: dict[Problem, int]
    skipped: list[Skipped]
    calls: Counter[Problem] = field(default_factory=Counter)
    models: dict[Problem, Model] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        words: Sequence[str],
        rows: tuple[int, int] | None = None,
        by_key: bool = True,
        target: str = "host",
        whole_models: bool = False,
    ) -> "Selection":
        """With `--size` and a model's options from the command that is running."""
        given = click.get_current_context().meta
        files = [word for word in words if word.lower().endswith(_MODEL_FILES) and word[0] != "-"]
        how = {name: given.get(name) for name in ("quantize", "cache", "last_token")}
        how["calibration"] = [*map(_request, given.get("calibration", ()))] or None
        if not files and (stray := [name.replace("_", "-") for name in how if how[name]]):
            raise InputError(f"--{stray[0]} applies to a model's file, and none is given")
        declared: Mapping[str, sizes.Range] = {}
        workload = Workload([], [])
        if others := [word for word in words if word not in files]:
            with values.context("--size"):
                declared = sizes.declared("+".join(given.get("size", ())))
            with values.declaring(declared):
                workload = read_workload(others)
        entries = [replace(e, problem=for_target(e.problem, target)) for e in workload.entries]
        workload = replace(workload, entries=entries)
        selection = cls({}, list(workload.skipped))
        for entry in workload.by_key() if by_key else workload.entries:
            selection._add(entry.problem, entry.weight)
        for part, count in workload.calls.items():
            selection.calls[for_target(part, target)] += count
        used = {name for problem in selection.weights for name in problem.ranges}
        for name in sorted(declared.keys() - used) if not files else ():
            selection._widen(declared[name])
        if rows:
            selection._give_rows(*rows)
        for file in files:
            model = _model(file, given.get("size", ()), how)
            network = for_target(model.network, target)
            assert isinstance(network, Network)
            selection.models[network] = model
            for problem, count in ({network: 1} if whole_models else network.kernels).items():
                selection._add(for_target(problem, target), count)
        return selection

    def _add(self, problem: Problem, weight: int) -> None:
        self.weights[problem] = self.weights.get(problem, 0) + weight

    def _widen(self, declared: sizes.Range) -> None:
        """A problem that lies outside the range stays as it is, too."""
        calls: dict[Problem, Counter[Problem]] = {}
        for fixed, weight in list(self.weights.items()):
            if not fixed.ranges and (whole := ranges.widened(fixed, declared)):
                self._add(whole, weight)
                calls.setdefault(whole, Counter())
                if point := ranges.point_in(whole, fixed):
                    calls[whole][whole.near(point)] += self.weights.pop(fixed)
        if not calls:
            raise InputError(
                f"--size: no problem has a size called {declared.name}; write {{{declared.name}}} "
                "in its place, or use rows for each matmul's M, or mb for each minibatch"
            )
        for each in calls.values():
            self.calls.update(each if each.total() > 1 else {})  # One call is only an example.

    def _give_rows(self, first: int, last: int) -> None:
        """Each matmul's weight goes to the part that serves its own M."""
        if not (found := [problem for problem in self.weights if problem.driver == "matmul"]):
            raise UnsupportedError("--rows applies to matmul, and there is none among the problems")
        for problem, weight in [(problem, self.weights.pop(problem)) for problem in found]:
            parts = ranges.row_range(problem, first, last)
            whole, rows = ranges.whole_of(parts[0]), sizes.typical(problem.inputs["src"].shape[-2])
            split = ranges.split(whole, [part.sample_point for part in parts])
            for part in parts:
                self.weights.setdefault(part, 1)
            if weight > 1 or len(found) > 1:
                self._add(parts[ranges.serving(whole, split, {ranges.ROWS: rows})], weight)

    def keep_supported(self, *machines: Machine) -> None:
        for problem in list(self.weights):
            try:
                for machine in machines:
                    spaces_for(problem, machine)
            except UnsupportedError as reason:
                self.skip(problem, str(reason))

    def skip(self, problem: Problem, reason: str) -> None:
        self.skipped.append(Skipped(problem.text, reason, "", False, self.weights.pop(problem)))

    def enforce_strict(self) -> None:
        if count := sum(not each.rejected for each in self.skipped):
            raise UnsupportedError(
                f"--strict was given, and {count} of the problems are unsupported"
            )

    def announce(self, strict: bool) -> dict[Problem, int]:
        """List what is skipped, and give the rest. It is an error if nothing is left."""
        for each in self.skipped:
            place = f"{each.where}: " if each.where else ""
            click.echo(f"skipped {place}{each.text}: {each.reason}", err=True)
        if not self.weights:
            raise UnsupportedError("none of the problems is supported")
        if strict:
            self.enforce_strict()
        return self.weights


def _model(file: str, declared: Sequence[str], how: Mapping[str, object]) -> Model:
    """A model's own names for its dimensions may be any text."""
    limits = {}
    for text in declared:
        name, _, ends = text.rpartition("=")
        with values.context(f"--size {values.quote(text)}"):
            low, high = values.fields(ends, 2, "NAME=LOW:HIGH")
            limits[name] = values.integer(low), values.integer(high or low)
    model: Model = import_module("tilewright").model(file, sizes=limits, **how)
    return model


def config_for(
    db: Path | None, problem: Problem, machine: Machine, objective: Objective | None = None
) -> tuple[Config, str]:
    """The tuned config, of `objective` if there is one, and `exact`; or the default, `default`.

    A range with records of only some parts is `nearest`.
    """
    strict = not ranges.is_whole(problem)
    for asked in dict.fromkeys((objective, None)):
        match = db and query(db, problem, machine=machine, strict=strict, objective=asked)
        if match and match.config:
            return match.config, match.kind
    return default_config(problem, machine), "default"


def _request(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return dict(arrays)
    except (BadZipFile, ValueError) as error:
        raise InputError(f"{path} is not a file of arrays from numpy.savez: {error}") from None
