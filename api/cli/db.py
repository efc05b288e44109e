"""`tilewright db`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tilewright.cli import options, output
from tilewright.tuner.report import units

if TYPE_CHECKING:
    from tilewright.deploy.database.records import Task
    from tilewright.deploy.database.writing import Database

_keep = click.option(
    "--keep",
    type=click.IntRange(1),
    metavar="N",
    help="Keep N trials of each task: the best, and a spread of the rest.",
)


@click.group("db")
def command() -> None:
    """Inspect, combine and tidy tuning databases."""


@command.command("list")
@options.db
@options.as_json
def list_tasks(db: Path, as_json: bool) -> None:
    """Show each task's winner, and whether it is stale."""
    from tilewright.deploy.database.records import Records
    from tilewright.deploy.database.upkeep import summaries

    tables: dict[str, list[Sequence[object]]] = {}
    with Records(db) as records:
        for each in summaries(records):
            best, failures = each.best, sum(not trial.ok for trial in each.trials)
            counts = {"trials": len(each.trials), "failed": failures, "stale": len(each.stale)}
            if as_json:
                names = ("config", "seconds", "speedup", "spread", "error", "confirmed")
                winner = {name: getattr(best, name, None) for name in names}
                output.json_line(**_fields(each.task), **counts, **winner, staleness=each.why)
                continue
            speed = (
                (units.duration(best.seconds), units.ratio(best.speedup)) if best else ("-", "-")
            )
            problem = each.task.problem + (f" (stale: {each.why})" if each.why else "")
            tables.setdefault(_heading(each.task), []).append((*counts.values(), *speed, problem))
    for heading, lines in tables.items():
        click.echo(heading)
        output.table(("trials", "failed", "stale", "best", "speed-up", "problem"), lines)


@command.command()
@options.db
@click.argument("sources", nargs=-1, required=True, type=options.FILE)
def merge(db: Path, sources: Sequence[Path]) -> None:
    """Add the trials of other databases. Merging twice changes nothing."""
    from contextlib import ExitStack

    from tilewright.deploy.database import upkeep
    from tilewright.deploy.database.records import Records
    from tilewright.deploy.database.writing import Database

    with ExitStack() as stack:
        opened = [stack.enter_context(Records(source)) for source in sources]
        database = stack.enter_context(Database(db))
        for source in opened:
            added = 0 if source.path.samefile(db) else upkeep.merge(database, source)
            click.echo(f"{source.path}: {units.counted(added, 'new trial')}")


@command.command()
@click.argument("old", type=options.FILE)
@click.argument("new", type=options.FILE)
@options.as_json
def diff(old: Path, new: Path, as_json: bool) -> None:
    """Show the tasks whose winning config differs between two databases."""
    from tilewright.deploy.database.records import Records
    from tilewright.deploy.database.upkeep import differences

    with Records(old) as before, Records(new) as after:
        for task, *winners in differences(before, after):
            if as_json:
                sides = [w and {"config": dict(w.config), "seconds": w.seconds} for w in winners]
                output.json_line(**_fields(task), old=sides[0], new=sides[1])
                continue
            click.echo(f"{task.problem} on {_heading(task)}")
            for sign, winner in zip("-+", winners, strict=True):
                if winner:
                    click.echo(f"{sign} {units.duration(winner.seconds):>8}  {winner.config}")


@command.command()
@options.db
@_keep
@click.option("-o", "--output", "path", type=options.FILE, help="Instead of standard output.")
def export(db: Path, keep: int | None, path: Path | None) -> None:
    """Write the trials as JSON Lines."""
    from tilewright.deploy.database.exchange import export_lines
    from tilewright.deploy.database.records import Records
    from tilewright.deploy.files import write_whole

    with Records(db) as records:
        lines = (f"{line}\n" for line in export_lines(records, keep))
        if path:
            write_whole(path, lines, source=db)
        else:
            sys.stdout.writelines(lines)


@command.command("import")
@options.db
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def import_files(db: Path, files: Sequence[Path]) -> None:
    """Add trials from JSON Lines. A bad line is skipped, with a warning."""
    from tilewright.deploy.database.exchange import read_file, store
    from tilewright.deploy.database.writing import Database

    contents = {path: read_file(path) for path in files}
    with Database(db) as database:
        for path, found in contents.items():
            click.echo(f"{path}: {units.counted(store(database, found), 'new trial')}")


@command.command()
@options.db
@click.option("--stale", is_flag=True, help="Remove the stale trials of earlier releases.")
@_keep
@click.option("--machine", metavar="M", help="Remove all the trials of this processor model.")
@click.option("--dry-run", is_flag=True, help="Only count them.")
def prune(db: Path, stale: bool, keep: int | None, machine: str | None, dry_run: bool) -> None:
    """Remove trials, and give their space back."""
    from tilewright.deploy.database.upkeep import summaries, surplus
    from tilewright.problems.errors import InputError

    if not stale and keep is None and machine is None:
        raise InputError("say what to prune: --stale, --keep N or --machine M")
    with _existing(db) as database:
        models = sorted({known.model for known in database.machines()})
        if machine is not None and machine not in models:
            raise InputError(f"{db} has no machine {machine!r}; it has {models}")
        count = 0
        with database.transaction():
            for each in summaries(database):
                trials = surplus(each, stale, keep, machine)
                count += len(trials)
                if not dry_run:
                    database.remove(each.number, trials)
        if count and not dry_run:
            database.vacuum()
    click.echo(f"{'would remove' if dry_run else 'removed'} {units.counted(count, 'trial')}")


@command.command()
@options.db
def recheck(db: Path) -> None:
    """Build, check and time this machine's winners again, as after an upgrade."""
    from tilewright.tuner.recheck import rechecked

    tasks = failures = 0
    with _existing(db) as database:
        for task, trials in rechecked(database):
            best = max(trials, key=lambda trial: trial.rank)
            click.echo(
                f"{units.duration(best.seconds):>8} {units.ratio(best.speedup)} {task.problem}"
            )
            tasks += 1
            for trial in trials:
                if not trial.ok:
                    failures += 1
                    click.echo(f"  {trial.status}: {trial.config}: {trial.reason}")
    click.echo(f"rechecked {units.counted(tasks, 'task')} of this machine; {failures} failed")
    if failures:
        raise SystemExit(1)


def _existing(db: Path) -> "Database":
    from tilewright.deploy.database.records import Records
    from tilewright.deploy.database.writing import Database

    Records(db).close()
    return Database(db)


def _heading(task: "Task") -> str:
    return f"{units.machine_name(task.machine)}, cache {task.objective}"


def _fields(task: "Task") -> dict[str, object]:
    machine = task.machine
    where = {"machine": machine.model, "target": machine.target.name, "threads": machine.threads}
    return {"problem": task.problem, **where, **asdict(task.objective), "compiler": task.compiler}
