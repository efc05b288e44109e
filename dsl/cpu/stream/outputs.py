"""What an output needs beyond its elements: zeros in the padding of blocks, and 4-bit packing."""

from tvm import tirx

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stream.assignment import Assignment, VectorConfig, regions_for
from tilewright.dsl.expr import cast, guarded, index
from tilewright.dsl.expr.declaration import value_type
from tilewright.dsl.expr.indices import variables_for
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec


def finishing(memory: Memory, config: VectorConfig) -> list[Plan]:
    """The parallel regions to run once every element has been stored. Most problems need none."""
    outputs = {name: spec for name, spec in memory.problem.outputs.items() if spec.span}
    padding = [assignment for name, spec in outputs.items() for assignment in _padding(name, spec)]
    plans = regions_for(memory, padding, config)
    pairs = [_pairs(memory, name, spec) for name, spec in outputs.items() if spec.type.bits == 4]
    return [*plans, *regions_for(memory, pairs, config)]


def _padding(name: str, spec: TensorSpec) -> list[Assignment]:
    """For each dimension, the slab past its end, less what earlier slabs cover."""
    padded = [count * spec.layout.block(d) for d, count in enumerate(spec.outer_shape)]
    assignments = []
    for dim, size in enumerate(spec.shape):
        extents = variables_for([*spec.shape[:dim], padded[dim] - size, *padded[dim + 1 :]])
        at = [var + size if d == dim else var for d, var in enumerate(extents)]
        assignments.append(Assignment(name, at, tirx.const(0, value_type(spec.type)), extents))
    return assignments


def _pairs(memory: Memory, name: str, spec: TensorSpec) -> Assignment:
    """Two values to a byte, from the scratch memory in which `Memory.store` gave each its own."""
    extents = variables_for([spec.nbytes])
    (byte,), unpacked = extents, memory.unpacked(name)
    high = guarded(tirx.LT(byte, index(spec.span // 2)), unpacked[2 * byte + 1])
    view = memory.view(name, TensorSpec.plain((spec.nbytes,), DType.U8))
    return Assignment(view, [byte], cast(unpacked[2 * byte] | high << 4, "int32"), extents)
