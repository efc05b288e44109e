"""A scatter-add. Each thread owns a run of the places, and adds to those in the sum's order."""

from math import prod

from tvm import tirx

from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.regions import Loop
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.assignment import VectorConfig
from tilewright.dsl.expr import index, let, substitute, variable, variables
from tilewright.dsl.patterns.contraction import Axes
from tilewright.dsl.patterns.scatter_sum import ScatterSum
from tilewright.targets.sizes import ceil_div


def scatter_region(memory: Memory, name: str, op: ScatterSum, config: VectorConfig) -> Loop:
    """It adds to a stored tensor. Lanes run along the last axis, if the position does not move."""
    last = op.at[-1]
    is_row = last in op.other and last not in variables(op.position)
    lanes = Dim("x", op.other[last] if is_row else 1).whole()
    steps = Axes(
        {v: n for v, n in (op.other | op.over).items() if not (is_row and v.same_as(last))}
    )
    part, step, place = map(variable, ("part", "step", "place"))
    names = {var: variable(var.name) for var in steps.extents}
    values = {names[var]: value for var, value in steps.at(step).items()}
    values[place] = substitute(op.position, names)
    values = {var: memory.resolve(let(value, lambda same: same)) for var, value in values.items()}
    names |= {op.axis: place} | ({last: lanes.var} if is_row else {})

    stages, total = Stages(memory), memory.argument(name)
    offset = memory.offset(name, [names[var] for var in op.at])
    added = tirx.BufferStore(total, total[offset] + substitute(op.value, names), [offset])
    row = stages.output("row", [Dim("one", 1).whole(), lanes], added)
    plan = Plan(stages)
    plan.vectorize(row, lanes, config.width)

    threads = config.threads_for(prod([*op.other.values(), *op.over.values()]))
    share = index(ceil_div(op.places, threads))
    is_own = tirx.all(place >= part * share, place < (part + 1) * share, place < index(op.places))
    return Loop(part, threads, [Loop(step, steps.size, [plan], values, is_own)], threads=threads)
