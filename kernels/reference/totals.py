"""Totals over a row that is cut into pieces, such as the maximum and the sum of a long softmax.

A reference passes each of its reductions along a row through `over_row`. To find the totals, it is
run on every piece of the row as far as the first that is not yet known, and so on for the next.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from tilewright.kernels.reference.bounds import Array

_known: ContextVar[Iterator[Array] | None] = ContextVar("totals", default=None)


class _UnknownTotalError(Exception):
    """Its arguments are a piece's part of the total, and how parts combine."""


def over_row(part: Array, combine: np.ufunc = np.add) -> Array:
    """A reduction over the whole row, from that over as much of it as the reference was given."""
    if (known := _known.get()) is None:
        return part
    if (total := next(known, None)) is None:
        raise _UnknownTotalError(part, combine)
    return total


def row_length(part: int) -> int:
    return max(1, int(over_row(np.array(part))))


@contextmanager
def knowing(totals: Sequence[Array] | None) -> Iterator[None]:
    token = _known.set(None if totals is None else iter(totals))
    try:
        yield
    finally:
        _known.reset(token)


def totals_of(references: Sequence[Callable[[], object]]) -> list[Array]:
    """The totals of a row, given the reference of each of its pieces."""
    totals: list[Array] = []
    while True:
        parts = []
        for reference in references:
            try:
                with knowing(totals):
                    reference()
                return totals
            except _UnknownTotalError as unknown:
                part, combine = unknown.args
                parts.append(part)
        with np.errstate(all="ignore"):
            totals.append(combine.reduce(parts))
