"""Ranges of rows: matmuls with a run-time M, each tuned at a nominal M for its part of a range."""

import re
from itertools import pairwise
from math import isqrt

from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.parser import parse
from tilewright.problems.problem import Problem

ANY_ROWS = "*"
_STEP = 4
_MASKS = re.compile(r" --runtime_dims_masks=\S+")
_ROWS = re.compile(r"\d+(?=x\d+:\S+$)")


def row_range(problem: Problem | str, first: int, last: int) -> list[Problem]:
    """Problems to tune and export, which a bundle joins into one kernel for any number of rows."""
    problem = parse(problem)
    if problem.driver != "matmul":
        raise UnsupportedError(f"only matmul takes a range of rows, not {problem.driver}")
    if not (type(first) is type(last) is int and 1 <= first <= last):
        raise InputError(f"rows {first!r} to {last!r} are not a range such as 1 to 2048")
    mask = 1 << len(problem.inputs["src"].shape) - 2
    template = fixed_text(family(problem)).replace(" ", f" --runtime_dims_masks={mask}:0 ", 1)
    between = (_STEP**n for n in range(last.bit_length()) if first < _STEP**n < last)
    return [_at(template, rows) for rows in sorted({first, *between, last})]


def has_runtime_rows(problem: Problem) -> bool:
    return bool(_MASKS.search(problem.text))


def nominal_rows(problem: Problem) -> int:
    return problem.sample_point["rows"]


def family(problem: Problem | str) -> str:
    """A matmul's text with `ANY_ROWS` for M."""
    return _ROWS.sub(ANY_ROWS, str(problem), 1)


def fixed_text(text: str) -> str:
    """The text of the same problem with no run-time dimension."""
    return _MASKS.sub("", text)


def last_rows(nominal: list[int]) -> list[int]:
    """The most rows that each part serves: up to halfway to the next, on a logarithmic scale."""
    return [*(isqrt(low * high) for low, high in pairwise(nominal)), 2**63 - 1]


def _at(template: str, rows: int) -> Problem:
    return parse(template.replace(ANY_ROWS, str(rows)))
