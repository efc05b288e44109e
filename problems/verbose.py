"""The lines of ONEDNN_VERBOSE and TILEWRIGHT_VERBOSE logs, wherever they stand in other output."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from tilewright.problems import onednn, parser
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.problems.ranges import point_text

_MARKER = re.compile(r"(?=(?:onednn|dnnl|mkldnn|tilewright)_verbose,)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_HEAD = re.compile(r"(?:v[0-9]+,)?(?:[0-9.]+,){0,2}(?:(primitive|ukernel|graph|common),)?(.*)")
_DIAGNOSTIC = re.compile(r"info|error|warn|debug|create_nested|\w+:(?:check|dispatch|debug)")
_OPERATION = re.compile(r"exec|create(?::\w+)?")
# A time with a decimal comma must end there: more commas mean that the fields have slipped.
_TIME = re.compile(r"[0-9]+\.[0-9]|[0-9]++(?:,[0-9]+)?+(?![x:,_])")
_IN_GRAPH = "in graph"

Kind = Literal["call", "creation", "partition", "ours", "graph", "part", "damaged", "obsolete"]

# Lines of the first kind only repeat those of the second, in a log that has any.
_REPEATS: dict[Kind, Kind] = {"creation": "call", "partition": "call", "graph": "part"}
_REFUSALS: dict[Kind, tuple[type[InputError], str]] = {
    "damaged": (InputError, "the line is cut short, or mixed with other output"),
    "obsolete": (InputError, "MKL-DNN 0.x wrote this; logs are read from version 1.0 on"),
    "partition": (UnsupportedError, "a partition of oneDNN Graph does not list its primitives"),
    "graph": (UnsupportedError, "the log does not list this graph's kernels; tune the graph"),
}


class Event(NamedTuple):
    """What a line reports, less its times, so that calls of one problem are equal events."""

    kind: Kind
    record: str
    at: str = ""
    """The sizes of a call of a problem with ranges, as in `batch=2+length=77`."""


class Log:
    """How often each event occurs in one file."""

    def __init__(self) -> None:
        self._counts: Counter[Event] = Counter()
        self._kinds: set[Kind] = set()

    def add(self, event: Event) -> bool:
        """Counts an event, and tells whether it is new."""
        self._counts[event] += 1
        self._kinds.add(event.kind)
        return self._counts[event] == 1

    def weight(self, event: Event) -> int:
        return 0 if _REPEATS.get(event.kind) in self._kinds else self._counts[event]


def entries(line: str) -> list[str]:
    """Each log line within a line of a file, from its marker on. A comment holds none."""
    if "verbose" not in line:
        return []
    prefix, *found = _MARKER.split(_COLOUR.sub("", line))
    words = prefix.split()
    is_comment = "#" in words and (words[0] == "#" or parser.driver_name(words[0]))
    return [] if is_comment else found


def event(entry: str) -> Event | None:
    """What one of the `entries` reports, or None for a header or a diagnostic."""
    marker, _, rest = entry.strip().partition(",")
    if marker == "tilewright_verbose":
        return _ours(rest)
    head = _HEAD.match(rest)
    assert head
    operation, *fields = head[2].split(",")
    if head[1] == "graph":
        return Event("partition", " ".join(fields[2:4])) if operation == "exec" else None
    if _DIAGNOSTIC.match(operation):
        return None
    if marker == "mkldnn_verbose" and len(fields) > 5 and not re.match("[cg]pu", fields[0]):
        return Event("obsolete", ",".join(fields[:-1]))
    if fields[1:2] == ["gemm_api"] and any(fields[6:7]):  # Version 2 has no auxiliary field here.
        fields.insert(6, "")
    if not _OPERATION.fullmatch(operation) or not _TIME.match(",".join(fields[8:])):
        return Event("damaged", entry.strip())
    return Event("call" if operation == "exec" else "creation", ",".join(fields[:8]))


def translate(event: Event) -> str:
    """The benchdnn text of an event."""
    if event.kind in _REFUSALS:
        error, reason = _REFUSALS[event.kind]
        raise error(reason)
    return event.record if event.kind in ("ours", "part") else onednn.problem_text(event.record)


def is_verbose() -> bool:
    """Whether calls are to be logged."""
    return os.environ.get("TILEWRIGHT_VERBOSE", "0") not in ("", "0")


def kernel_lines(problem: Problem, sizes: Mapping[str, int] | None = None) -> str:
    """What our log has before the line of a graph's call: a line for each kernel that it runs.

    Without `sizes`, C adds the graph's after each ` # `, which a step with sizes of its own lacks.
    """
    lines = []
    for step in problem.steps if isinstance(problem, Network) else ():
        comment = _at(step.point(sizes)) if sizes else "" if step.sizes else " "
        lines += [f"tilewright_verbose,{step.problem} #{comment}{_IN_GRAPH}\n"] * (
            not step.constant
        )
    return "".join(lines)


def call_lines(problem: Problem, sizes: Mapping[str, int], about: str) -> str:
    """Our log of one call, less its last newline. Its sizes start each line's comment."""
    return f"{kernel_lines(problem, sizes)}tilewright_verbose,{problem} #{_at(sizes)}{about}"


def _at(sizes: Mapping[str, int]) -> str:
    return f" at {point_text(sizes)} " if sizes else " "


def _ours(rest: str) -> Event:
    text, ended, comment = rest.partition(" #")
    if not ended:
        return Event("damaged", text)
    if text.startswith("graph "):
        return Event("graph", text)
    at = ""
    if comment.startswith(" at "):
        at, _, comment = comment.removeprefix(" at ").partition(" ")
    return Event("part" if comment.lstrip().startswith(_IN_GRAPH) else "ours", text, at)
