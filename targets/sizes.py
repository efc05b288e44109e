"""The arithmetic of cutting work into blocks."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Protocol, Self, TypeVar

MANY_THREADS = 8
"""From so many on, work is cut finely enough to balance them, and kept near their memory."""


class _Integer(Protocol):
    """A number, or an index that is known only at run time."""

    def __add__(self, other: int, /) -> Self: ...
    def __sub__(self, other: int, /) -> Self: ...
    def __mul__(self, other: int, /) -> Self: ...
    def __floordiv__(self, other: int, /) -> Self: ...


_Size = TypeVar("_Size", bound=_Integer)


def ceil_div(size: _Size, step: int) -> _Size:
    """How many steps cover a size."""
    return (size + step - 1) // step


def round_up(size: _Size, step: int) -> _Size:
    return ceil_div(size, step) * step


def even_blocks(size: int, step: int, threads: int = 1) -> list[int]:
    """Block sizes, largest first, that cut `size` into nearly equal multiples of `step`.

    The numbers of blocks grow by about half each time, and include multiples of `threads`.
    """
    steps = ceil_div(size, step)
    counts = {factor << power for power in range(steps.bit_length() + 1) for factor in (1, 3)}
    counts |= {count * threads for count in counts} | {
        d for d in range(1, threads) if threads % d == 0
    }
    if threads >= MANY_THREADS:  # Any grid of about one block for each thread.
        counts |= {threads // across for across in range(1, threads)} | {*range(1, 13)}
    return sorted({ceil_div(steps, count) * step for count in counts}, reverse=True)


def task_after(
    work: Any, weights: Sequence[int], each: int, clamp: Callable[[Any, int, int], Any]
) -> Any:
    """The task that starts nearest to so much work, if `each` tasks have each weight in turn.

    It serves both for arrays and for expressions, given the `clamp` of those.
    """
    task, before = 0, 0
    for weight, alike in groupby(weights):
        run = weight * each * len(list(alike))
        task = task + clamp(work + (weight // 2 - before), 0, run) // weight
        before += run
    return task


def from_both_ends(turn: Any, count: int) -> Any:
    """The first, the last, the second and so on. Where work grows steadily, all pairs are alike."""
    return turn // 2 + turn % 2 * (count - turn)


def thread_counts(available: int, useful: float) -> list[int]:
    """The thread counts worth timing, most first, if about `useful` threads would be kept busy."""
    counts = {available, *(1 << power for power in range(available.bit_length()))}
    near = [n for n in sorted(counts, reverse=True) if useful / 8 <= n <= max(1, 4 * useful)]
    return near or [available]
