"""benchdnn's command line: options set state, and each other token is a problem."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from math import prod

from tilewright.problems import descriptors, sizes, values
from tilewright.problems.drivers import DRIVERS, OTHER_DRIVERS, builtin
from tilewright.problems.errors import ConflictError, InputError, UnsupportedError
from tilewright.problems.options import Options
from tilewright.problems.primitive import ATTRIBUTE_OPTIONS
from tilewright.problems.problem import Problem

# These steer benchdnn's own run or its choice of implementation, and say nothing of a problem.
_HARNESS_OPTIONS = (
    *("impl", "skip-impl", "global-impl", "global-skip-impl", "perf-template", "mode", "engine"),
    *("mode-modifier", "allow-enum-tags-only", "max-ms-per-prb", "fix-times-per-prb", "verbose"),
    *("canonical", "fast-ref", "mem-check", "memory-kind", "cold-cache", "summary"),
)
_SPELLINGS = {"bia_dt": "bia-dt", "runtime_dim_mask": "runtime-dim-mask"}
_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def driver_name(token: str) -> str | None:
    """The driver that `matmul`, `--matmul` or `MATMUL` names, if oneDNN has it."""
    name = token.lower().removeprefix("--")
    return name if name in DRIVERS or name in OTHER_DRIVERS else None


def require_driver(token: str) -> str:
    name = driver_name(token)
    if name is None:
        raise InputError(f"{values.quote(token)} is not a driver: {', '.join(DRIVERS)}")
    return name


def is_harness_option(token: str) -> bool:
    name, equals, _ = token.removeprefix("--").partition("=")
    return name in _HARNESS_OPTIONS if equals else re.fullmatch(r"-v[0-9]*", token) is not None


def tokens(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each token with its line number, without comments. A `\\` glues its neighbours together."""
    start, held, is_open = 0, "", False
    for number, line in enumerate(lines, 1):
        for token in itertools.takewhile(lambda token: token[0] != "#", line.split()):
            if held and not is_open and token != "\\":
                yield start, held
                held = ""
            start = start if held else number
            held, is_open = held + token.removesuffix("\\"), token.endswith("\\")
    if held:
        yield start, held


@dataclass(frozen=True)
class WrittenProblem:
    """One problem as it was written, with one value for each option."""

    driver: str
    settings: dict[str, str]
    token: str

    def __str__(self) -> str:
        flags = (f"--{name}={value}" for name, value in self.settings.items() if value)
        return " ".join((self.driver, *flags, self.token))

    def build(self) -> Problem:
        if self.driver not in DRIVERS:
            raise UnsupportedError(f"the {self.driver} driver is not supported")
        driver = DRIVERS[self.driver]
        given = {name: value for name, value in self.settings.items() if value}
        options = Options({**driver.defaults, **given})
        build = partial(builtin.build, driver) if isinstance(driver, type) else driver.build
        with values.declaring(options.read("size", sizes.declared)):
            problem = build(options, *descriptors.split_name(self.token))
        problem.check_ranges()
        specs = {**problem.inputs, **problem.outputs}.values()
        size = sum(sizes.least(spec.nbytes) for spec in specs)
        if size > _MEMORY:
            raise ConflictError(
                f"its tensors take {size / 2**30:.4g} GiB, "
                f"and this machine's memory is {_MEMORY / 2**30:.4g} GiB"
            )
        return problem


@dataclass(frozen=True)
class Expansion:
    """The cases of one problem token, which can be counted without making them."""

    driver: str
    lists: dict[str, list[str]]
    token: str
    matches: bool

    @property
    def count(self) -> int:
        return prod(map(len, self.lists.values())) if self.matches else 0

    def __iter__(self) -> Iterator[WrittenProblem]:
        first_mask = self.lists.get("bia_mask", [None])[0]
        for choice in itertools.product(*self.lists.values()) if self.matches else ():
            settings = dict(zip(self.lists, choice, strict=True))
            has_bias = settings.get("bia-dt", "") not in ("", "undef")
            if has_bias or settings.get("bia_mask") == first_mask:
                yield WrittenProblem(self.driver, settings, self.token)


class State:
    """The options that are in force for a driver, each with its list of alternatives."""

    def __init__(self, driver: str) -> None:
        self.driver = driver
        self.lists: dict[str, list[str]] = {}
        self.match: re.Pattern[str] | None = None
        self.repeats = 1

    def set(self, token: str) -> None:
        name, equals, value = token.removeprefix("--").partition("=")
        name = _SPELLINGS.get(name, name)
        if token == "--reset":
            self.lists, self.match = {}, None
        elif is_harness_option(token):
            pass
        elif name == "match":
            self.match = _pattern(value)
        elif name == "repeats-per-prb":
            with values.context(token):
                self.repeats = values.integer(value or "1", least=1)
        else:
            self._check_name(name, token)
            if not equals:
                raise InputError(f"{token} needs a value, written as {token}=VALUE")
            self.lists[name] = value.split(",")

    def expand(self, token: str) -> "Expansion":
        """The problem under each combination of the alternatives, or none if `--match` says so."""
        matches = self.match is None or self.match.search(token) is not None
        return Expansion(self.driver, dict(self.lists), token, matches)

    def _check_name(self, name: str, token: str) -> None:
        if self.driver not in DRIVERS:
            return
        known = [*DRIVERS[self.driver].defaults, *ATTRIBUTE_OPTIONS, "size"]
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"did you mean --{close[0]}? It" if close else "it"
            raise InputError(
                f"{values.quote(token)} is not an option of {self.driver}; "
                f"{hint} takes --{', --'.join(known)}"
            )


def parse(text: str | Problem) -> Problem:
    """The one problem that `DRIVER {option}... DESCRIPTOR` describes; a problem, as it is."""
    if isinstance(text, Problem):
        return text
    if not isinstance(text, str):
        raise InputError(f"expected a problem or its text, not {type(text).__name__}")
    case = single_case(text)
    with values.context(f"{case.driver} {values.quote(case.token)}"):
        return case.build()


def single_case(text: str) -> WrittenProblem:
    words = [token for _, token in tokens(text.splitlines())]
    if len(words) < 2:
        raise InputError(f"{values.quote(text)} is not a problem such as 'matmul 2x3:3x4'")
    state = State(require_driver(words[0]))
    *options, last = words[1:]
    if last.startswith("-") or not all(token.startswith("-") for token in options):
        raise InputError(f"{values.quote(text)} must have options first, then one descriptor")
    for token in options:
        state.set(token)
    cases = list(itertools.islice(state.expand(last), 2))
    if len(cases) != 1:
        raise InputError(f"{values.quote(text)} must give one problem: no comma lists or --match")
    return cases[0]


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(f"--match={text} is not a regular expression: {error}") from None
