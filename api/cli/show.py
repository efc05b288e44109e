"""`tilewright show`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tilewright.cli import options

if TYPE_CHECKING:
    from tilewright.problems import Problem
    from tilewright.runtime.config import Config
    from tilewright.schedules.space import Space


@options.command_over_problems("show")
@options.db_if_any
@options.target
@options.threads
@click.option("--config", "changes", metavar="KNOB=VALUE,...", help="Knobs to set by hand.")
@click.option("--knobs", is_flag=True, help="Show the values that each knob may take.")
@click.option("--expression", is_flag=True, help="Show the tensor expression.")
@click.option("--loops", is_flag=True, help="Show the loop nest of a CPU kernel.")
@click.option("--ir", is_flag=True, help="Show the scheduled IR.")
@click.option("--assembly", is_flag=True, help="Show the machine code.")
def command(
    problems: Sequence[str],
    db: Path | None,
    target: str,
    threads: int | None,
    changes: str | None,
    **parts: bool,
) -> None:
    """Print a kernel's knobs, expression, loops and IR; or only the parts that are named."""
    from tilewright import kernels
    from tilewright.cli.selection import Selection, config_for
    from tilewright.deploy.ranges import range_space
    from tilewright.dsl.compose.composite import CompositeKernel
    from tilewright.dsl.cpu.printing import loop_nest
    from tilewright.problems.ranges import is_whole
    from tilewright.schedules import compiler
    from tilewright.schedules.registry import space_of, spaces_for
    from tilewright.targets import host

    if not any(parts.values()):
        parts |= {"knobs": True, "expression": True, "loops": True, "ir": True}
    machine = host.resolve(target, threads, runnable=False)
    selection = Selection.read(problems, target=target)
    selection.keep_supported(machine)
    kernels_shown: list[tuple[Problem, Config, str]] = []
    for problem in selection.announce(strict=False):
        config, kind = config_for(db, problem, machine)
        if not is_whole(problem):
            kernels_shown.append((problem, config, kind))
            continue
        for part, own in range_space(problem, machine).parted(config):
            kernels_shown.append((problem.near(part.at), own, kind))
    for problem, config, kind in kernels_shown:
        if changes is not None:
            config, kind = _changed(config, changes, spaces_for(problem, machine)), "given"
        click.echo(f"# {problem.key}\n# {machine.target}, {kind} config: {config}")
        if parts["knobs"]:
            space = space_of(problem, machine, config)
            for name, knob in space.knobs.items():
                packs = " (changes the packed weights)" if knob.changes_packing else ""
                click.echo(f"# {name}: {' '.join(map(str, knob.values(space, config)))}{packs}")
        if not (parts["expression"] or parts["loops"] or parts["ir"] or parts["assembly"]):
            continue
        program = compiler.schedule(problem, machine, config)
        if parts["expression"]:
            called = (
                [module.problem for module in program.modules]
                if isinstance(program, CompositeKernel)
                else []
            )
            for each in called or [problem]:
                click.echo(f"\n# {each}" * bool(called) + f"\n{kernels.declare(each).script()}")
        if parts["loops"]:
            click.echo(f"\n{loop_nest(program)}")
        if parts["ir"]:
            click.echo(f"\n{program.script()}")
        if parts["assembly"]:
            click.echo(f"\n{program.assembly()}")


def _changed(config: "Config", changes: str, spaces: "Sequence[Space]") -> "Config":
    from tilewright.problems.errors import InputError

    pairs = (change.partition("=") for change in changes.replace(",", " ").split())
    wanted = {name: int(value) if value.isdecimal() else value for name, _, value in pairs}
    schedule = wanted.pop("schedule", config["schedule"])
    space = next((space for space in spaces if space.name == schedule), None)
    if space is None:
        raise InputError(f"no schedule {schedule}; use {', '.join(each.name for each in spaces)}")
    start = config if schedule == config["schedule"] else space.default()
    config = space.nearest({**start, **wanted})
    for name, value in wanted.items():
        if name not in space.knobs:
            raise InputError(f"{schedule} has no knob {name!r}; use {', '.join(space.knobs)}")
        if config[name] != value:
            legal = ", ".join(map(str, space.knobs[name].values(space, config)))
            raise InputError(f"{name}={value} is not legal here; use {legal}")
    return config
