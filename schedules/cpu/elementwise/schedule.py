"""Elementwise: go through dst in the order of its memory, a few vectors at a time.

Small tensors that many elements read become tables first. An operand that lies the other way is
transposed in registers, a square at a time.
"""

from tilewright.dsl import lang
from tilewright.schedules.space import Space


def plan(space: Space, loops: lang.Loops, c: lang.Config) -> None:
    loops.vectors = c.vectors
    loops.passes()
