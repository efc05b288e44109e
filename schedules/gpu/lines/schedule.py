"""Scans, folds and gathers: take each line through all its sweeps, with the states in registers.

across:  each thread takes a few adjacent lines
along:   a team of threads takes each line, and scans it by shuffles and through shared memory
"""

from tilewright.dsl import lang
from tilewright.dsl.lang import gpu
from tilewright.schedules.space import Space


def plan(space: Space, loops: gpu.Loops, c: lang.Config) -> None:
    loops.lines(c.threads, c.vectors, {"along": True, "across": False}.get(c.lanes))
