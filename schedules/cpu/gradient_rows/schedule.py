"""The gradient of a row reduction: passes for scale and shift, then diff_src a tile at a time."""

from tilewright.dsl import lang
from tilewright.schedules.cpu.rows import schedule as rows
from tilewright.schedules.space import Space


def plan(space: Space, loops: lang.Loops, c: lang.Config) -> None:
    data, *parameters = loops.declaration.outputs
    loops.vectors = c.vectors
    loops.passes(parameters)
    rows.plan(space, loops, c, lang.Rows(loops.declaration.only(data)))
