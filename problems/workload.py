"""Workloads: the problems of a command line, of workload and batch files, and of logs."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path

from tilewright.problems import parser, ranges, values, verbose
from tilewright.problems.drivers import DRIVERS
from tilewright.problems.errors import ConflictError, InputError, UnsupportedError
from tilewright.problems.problem import Problem

MAX_PROBLEMS = 1_000_000
MAX_DEPTH = 32
MAX_INCLUDES = 10_000

_TOKEN = re.compile(r"--[a-z]|-v[0-9]*$|[a-z]{0,3}[0-9]|\\$")
_SIZES = re.compile(r"[a-z]*[0-9]+[a-z]+[0-9]")
_PYTORCH = (
    "PyTorch runs much without oneDNN, such as an f32 Linear, and logs no line for it: "
    "tilewright.pytorch.explain lists a model's problems"
)


@dataclass(frozen=True)
class Entry:
    """A problem, and how many times the workload runs it."""

    problem: Problem
    weight: int


@dataclass(frozen=True)
class Skipped:
    """What was left out and why. `rejected`: oneDNN would not run it either."""

    text: str
    reason: str
    where: str
    rejected: bool
    weight: int = 1


@dataclass(frozen=True)
class Workload:
    """Distinct problems in the order of their first appearance.

    `calls` counts a log's calls of problems with ranges, each as the part at its sizes.
    """

    entries: list[Entry]
    skipped: list[Skipped]
    calls: Counter[Problem] = field(default_factory=Counter)

    @property
    def problems(self) -> list[Problem]:
        return [entry.problem for entry in self.entries]

    def by_key(self) -> list[Entry]:
        """One entry for each key: its first problem, with the weights of all added up."""
        merged: dict[str, Entry] = {}
        for entry in self.entries:
            first = merged.get(entry.problem.key, replace(entry, weight=0))
            merged[entry.problem.key] = replace(first, weight=first.weight + entry.weight)
        return list(merged.values())


def read_workload(arguments: Sequence[str]) -> Workload:
    """Reads `DRIVER {option | problem}...`, or the paths of workload files and logs.

    Unsupported problems are skipped. So are conflicts that nobody wrote out: those that a comma
    list or a batch file brings together, and damaged lines of a log. Other mistakes raise.
    """
    reader = _Reader()
    reader.read_arguments(arguments)
    results = _Results()
    for request in reader.requests:
        request(results)
    if not results.weights and all(each.rejected for each in results.skipped.values()):
        for first in results.skipped.values():
            raise InputError(_located(first.where, f"{first.text}: {first.reason}"))
        raise InputError(
            f"there is no problem in {values.quote(' '.join(map(str, arguments)))}: "
            "expected text such as 'matmul 2x3:3x4', a workload file or an ONEDNN_VERBOSE log. "
            + _PYTORCH
        )
    entries = [Entry(problem, weight) for problem, weight in results.weights.items()]
    return Workload(entries, list(results.skipped.values()), results.calls)


@dataclass
class _Results:
    weights: Counter[Problem] = field(default_factory=Counter)
    skipped: dict[str, Skipped] = field(default_factory=dict)
    calls: Counter[Problem] = field(default_factory=Counter)

    def add_cases(
        self, cases: parser.Expansion, where: str, weight: int, skips: type[InputError]
    ) -> None:
        for case in cases:
            try:
                self.weights[case.build()] += weight
            except InputError as error:
                if not isinstance(error, (UnsupportedError, skips)):
                    place = _located(where, f"{case.driver} {values.quote(case.token)}")
                    raise type(error)(f"{place}: {error}") from None
                self.skip(str(case), error, where, weight)

    def add_event(self, event: verbose.Event, log: verbose.Log, where: str) -> None:
        if not (weight := log.weight(event)):
            return
        text = event.record
        try:
            text = verbose.translate(event)
            problem = parser.single_case(text).build()
            if event.at and ranges.is_whole(problem):
                self.calls[problem.near(ranges.read_point(event.at, problem))] += weight
            self.weights[problem] += weight
        except InputError as error:
            self.skip(text, error, where, weight)

    def skip(self, text: str, error: InputError, where: str, weight: int) -> None:
        rejected = not isinstance(error, UnsupportedError)
        first = self.skipped.get(text) or Skipped(text, str(error), where, rejected, 0)
        self.skipped[text] = replace(first, weight=first.weight + weight)


class _Reader:
    """Follows tokens and files. Problems are built later, so a limit is hit before the work."""

    def __init__(self) -> None:
        self.requests: list[Callable[[_Results], None]] = []
        self._state: parser.State | None = None
        self._unused = ""
        self._open: list[Path] = []
        self._batches = self._includes = self._problems = 0

    def read_arguments(self, arguments: Sequence[str]) -> None:
        for argument in map(str, arguments):
            words = argument.split() or [""]
            if parser.driver_name(words[0]):
                self._read_tokens(("", token) for _, token in parser.tokens(argument.splitlines()))
            elif self._state is None and not argument.startswith("-"):
                self._read_file(Path(argument))
                self._finish()
            else:
                self._read_tokens([("", argument)])
        self._finish()

    def _finish(self) -> None:
        """Ends a driver's run of tokens, in which every option must have had a problem."""
        if self._unused:
            raise InputError(f"{self._unused} has no problem after it; options come first")
        self._state = None

    def _read_tokens(self, tokens: Iterable[tuple[str, str]], in_log: bool = False) -> None:
        for where, token in tokens:
            if token.startswith("--batch="):
                self._include(token.removeprefix("--batch="), where)
            elif driver := parser.driver_name(token):
                self._finish()
                self._state, self._unused = parser.State(driver), _located(where, token)
            elif not parser.is_harness_option(token):
                with values.context(where):
                    self._read_token(token, where, in_log)

    def _read_token(self, token: str, where: str, in_log: bool) -> None:
        if self._open and not (self._state or self.requests or in_log or token.startswith("-")):
            raise InputError(
                f"{values.quote(token)} is not a driver: {', '.join(DRIVERS)}. "
                f"Nor has the file a line of an ONEDNN_VERBOSE log. {_PYTORCH}"
            )
        if self._state is None or token.isalpha():
            parser.require_driver(token)
        assert self._state is not None
        if token.startswith("-"):
            self._state.set(token)
            if not self._batches and token != "--reset":
                self._unused = _located(where, token)
            return
        cases, weight = self._state.expand(token), self._state.repeats
        self._problems += cases.count
        if self._problems > MAX_PROBLEMS:
            raise InputError(f"the options expand to more than {MAX_PROBLEMS:,} problems")
        lenient = cases.count > 1 or self._batches > 0
        skips = InputError if in_log else ConflictError if lenient else UnsupportedError
        self.requests.append(lambda results: results.add_cases(cases, where, weight, skips))
        self._unused = ""

    def _include(self, name: str, where: str) -> None:
        beside = self._open[-1].parent / name if self._open else Path(name)
        path = beside if os.path.exists(beside) or not os.path.exists(name) else Path(name)
        self._includes += 1
        with values.context(where):
            if os.path.realpath(path) in map(os.path.realpath, self._open):
                cycle = " -> ".join(map(str, (*self._open, path)))
                raise InputError(f"--batch files include each other: {cycle}")
            if self._batches == MAX_DEPTH:
                raise InputError(f"--batch files are nested more than {MAX_DEPTH} deep")
            if self._includes > MAX_INCLUDES:
                raise InputError(f"--batch is used more than {MAX_INCLUDES:,} times")
        self._batches, self._unused = self._batches + 1, ""
        self._read_file(path, where)
        self._batches -= 1

    def _read_file(self, path: Path, where: str = "") -> None:
        before: list[str] = []
        self._open.append(path)
        with _lines(path, where) as lines:
            for line in lines:
                before.append(line)
                if verbose.entries(line):
                    self._read_log(path, itertools.chain(before, lines))
                    break
            else:
                self._read_tokens((f"{path}:{n}", token) for n, token in parser.tokens(before))
        self._open.pop()

    def _read_log(self, path: Path, lines: Iterable[str]) -> None:
        """Log lines, the lines of a workload file among them, and other programs' output."""
        log, follows, held = verbose.Log(), self._state is not None, ""
        for number, line in enumerate(lines, 1):
            if entries := verbose.entries(line):
                for event in filter(log.add, filter(None, map(verbose.event, entries))):
                    where = f"{path}:{number}"
                    self.requests.append(
                        partial(_Results.add_event, event=event, log=log, where=where)
                    )
            elif line.rstrip().endswith("\\") and (held or _is_written(line.split(), follows)):
                held += line
            elif words := [token for _, token in parser.tokens((held + line).splitlines())]:
                held = ""
                if follows := _is_written(words, follows):
                    self._read_in_log(words, f"{path}:{number}")

    def _read_in_log(self, words: list[str], where: str) -> None:
        """A program's output may only look like a problem, so a mistake is reported and passed."""
        try:
            self._read_tokens(((where, word) for word in words), in_log=True)
        except InputError as error:
            if any(word.startswith("--batch=") for word in words):
                raise
            cause, self._state = type(error)(str(error).removeprefix(f"{where}: ")), None
            self.requests.append(lambda results: results.skip(" ".join(words), cause, where, 1))
        self._unused = ""


def _is_written(words: Sequence[str], follows: bool) -> bool:
    """Whether a line in a log is one of a workload file, or `follows` one and goes on with it."""
    first, *rest = words
    if first.startswith("--batch=") or (follows and all(map(_TOKEN.match, words))):
        return True
    if parser.driver_name(first):
        return not rest or _TOKEN.match(rest[0]) is not None
    has_sizes = rest and all(map(_TOKEN.match, rest)) and _SIZES.match(rest[-1])
    return bool(has_sizes and get_close_matches(first, DRIVERS, cutoff=0.8))


@contextmanager
def _lines(path: Path, where: str) -> Iterator[Iterator[str]]:
    name = values.quote(str(path))
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        byte = f"{error.object[error.start]:#x}"
        message = f"{name} is not UTF-8 text (it has the byte {byte}); save it as UTF-8"
        raise InputError(_located(where, message)) from None
    except OSError as error:
        message = f"cannot read {name}: {error.strerror}"
        if not where and isinstance(error, FileNotFoundError):
            message += f"; give a file, or one of the drivers {', '.join(DRIVERS)}"
        raise InputError(_located(where, message)) from None


def _located(where: str, message: str) -> str:
    return f"{where}: {message}" if where else message
