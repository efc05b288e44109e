"""From the words of a command line to the problems that a command goes on with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

from tilewright.deploy.database.records import Objective
from tilewright.deploy.lookup import query
from tilewright.deploy.ranges import row_range
from tilewright.problems import Problem, read_workload
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.workload import Skipped
from tilewright.runtime.config import Config
from tilewright.schedules.registry import default_config, for_target, spaces_for
from tilewright.targets.machine import Machine


@dataclass
class Selection:
    weights: dict[Problem, int]
    skipped: list[Skipped]

    @classmethod
    def read(
        cls,
        words: Sequence[str],
        rows: tuple[int, int] | None = None,
        by_key: bool = True,
        target: str = "host",
    ) -> "Selection":
        workload = read_workload(words)
        entries = [replace(e, problem=for_target(e.problem, target)) for e in workload.entries]
        workload = replace(workload, entries=entries)
        selection = cls({}, list(workload.skipped))
        for entry in workload.by_key() if by_key else workload.entries:
            ranged = rows is not None and entry.problem.driver == "matmul"
            for problem in row_range(entry.problem, *rows) if rows and ranged else [entry.problem]:
                selection.weights[problem] = selection.weights.get(problem, 0) + entry.weight
        if rows and not any(problem.driver == "matmul" for problem in selection.weights):
            raise UnsupportedError("--rows applies to matmul, and there is none among the problems")
        return selection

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


def config_for(
    db: Path | None, problem: Problem, machine: Machine, objective: Objective | None = None
) -> tuple[Config, str]:
    """The tuned config, of `objective` if there is one, and `exact`; or the default, `default`."""
    for asked in dict.fromkeys((objective, None)):
        match = db and query(db, problem, machine=machine, strict=True, objective=asked)
        if match and match.config:
            return match.config, "exact"
    return default_config(problem, machine), "default"
