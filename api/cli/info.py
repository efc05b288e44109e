"""`tilewright info`."""

import click

from tilewright.cli import options
from tilewright.tuner.report import units

_PEAKS = (
    ("f32", "fma", "fma"),
    ("f32", "neon", "fma"),
    ("bf16", "avx512bf16", "vdpbf16ps"),
    ("int8", "avx512vnni", "vpdpbusd"),
    ("bf16", "amx-bf16", "tdpbf16ps"),
    ("int8", "amx-int8", "tdpbusd"),
)


@click.command("info")
@options.target
@options.threads
def command(target: str, threads: int | None) -> None:
    """Describe this machine and this installation."""
    from importlib.metadata import version

    from tilewright.deploy.database import records
    from tilewright.problems.drivers import DRIVERS
    from tilewright.runtime import cache
    from tilewright.runtime.module_cache import COMPILER
    from tilewright.schedules.registry import SPACES
    from tilewright.targets import host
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
    for type, feature, instruction in _PEAKS:
        if feature in machine.target.features:
            say(f"peak {type}", units.rate(probe.peak(machine, instruction)), instruction)
    if not machine.target.backend.on_device:
        say("memory", units.rate(probe.bandwidth(machine, 1 << 40), "B"))
