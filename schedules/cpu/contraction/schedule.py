"""A user's operator around one sum of products.

passes for the other reductions that the sum or its epilogue reads
the GEMM schedule, with the epilogue fused if each result reads only its own sum
otherwise, passes from the stored sums to the outputs
"""

from dataclasses import replace

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.passes import STORED_TYPES, Passes
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr import shape_of
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.products import EmbeddedContraction
from tilewright.problems.places import SHARED
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.stock import StockContractionSpace


def schedule(declaration: Declaration, space: StockContractionSpace, c: Config) -> CpuProgram:
    memory, pace = (
        Memory(declaration.problem),
        VectorConfig(c.threads, space.machine.target.lanes, 4),
    )
    product, before, after = EmbeddedContraction(declaration), Passes(memory, pace), []
    op, total = product.contraction(before.prepared), product.total
    if not product.fused:
        spec = TensorSpec.plain(shape_of(total), STORED_TYPES[str(total.dtype)])
        memory.keep(total.name, spec, SHARED)
        after = Passes(memory, pace).run(declaration)
    program = gemm.program(op, memory, space.inner, c, then=after)
    return replace(program, run=[*before.plans, *program.run])
