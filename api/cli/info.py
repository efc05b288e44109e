"""`tilewright info`."""

import click

from tilewright.cli import options
from tilewright.tuner.report import units

_PEAKS = {"f32": ("f32", "f32"), "bf16": ("bf16", "bf16"), "int8": ("u8", "s8")}


@click.command("info")
@options.target
@options.threads
def command(target: str, threads: int | None) -> None:
    """Describe this machine and this installation."""
    from importlib.metadata import version

    from tilewright.deploy.database import records
    from tilewright.problems.drivers import DRIVERS
    from tilewright.problems.dtypes import DType
    from tilewright.runtime import cache
    from tilewright.runtime.module_cache import COMPILER
    from tilewright.schedules.registry import SPACES
    from tilewright.targets import host
    from tilewright.targets.instructions import mmas_for
    from tilewright.tuner.measure import probe

    def say(what: str, *values: object) -> None:
        click.echo(f"{what:10} {', '.join(map(str, values))}")

    machine = host.resolve(target, threads)
    spaces = SPACES[machine.target.backend.name]
    say("version", version("tilewright"), COMPILER, f"database format {records.FORMAT}")
    say("drivers", *DRIVERS)
    say("schedules", *(f"{space.name} {space.version}" for space in spaces))
    say("cache", cache.directory())
    say("machine", machine.model)
    say("target", machine.target, *filter(None, [host.fallback_reason()]))
    say("runs", *host.runnable_targets())
    say("threads", machine.threads)
    say("caches", *(f"L{n} {units.size(getattr(machine, f'l{n}'))}" for n in (1, 2, 3)))
    if machine.target.backend.on_device:
        return
    for label, types in _PEAKS.items():
        a, b = map(DType, types)
        for mma in reversed(mmas_for(machine.target, a, b, "strict")):
            if mma.a.bits == a.bits:
                say(f"peak {label}", units.rate(probe.peak(machine, mma.name)), mma.name)
    say("memory", units.rate(probe.bandwidth(machine, 1 << 40), "B"))
