"""Placing the tensors between kernels, so that those never alive together share memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from tilewright.problems.places import PACKED, SHARED, At, aligned
from tilewright.problems.sizes import Size, generic, larger


@dataclass(eq=False)
class Allocation:
    """`steps` are those that use it, in order."""

    size: int
    constant: bool
    at: At = field(default=At(SHARED))
    steps: list[int] = field(default_factory=list)

    def lives_beside(self, other: "Allocation") -> bool:
        return self.steps[0] <= other.steps[-1] and other.steps[0] <= self.steps[-1]


def place(buffers: Sequence[Allocation]) -> tuple[int, int]:
    """Gives the bytes of scratch memory and of constants. The largest goes first, lowest."""
    spans: dict[Allocation, range] = {}
    kept = 0
    varying = [buffer for buffer in buffers if isinstance(buffer.size, Size)]
    for buffer in sorted((b for b in buffers if b not in varying), key=lambda b: -b.size):
        size, start = aligned(buffer.size), 0
        if buffer.constant:
            buffer.at, kept = At(PACKED, kept), kept + size
            continue
        taken = (span for other, span in spans.items() if other.lives_beside(buffer))
        for span in sorted(taken, key=lambda span: span.start):
            if start + size > span.start:
                start = max(start, span.stop)
        buffer.at, spans[buffer] = At(SHARED, start), range(start, start + size)
    return _in_slots(varying, max((span.stop for span in spans.values()), default=0)), kept


def _in_slots(buffers: Sequence[Allocation], start: int) -> int:
    """Those of run-time sizes take turns in slots, each as long as its longest. Gives the end."""
    slots: list[list[Allocation]] = []
    for buffer in sorted(buffers, key=lambda buffer: -generic(buffer.size)):
        free = (slot for slot in slots if not any(map(buffer.lives_beside, slot)))
        if (slot := next(free, None)) is None:
            slots.append(slot := [])
        slot.append(buffer)
    for slot in slots:
        for buffer in slot:
            buffer.at = At(SHARED, start)
        start += aligned(reduce(larger, dict.fromkeys(buffer.size for buffer in slot)))
    return start
