"""A problem of a user's own operator, and how another process finds that operator."""

import importlib.util
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, cast

from tilewright.problems.drivers import DRIVERS
from tilewright.problems.errors import InputError, TilewrightError, UnsupportedError
from tilewright.problems.options import Options, types_text
from tilewright.problems.problem import Listed, Problem

loading: list[Path] = []
"""The files that are being run for their operators."""


@dataclass(frozen=True)
class Custom(Listed):
    """Its text holds a hash of the expression, so that records follow edits.

    Its stock schedule has the knobs of the built-in problem that it is `like`, unless it is
    computed `in_lines`. `digest` covers the expression in full, `intrinsics` their forms, and
    `source_hash` the rest of the definition.
    """

    driver = "custom"

    parameters: tuple[tuple[str, float], ...]
    source_hash: int = 0
    like: Problem | None = None
    digest: str = ""
    intrinsics: tuple[str, ...] = ()
    has_extremes: bool = False
    needs_wide_integers: bool = False
    in_lines: bool = False
    definition: Any = field(default=None, compare=False, repr=False)
    """The operator or, in a problem that has come from another process, its pickle."""

    def __getstate__(self) -> dict[str, object]:
        is_pickled = isinstance(self.definition, bytes)
        return vars(self) | {
            "definition": self.definition if is_pickled else _sent(self.definition)
        }

    def at(self, values: Mapping[str, int]) -> Self:
        """The function is traced again, unless that would leave a tensor empty."""
        if not self.ranges:
            return self
        return cast(Self, _traced_at(self, self.operator, tuple(values.items())))

    @property
    def revision(self) -> int:
        return int(self.has_extremes)

    @property
    def operations(self) -> int:
        return self.like.operations if self.like else 0

    @property
    def identity(self) -> object:
        return self.label, self.digest, self.source_hash

    @property
    def operator(self) -> Any:
        """Only a coordinator and its workers send each other one. No text or record holds code."""
        return _received(self.definition) if isinstance(self.definition, bytes) else self.definition


def _sent(operator: Any) -> bytes:
    import cloudpickle

    before = cloudpickle.list_registry_pickle_by_value()
    try:
        return bytes(cloudpickle.dumps(operator))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"{operator.name} cannot be sent to a worker: {error}; define it at the top level of "
            "a file, or without that object"
        ) from None
    finally:  # Operators register their own modules as they are pickled.
        for name in cloudpickle.list_registry_pickle_by_value() - before:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])


_received = lru_cache(maxsize=256)(pickle.loads)


def defined(name: str, file: str) -> Any:
    """The operator of a name. A worker first runs the file that defines it."""
    if name not in DRIVERS:
        load(file)
    if name not in DRIVERS:
        raise InputError(f"{name} must be defined at the top level of {file}")
    return DRIVERS[name]


@lru_cache(maxsize=256)
def _traced_at(problem: Custom, operator: Any, values: tuple[tuple[str, int], ...]) -> Problem:
    moved = Problem.at(problem, dict(values))
    if any(0 in spec.shape for spec in (*moved.inputs.values(), *moved.outputs.values())):
        return moved
    options = Options({"ddt": types_text(*problem.outputs.values())})
    traced: Problem = operator.problem(
        moved.inputs, dict(problem.parameters), options, problem.name
    )
    if traced.outputs != moved.outputs:
        raise InputError(f"the outputs of {traced} do not have the shapes that {problem} gives")
    return traced


def load(file: str | os.PathLike[str]) -> None:
    """Run a Python file, so that the operators which it defines become drivers."""
    path = Path(file).absolute()
    spec = importlib.util.spec_from_file_location(f"tilewright_operators.{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise InputError(f"{file} is not a Python file")
    loading.append(path)
    try:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    except TilewrightError:
        raise
    except Exception as error:
        raise InputError(blamed(error, str(path))) from error
    finally:
        loading.pop()


@contextmanager
def blaming(
    function: Callable[..., object], kind: type[TilewrightError] = InputError
) -> Iterator[None]:
    """Makes any failure an error at the line of the user's function that led to it."""
    try:
        yield
    except Exception as error:
        code = getattr(inspect.unwrap(function), "__code__", None)
        place = (code.co_filename, code.co_firstlineno) if code else (repr(function), 0)
        kind = UnsupportedError if isinstance(error, UnsupportedError) else kind
        failure = kind(blamed(error, *place))
        if isinstance(error, TilewrightError) or _is_from_tvm(error):
            raise failure from None
        raise failure from error


def blamed(error: Exception, file: str, line: int = 0) -> str:
    """An error's message, after the last line of a user's file that led to it, or else `line`."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    place = f"{file}:{last}" if (last := lines[-1] if lines else line) else file
    if isinstance(error, TilewrightError):
        return f"{place}: {error}"
    if _is_from_tvm(error):  # The rest is a dump of its IR.
        reason = str(error).strip().partition("\n")[0].rpartition(" is false: ")[2]
        return f"{place}: TVM cannot take this: {reason[:200]}"
    return f"{place}: {type(error).__name__}: {error}"


def _is_from_tvm(error: Exception) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return frames[-1].filename.endswith((".cc", ".h", ".pxi")) or "/tvm" in frames[-1].filename
