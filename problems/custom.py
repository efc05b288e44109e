"""A problem of a user's own operator, and how another process finds that operator."""

import importlib.util
import os
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.problems.drivers import DRIVERS
from tilewright.problems.errors import InputError, TilewrightError
from tilewright.problems.problem import Listed, Problem

loading: list[Path] = []
"""The files that are being run for their operators."""


@dataclass(frozen=True)
class Custom(Listed):
    """Its text holds a hash of the expression, so that records follow edits.

    Its stock schedule has the knobs of the built-in problem that it is `like`.
    """

    driver = "custom"

    parameters: tuple[tuple[str, Any], ...]
    source: str = field(compare=False)
    source_hash: int = 0
    like: Problem | None = None

    @property
    def operations(self) -> int:
        return self.like.operations if self.like else 0

    @property
    def identity(self) -> object:
        return self.label, self.source_hash

    @property
    def operator(self) -> Any:
        """A worker first runs the file that defines it. No text or record can name a file."""
        name = self.label.partition(" ")[0]
        if name not in DRIVERS:
            load(self.source)
        if name not in DRIVERS:
            raise InputError(f"{name} must be defined at the top level of {self.source}")
        return DRIVERS[name]


def load(file: str | os.PathLike[str]) -> None:
    """Run a Python file, so that the operators which it defines become drivers."""
    path = Path(file).absolute()
    spec = importlib.util.spec_from_file_location(f"tilewright_operators.{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise InputError(f"{file} is not a Python file; operators that are tuned must be in one")
    loading.append(path)
    try:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    except TilewrightError:
        raise
    except Exception as error:
        raise InputError(blamed(error, str(path))) from error
    finally:
        loading.pop()


def blamed(error: Exception, file: str) -> str:
    """An error's message, after the last line of a user's file that led to it."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    kind = "" if isinstance(error, TilewrightError) else f"{type(error).__name__}: "
    return f"{file}{f':{lines[-1]}' if lines else ''}: {kind}{error}"
