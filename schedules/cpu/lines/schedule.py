"""Scans, folds and gathers: take each line through all its sweeps, with the states in registers.

across:  for each vector of lines, shared among threads:
             for k:  prefetch the rows that are gathered later;  state = step(state, k)

along:   for each line, shared among threads:
             for each vector of k:  a partial result in each lane, or a prefix over the lanes
"""

from tilewright.dsl import lang
from tilewright.schedules.space import Space


def plan(space: Space, loops: lang.Loops, c: lang.Config) -> None:
    loops.vectors = c.vectors
    loops.lines({"along": True, "across": False}.get(c.lanes), c.prefetch)
