"""Any declaration, on CUDA cores: a grid for each reduction, then one for each output.

Everything between is inlined. Elementwise work runs at the speed of memory this way; a contraction
is far slower than on tensor cores, but is in strict float32 and needs no Hopper.
"""

from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.stages import store_elements, store_reduction
from tilewright.dsl.declaration import Declaration
from tilewright.dsl.expr import is_reduction
from tilewright.spaces.space import Config, Space


def schedule(declaration: Declaration, space: Space, config: Config) -> CudaProgram:
    program = CudaProgram(declaration, space.machine, "cuda cores")
    for tensor in filter(is_reduction, declaration.tensors()):
        store_reduction(program, tensor, config.threads)
    for name, tensor in declaration.outputs.items():
        store_elements(program, tensor, program.places[name], config.threads, config.vectors)
    return program
