"""A matmul, inner product or convolution as the tensor cores see it: a batch of M x K x N."""

from dataclasses import dataclass
from functools import partial
from math import gcd, prod
from typing import Any

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import TensorSpec
from tilewright.targets.cuda.hardware import LINE
from tilewright.targets.sizes import ceil_div

HALVES = (DType.BF16, DType.F16)
FP8 = (DType.F8_E4M3, DType.F8_E5M2)
BYTES = (DType.S8, DType.U8)

LAYERS = ("ip", "conv", "deconv")
GRADIENTS = tuple(f"backward.{driver}" for driver in LAYERS)
"""The drivers of the gradients of weights. That of src has a mirror, which is a forward layer."""

_LEAST_COLUMNS, _LEAST_REORDERED = 8, 1 << 18
_MAX_GROUPS = 8192
_REACH = {1: 32767, 2: 127, 3: 15}  # of a window's corners, by the number of spatial axes
_MAX_STRIDE = 8


@dataclass(frozen=True)
class MmaShape:
    """The sum runs over `taps` of `k` each. If `windowed`, TMA gathers them from an image.

    A grouped matmul has the `sizes` that it is tuned for, and `rows` is about the largest of them.
    A convolution has so many input `channels` in a group, and `slides` unless it reads each pixel
    just where it lies. In the gradient `of_weights`, the sum runs over pixels, and it is the
    columns that run over taps and those channels. It `reorders` many that lie in another order.
    Under a gate post-op each result has two `sums`, and `columns` counts both.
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
    channels: int = 0
    slides: bool = False
    of_weights: bool = False
    reorders: bool = False
    sums: int = 1

    @property
    def table_bytes(self) -> int:
        """The shared memory in which a block notes each group's first row and first tile."""
        return 8 * len(self.sizes)

    def row_tiles(self, height: int) -> int:
        """How many tiles of that height cover the rows of the whole batch."""
        return self.batch * sum(ceil_div(size, height) for size in self.sizes or [self.rows])

    @classmethod
    def of(cls, problem: Any) -> "MmaShape":
        if not problem.operations:
            raise UnsupportedError("there is nothing to multiply")
        if problem.driver in GRADIENTS:
            return cls._of_weights(problem.forward)
        src, wei, dst = problem.inputs["src"], problem.inputs["wei"], problem.outputs["dst"]
        if problem.driver in ("conv", "deconv"):
            return cls._of_convolution(problem)
        batch, columns, k = 1, dst.shape[1], prod(src.shape[1:])
        sums = 1 + ("gate" in problem.inputs)
        if problem.driver == "grouped":
            if len(problem.sizes) > _MAX_GROUPS:
                raise UnsupportedError(f"the tensor cores take at most {_MAX_GROUPS} groups")
            rows = min(dst.shape[0], max(16, *problem.sizes))
            return cls(
                src.type, wei.type, batch, rows, sums * columns, k, sizes=problem.sizes, sums=sums
            )
        if problem.driver == "matmul":
            batch, columns, k = prod(wei.shape[:-2]), dst.shape[-1], src.shape[-1]
        rows = prod(dst.shape) // batch // columns
        return cls(src.type, wei.type, batch, rows, sums * columns, k, sums=sums)

    @classmethod
    def _of_convolution(cls, conv: Any) -> "MmaShape":
        """Groups are the batch, as are the residues of a deconvolution's strides."""
        (images, channels, *_), (_, outputs, *size) = conv.src.shape, conv.dst.shape
        channels, columns, taps = channels // conv.groups, outputs // conv.groups, prod(conv.kernel)
        if conv.depthwise or (conv.groups > 1 and columns < _LEAST_COLUMNS):
            raise UnsupportedError("a depthwise convolution has no use for tensor cores")
        batch, rows = conv.groups, images * prod(size)
        if conv.driver == "deconv":
            steps = (s // gcd(s, d) for s, d in zip(conv.strides, conv.dilations, strict=True))
            batch, taps = batch * prod(conv.strides), prod(map(ceil_div, conv.kernel, steps))
            rows = images * prod(map(ceil_div, size, conv.strides))
        shape = partial(cls, conv.src.type, conv.wei.type, batch, rows, columns)
        shape = partial(shape, channels=channels, slides=_reach(conv) > 1)
        line = channels * conv.src.type.bits // 8
        if _has_windows(conv) and (line >= LINE // 4 if conv.groups == 1 else line % LINE == 0):
            return shape(channels, taps, windowed=True)
        return shape(channels * taps)

    @classmethod
    def _of_weights(cls, layer: Any) -> "MmaShape":
        a, b = coarse_and_fine(layer)
        wei = layer.wei
        many = prod(wei.shape) >= _LEAST_REORDERED
        if layer.driver == "ip":
            sizes = a.shape[1], prod(b.shape[1:]), a.shape[0]
            reorders = many and wei.layout.strides[b.order[-1]] != 1
            return cls(a.type, b.type, 1, *sizes, of_weights=True, reorders=reorders)
        rows, channels = (spec.shape[1] // layer.groups for spec in (a, b))
        if layer.groups > 1 and min(rows, channels) < _LEAST_COLUMNS:
            raise UnsupportedError("a depthwise convolution has no use for tensor cores")
        whole = channels >= 16 and (layer.groups == 1 or channels % 8 == 0)
        return cls(
            *(a.type, b.type, layer.groups, rows, channels * prod(layer.kernel)),
            k=prod(a.shape) // a.shape[1],
            windowed=b.type.bits == 16 and whole and _has_windows(layer),
            channels=channels,
            slides=_reach(layer) > 1,
            of_weights=True,
            reorders=many and wei.layout.strides[-len(b.shape) + (layer.driver == "conv")] != 1,
        )


def coarse_and_fine(layer: Any) -> tuple[TensorSpec, TensorSpec]:
    """A and B of the gradient of a layer's weights. Windows slide over the second."""
    return (layer.src, layer.dst) if layer.driver == "deconv" else (layer.dst, layer.src)


def result_of(problem: Problem) -> TensorSpec:
    """The output that the product gives."""
    return problem.outputs["diff_wei" if problem.driver in GRADIENTS else "dst"]


def has_extra_inputs(problem: Problem) -> bool:
    """Whether it reads more than its operands: a bias, scales or the tensors of post-ops."""
    return not problem.inputs.keys() <= {"src", "wei", "gate", "offsets", "diff_dst"}


def has_residual(problem: Problem) -> bool:
    """Whether a post-op reads a tensor that is as large as the result."""
    shape, inputs = result_of(problem).shape, problem.inputs.items()
    return any(name.startswith(("post_op", "dst")) and x.shape == shape for name, x in inputs)


def has_unaligned_rows(problem: Problem, shape: MmaShape) -> bool:
    """Whether the result's columns adjoin, but not in aligned vectors of 16 bytes."""
    spec = result_of(problem)
    columns = 1 if problem.driver in LAYERS else -1
    if problem.driver not in GRADIENTS and spec.layout.strides[columns] != 1:
        return False
    strides = [s for size, s in zip(spec.shape, spec.layout.strides, strict=True) if size > 1]
    runs = shape.columns // shape.sums, *(stride for stride in strides if stride != 1)
    return any(run * spec.type.bits % 128 for run in runs)


def _reach(conv: Any) -> int:
    spans = [(taps - 1) * gap for taps, gap in zip(conv.kernel, conv.dilations, strict=True)]
    widths = [abs(width) for widths in conv.padding for width in widths]
    return int(max(spans) + max(widths) + max(conv.strides))


def _has_windows(conv: Any) -> bool:
    """Whether TMA's im2col mode is needed, and takes the geometry."""
    return 1 < _reach(conv) <= _REACH[len(conv.kernel)] and max(conv.strides) <= _MAX_STRIDE


def scale_run(problem: Problem, p: MmaShape) -> int:
    """The `run_of` the scales. Operands that the tensor cores cannot multiply are refused."""
    types, mode = {p.a, p.b}, problem.attributes.fpmath
    tf32 = types == {DType.F32} and mode in ("tf32", "bf16", "any")
    if not (tf32 or types <= {*FP8} or types <= {*BYTES} or (p.a is p.b and p.a in HALVES)):
        raise UnsupportedError(f"the tensor cores do not multiply {p.a} by {p.b} ({mode})")
    k_tile, run = LINE * 8 // p.a.bits, run_of(problem, "src_scales", "wei_scales")
    zeros = [name for name in ("src_zero_points", "wei_zero_points") if name in problem.inputs]
    if run % k_tile or (zeros and (run or run_of(problem, *zeros) or not p.a.is_integer)):
        raise UnsupportedError(f"scales must be in groups of {k_tile}, without zero points")
    padded = any(width > 0 for widths in getattr(problem, "padding", ()) for width in widths)
    if (zeros and problem.driver == "deconv") or ("src_zero_points" in zeros and padded):
        raise UnsupportedError("the tensor cores cannot leave padding out of a zero point's sum")
    return run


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
