"""Dimensions, stages, and the steps that place them on a CPU."""

from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.intrinsics.tensor import BufferSpec, TensorIntrinsic
from tilewright.dsl.cpu.loops import Loops
from tilewright.dsl.cpu.memory import LINE
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.cpu.statements import splat, store, vector
from tilewright.dsl.cpu.transpose import Transpose
from tilewright.dsl.expr import sequence
from tilewright.runtime.config import Config

__all__ = [
    "LINE",
    "Axis",
    "BufferSpec",
    "Config",
    "Dim",
    "Loops",
    "Plan",
    "Stage",
    "TensorIntrinsic",
    "Transpose",
    "sequence",
    "splat",
    "store",
    "vector",
]
