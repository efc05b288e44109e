"""A matmul, inner product or convolution as the tensor cores see it: a batch of M x K x N."""

from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.targets.cuda.hardware import LINE
from tilewright.targets.sizes import ceil_div

HALVES = (DType.BF16, DType.F16)
FP8 = (DType.F8_E4M3, DType.F8_E5M2)
BYTES = (DType.S8, DType.U8)

_LEAST_COLUMNS = 8
_MAX_GROUPS = 8192
_REACH = {1: 32767, 2: 127, 3: 15}  # of a window's corners, by the number of spatial axes
_MAX_STRIDE = 8


@dataclass(frozen=True)
class MmaShape:
    """The sum runs over `taps` of `k` each. If `windowed`, TMA gathers them from an image.

    A grouped matmul has the `sizes` that it is tuned for, and `rows` is about the largest of them.
    """

    a: DType
    b: DType
    batch: int
    rows: int
    columns: int
    k: int
    taps: int = 1
    windowed: bool = False
    sizes: tuple[int, ...] = ()

    @property
    def table_bytes(self) -> int:
        """The shared memory in which a block notes each group's first row and first tile."""
        return 8 * len(self.sizes)

    def row_tiles(self, height: int) -> int:
        """How many tiles of that height cover the rows of the whole batch."""
        return self.batch * sum(ceil_div(size, height) for size in self.sizes or [self.rows])

    @classmethod
    def of(cls, problem: Any) -> "MmaShape":
        src, wei, dst = problem.inputs["src"], problem.inputs["wei"], problem.outputs["dst"]
        if not problem.operations:
            raise UnsupportedError("there is nothing to multiply")
        if problem.driver in ("conv", "deconv"):
            return cls._of_convolution(problem)
        batch, columns, k = 1, dst.shape[1], prod(src.shape[1:])
        if problem.driver == "grouped":
            if len(problem.sizes) > _MAX_GROUPS:
                raise UnsupportedError(f"the tensor cores take at most {_MAX_GROUPS} groups")
            rows = min(dst.shape[0], max(16, *problem.sizes))
            return cls(src.type, wei.type, batch, rows, columns, k, sizes=problem.sizes)
        if problem.driver == "matmul":
            batch, columns, k = prod(wei.shape[:-2]), dst.shape[-1], src.shape[-1]
        return cls(src.type, wei.type, batch, prod(dst.shape) // batch // columns, columns, k)

    @classmethod
    def _of_convolution(cls, conv: Any) -> "MmaShape":
        """Groups are the batch, as are the residues of a deconvolution's strides."""
        (images, channels, *_), (_, outputs, *size) = conv.src.shape, conv.dst.shape
        channels, columns, taps = channels // conv.groups, outputs // conv.groups, prod(conv.kernel)
        if conv.depthwise or (conv.groups > 1 and columns < _LEAST_COLUMNS):
            raise UnsupportedError("a depthwise convolution has no use for tensor cores")
        types, rows = (conv.src.type, conv.wei.type), images * prod(size)
        if conv.driver == "deconv":
            residues = prod(conv.strides)
            k = max(1, taps // residues) * channels
            return cls(*types, conv.groups * residues, ceil_div(rows, residues), columns, k)
        if _has_windows(conv, channels * conv.src.type.bits // 8):
            return cls(*types, conv.groups, rows, columns, channels, taps, windowed=True)
        return cls(*types, conv.groups, rows, columns, channels * taps)


def _has_windows(conv: Any, channel_bytes: int) -> bool:
    """Whether TMA's im2col mode is needed, takes the geometry, and moves mostly real channels."""
    spans = [(taps - 1) * gap for taps, gap in zip(conv.kernel, conv.dilations, strict=True)]
    widths = [abs(width) for widths in conv.padding for width in widths]
    reach = max(spans) + max(widths) + max(conv.strides)
    whole = channel_bytes >= LINE // 4 if conv.groups == 1 else channel_bytes % LINE == 0
    return whole and 1 < reach <= _REACH[len(spans)] and max(conv.strides) <= _MAX_STRIDE


def run_of(problem: Problem, *names: str) -> int:
    """Over how many steps of the sum these scales or zero points stay the same; 0 if over all."""
    runs, rank = [], len(problem.inputs["src"].shape)
    for name in filter(problem.inputs.__contains__, names):
        groups, operand = problem.inputs[name].shape, problem.inputs[name[:3]].shape
        if problem.driver in ("matmul", "grouped"):
            dim = -1 if name.startswith("src") else -2
            runs.append(operand[dim] // groups[dim] if groups[dim] > 1 else 0)
        elif prod(groups[1 + (name.startswith("wei") and len(operand) > rank) :]) > 1:
            runs.append(1)
    return gcd(*runs)
