"""Elementwise: go through dst in the order of its memory, a few vectors at a time.

Small tensors that many elements read become tables first. An operand that lies the other way is
transposed in registers, a square at a time.
"""

from tilewright.dsl import lang
from tilewright.schedules.cpu.elementwise.space import ElementwiseSpace


def plan(space: ElementwiseSpace, loops: lang.Loops, c: lang.Config) -> None:
    loops.vectors = c.vectors
    loops.share = min(loops.share, space.share)
    loops.passes()
