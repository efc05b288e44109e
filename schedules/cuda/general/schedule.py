"""Any declaration, on CUDA cores: a grid for each reduction, then one for each output.

What lies between is inlined, as is a small window, unless it is broadcast. Elementwise work runs
at the speed of memory this way. A contraction reuses nothing, so it is slow.
"""

from math import prod

from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.stages import store_elements, store_reduction, store_values
from tilewright.dsl.expr import Tensor, is_reduction, shape_of
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of
from tilewright.runtime.config import Config
from tilewright.schedules.space import Space

_WINDOW_TERMS = 49
_REUSE, _WORTH_A_GRID = 16, 1 << 20


def schedule(declaration: Declaration, space: Space, config: Config) -> CudaProgram:
    program = CudaProgram(declaration, space.machine, "cuda cores")
    tensors = declaration.tensors()
    windowed = _is_window(declaration, [tensor for tensor in tensors if is_reduction(tensor)])
    for tensor in tensors:
        if is_reduction(tensor) and not windowed:
            store_reduction(program, tensor, config.threads)
        elif not is_reduction(tensor) and _is_broadcast(tensor, tensors):
            store_values(program, tensor, config.threads)
    for name, tensor in declaration.outputs.items():
        store_elements(program, tensor, program.places[name], config.threads, config.vectors)
    return program


def _is_window(declaration: Declaration, reductions: list[Tensor]) -> bool:
    """Whether each output element has one short reduction of its own, as in pooling."""
    if len(reductions) != 1 or reductions[0].op.num_outputs > 1:
        return False
    outputs = sum(prod(shape_of(tensor)) for tensor in declaration.outputs.values())
    terms = prod(extents_of(reductions[0].op.body[0]).values())
    return terms <= _WINDOW_TERMS and prod(shape_of(reductions[0])) >= outputs


def _is_broadcast(tensor: Tensor, tensors: list[Tensor]) -> bool:
    """Whether a far larger tensor reads it, so that a grid of its own costs less than inlining."""
    readers = (prod(shape_of(other)) for other in tensors if tensor in list(other.op.input_tensors))
    return max(readers, default=0) >= max(_REUSE * prod(shape_of(tensor)), _WORTH_A_GRID)
