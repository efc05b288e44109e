"""The command line. A command imports what it needs when it runs, so the rest start at once."""

import warnings

import click

from tilewright.cli import (
    bench,
    check,
    db,
    export,
    info,
    listing,
    query,
    report,
    show,
    survey,
    tune,
)


class _Commands(click.Group):
    """Turns errors into a line and an exit status, and warnings into a line."""

    def invoke(self, context: click.Context) -> object:
        from tilewright.problems.errors import InputError, TilewrightError

        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: click.echo(f"warning: {text}", err=True)
            try:
                return super().invoke(context)
            except KeyboardInterrupt:
                message, status = "interrupted; finished trials are stored", 130
            except BrokenPipeError:
                raise
            except OSError as error:
                message = ": ".join(
                    map(str, filter(None, (error.filename, error.strerror or error)))
                )
                status = 2 if error.filename else 1
            except (TilewrightError, MemoryError) as error:
                message, status = str(error), 2 if isinstance(error, InputError) else 1
        click.echo(f"error: {message}", err=True)
        raise SystemExit(status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tilewright", prog_name="tilewright")
def main() -> None:
    """Tune, check and export kernels for deep-learning primitives.

    PROBLEMS is a driver with benchdnn's options and problems, workload files and
    ONEDNN_VERBOSE logs, or a model's .onnx or .pt2 file:

    \b
      tilewright tune matmul --dt=bf16 128x768:768x3072
      tilewright export -o bundle model.log
      tilewright export --size length=1:512 -o bundle model.onnx
    """


for module in (bench, check, db, export, info, listing, query, report, show, survey, tune):
    main.add_command(module.command)
