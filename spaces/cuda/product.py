"""A matmul, inner product or convolution as the tensor cores see it: a batch of M x K x N."""

from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.spaces.cuda.hardware import require_storable

HALVES = (DType.BF16, DType.F16)
FP8 = (DType.F8_E4M3, DType.F8_E5M2)
BYTES = (DType.S8, DType.U8)


@dataclass(frozen=True)
class Product:
    """The sum runs over `taps` of `depth` each. If `windowed`, TMA gathers them from an image."""

    left: DType
    right: DType
    batch: int
    rows: int
    columns: int
    depth: int
    taps: int = 1
    windowed: bool = False

    @classmethod
    def of(cls, problem: Any) -> "Product":
        require_storable(problem)
        src, wei, dst = problem.inputs["src"], problem.inputs["wei"], problem.outputs["dst"]
        if not problem.operations:
            raise UnsupportedError("there is nothing to multiply")
        batch, columns = 1, dst.shape[1]
        if problem.driver == "matmul":
            batch, columns = prod(wei.shape[:-2]), dst.shape[-1]
        rows, depth = (
            prod(dst.shape) // batch // columns,
            problem.operations // 2 // prod(dst.shape),
        )
        return cls(src.type, wei.type, batch, rows, columns, depth)


def run_of(problem: Problem, *names: str) -> int:
    """Over how many steps of the sum these scales or zero points stay the same; 0 if over all."""
    runs = []
    for name in filter(problem.inputs.__contains__, names):
        groups, operand = problem.inputs[name].shape, problem.inputs[name[:3]].shape
        if problem.driver == "matmul":
            dim = -1 if name.startswith("src") else -2
            runs.append(operand[dim] // groups[dim] if groups[dim] > 1 else 0)
        elif prod(groups[1:]) > 1:
            runs.append(1)
    return gcd(*runs)
