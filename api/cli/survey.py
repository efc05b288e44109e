"""`tilewright survey`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from tilewright.cli import check, db, options, tune

_TYPES = "f32", "bf16", "f16", "u8:s8:f32", "s8:s8:f32"
_IMAGE = "conv --dir=FWD_I --stag=axb --dtag=axb"
_INT4 = "--dt=bf16:u4:bf16 --attr-fpmath=bf16:true --attr-scales=wei:3:bf16:32x1"


def _awkward() -> Iterator[str]:
    """No tile divides any of these sizes."""
    for types in _TYPES:
        yield f"matmul --dt={types} --bia-dt=f32 --attr-post-ops=relu 67x131:131x45"
        yield f"matmul --dt={types} --wtag=acb --weights=variable 3x19x70:3x70x33"
        yield f"{_IMAGE} --dt={types} mb2ic19oc37ih13kh3sh2ph1"
    for type in _TYPES[:3]:
        yield f"sdpa --dt={type} --mask=causal_bottom_right 1x4x37x64:1x2x64x71:1x2x71x64"
    yield from (f"matmul {_INT4} {rows}x160:160x45" for rows in (1, 35))


def _common(scale: int) -> Iterator[str]:
    for types in _TYPES[:4]:
        yield f"matmul --dt={types} {256 * scale}x1024:1024x4096"
        yield f"{_IMAGE} --dt={types} mb{scale}ic128oc128ih28kh3ph1"
    for type in _TYPES[:2]:
        yield f"sdpa --dt={type} --ktag=abdc {scale}x8x512x64:{scale}x8x64x512:{scale}x8x512x64"
    yield from (f"matmul {_INT4} {rows}x4096:4096x4096" for rows in (1, 128))


@click.command("survey")
@options.target
@options.threads
@click.option("--time", type=float, default=300, metavar="S", help="Seconds of tuning.")
@click.option("-o", "--output", "path", type=options.FILE, default="survey.jsonl", help="The file.")
@click.pass_context
def command(
    context: click.Context, target: str, threads: int | None, time: float, path: Path
) -> None:
    """Check and benchmark this machine, and write its trials to a file that can be shared."""
    from tilewright.targets import host

    scale = 16 if host.resolve(target, threads).target.backend.on_device else 1
    with tempfile.TemporaryDirectory() as folder:
        awkward, common, records = (Path(folder, name) for name in ("awkward", "common", "db"))
        awkward.write_text("\n".join(_awkward()))
        common.write_text("\n".join(_common(scale)))
        where = {"target": target, "threads": threads}
        context.invoke(check.command, problems=[str(awkward)], configs=2, **where)
        try:
            how = {"db": records, "time": time, "cores": (), **where}
            context.invoke(tune.command, problems=[str(common)], **how)
        finally:
            if records.exists():
                context.invoke(db.export, db=records, keep=24, path=path)
                click.echo(f"wrote {path}", err=True)
