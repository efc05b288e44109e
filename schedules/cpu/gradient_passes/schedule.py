"""A gradient as passes over memory. diff_src comes last, as it may be written over diff_dst."""

from tilewright.dsl import lang
from tilewright.schedules.space import Space


def plan(space: Space, loops: lang.Loops, c: lang.Config) -> None:
    data, *parameters = loops.declaration.outputs
    loops.vectors = c.vectors
    loops.passes(parameters)
    loops.passes([data])
