"""Any declaration, without matrix units: a launch for each reduction, then one for each output.

What lies between is inlined, as is a small window, unless it is broadcast. Elementwise work runs
at the speed of memory this way. A contraction reuses nothing, so it is slow.
"""

from math import prod

from tilewright.dsl import lang
from tilewright.dsl.lang import gpu
from tilewright.problems.sizes import Size, generic, typical
from tilewright.schedules.space import Space

_WINDOW_TERMS = 49
_REUSE, _WORTH_A_GRID = 16, 1 << 20


def plan(space: Space, loops: gpu.Loops, c: lang.Config) -> None:
    loops.scatter()
    compute_all(loops, c.threads, c.vectors)


def compute_all(loops: gpu.Loops, threads: int, vectors: int) -> None:
    declaration = loops.declaration
    tensors = declaration.tensors()
    windowed = _is_window(declaration, [tensor for tensor in tensors if lang.is_reduction(tensor)])
    for tensor in tensors:
        if lang.is_reduction(tensor) and not windowed:
            loops.store_reduction(tensor, threads)
        elif not lang.is_reduction(tensor) and is_broadcast(tensor, tensors):
            loops.store_values(tensor, threads)
    for name, tensor in declaration.outputs.items():
        loops.store_elements(tensor, loops.place(name), threads, vectors)


def _is_window(declaration: lang.Declaration, reductions: list[lang.Tensor]) -> bool:
    """Whether each output element has one short reduction of its own, as in pooling."""
    if len(reductions) != 1 or reductions[0].op.num_outputs > 1:
        return False
    outputs = sum(prod(lang.shape(tensor)) for tensor in declaration.outputs.values())
    terms = prod(lang.extents_of(reductions[0].op.body[0]).values())
    short = not isinstance(terms, Size) and terms <= _WINDOW_TERMS
    return short and generic(prod(lang.shape(reductions[0]))) >= generic(outputs)


def is_broadcast(tensor: lang.Tensor, tensors: list[lang.Tensor]) -> bool:
    """Whether a far larger tensor reads it, so that storing it costs less than inlining."""
    readers = (_elements(other) for other in tensors if tensor in list(other.op.input_tensors))
    return max(readers, default=0) >= max(_REUSE * _elements(tensor), _WORTH_A_GRID)


def _elements(tensor: lang.Tensor) -> int:
    return typical(prod(lang.shape(tensor)))
