"""Elementwise: walk dst in the order of its memory, a few vectors at a time."""

from tvm import tirx

from tilewright.dsl.contraction import Axes
from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.nest import Nest
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.declaration import Declaration
from tilewright.dsl.expr import INDEX, inline, substitute
from tilewright.spaces.cpu.elementwise import Elementwise
from tilewright.spaces.cpu.sizes import ceil_div, round_up
from tilewright.spaces.space import Config


def schedule(declaration: Declaration, space: Elementwise, c: Config) -> CpuProgram:
    memory, target = Memory(declaration.problem), space.machine.target
    spec = declaration.problem.outputs["dst"]
    if not spec.span:
        return CpuProgram(target, memory, "none", [])
    at = [tirx.Var(f"i{d}", INDEX) for d in range(len(spec.shape))]
    axes = Axes({at[d]: spec.shape[d] for d in spec.order})
    lanes = c.vectors * target.lanes
    flat = Dim("i", axes.size)
    block, element = flat.split(io=round_up(ceil_div(axes.size, c.threads), lanes), ii=1)
    store = memory.store("dst", at, inline(declaration.outputs["dst"](*at)))
    nest = Nest(memory)
    result = nest.output("result", [block, element], substitute(store, axes.at(flat.index)))
    plan = Plan(nest)
    plan.parallelize(result, [block], c.threads)
    plan.vectorize(result, element, lanes)
    return CpuProgram(target, memory, "vector", [plan])
