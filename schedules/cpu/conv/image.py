"""What a space needs to know of a convolution, worked out without its tensor expression."""

from dataclasses import dataclass, replace
from math import gcd, prod

from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.sizes import greatest
from tilewright.problems.tensor import Shape
from tilewright.schedules.cpu.gemm.shape import GemmShape, gemm_shape, runs
from tilewright.targets.sizes import ceil_div

FEW_CHANNELS = 8


@dataclass(frozen=True)
class ImageShape:
    """A convolution's spatial axes. A deconvolution is `phases` convolutions of stride 1."""

    problem: Convolution
    outputs: Shape
    taps: Shape
    strides: Shape
    dilations: Shape
    phases: int = 1
    merging: int = 0
    """How many axes' taps to merge, however many channels and groups there are."""
    wrapped: bool = False
    """Whether all the lines of a plane are taken as one, each with the idle rows of its `pitch`."""

    @classmethod
    def of(cls, problem: Convolution) -> "ImageShape":
        if problem.depthwise:
            raise UnsupportedError("a dw post-op makes two convolutions")
        outputs, strides, dilations = problem.dst.shape[2:], problem.strides, problem.dilations
        if problem.driver == "conv":
            return cls(problem, outputs, problem.kernel, strides, dilations)
        common = list(map(gcd, strides, dilations))
        return cls(
            problem,
            tuple(map(ceil_div, outputs, strides)),
            tuple(
                ceil_div(k, s // g) for k, s, g in zip(problem.kernel, strides, common, strict=True)
            ),
            (1,) * len(strides),
            tuple(d // g for d, g in zip(dilations, common, strict=True)),
            prod(strides),
        )

    @property
    def channels(self) -> int:
        """The input channels of one group."""
        return self.problem.src.shape[1] // self.problem.groups

    @property
    def lines(self) -> int:
        return self.outputs[-2] if len(self.outputs) > 1 and not self.wrapped else 1

    @property
    def pitch(self) -> int:
        return self.outputs[-1] + self._reach(-1)

    def _reach(self, axis: int) -> int:
        """How many outputs further the last tap of a window lies than the first."""
        stride = self.strides[axis] if self.outputs[axis] > 1 else self.dilations[axis]
        return (self.taps[axis] - 1) * self.dilations[axis] // stride

    @property
    def border(self) -> int:
        """About how many windows reach past the ends of a line."""
        if self.problem.driver == "deconv":
            return (self.taps[-1] - 1) * self.dilations[-1]
        return sum(ceil_div(max(width, 0), self.strides[-1]) for width in self.problem.padding[-1])

    @property
    def channels_first(self) -> list[str]:
        """Those of src and dst whose pixels lie side by side, with channels enough to transpose."""
        src, dst, groups = self.problem.src, self.problem.dst, self.problem.groups
        images = {"src": src, "dst": dst} if self.phases == 1 else {"src": src}
        return [
            name
            for name, spec in images.items()
            if spec.layout.strides[-1] == 1 < spec.shape[-1]
            and not spec.layout.blocks
            and spec.shape[1] > FEW_CHANNELS * groups
        ]

    @property
    def is_pointwise(self) -> bool:
        """Whether each output is a product with one pixel, which makes it a matmul."""
        widths = [width for pair in self.problem.padding for width in pair]
        inside = (
            max(map(greatest, widths)) <= 0 if self.problem.driver == "conv" else not any(widths)
        )
        pointwise = prod(self.problem.kernel) == self.phases == 1 and inside
        return pointwise and not self.is_depthwise

    @property
    def can_be_flat(self) -> bool:
        """Whether tiles may run across lines, over a copy of each row's window."""
        p = self.problem
        plain = p.driver == "conv" and not (self.merged or self.is_depthwise or self.channels_first)
        alike = p.src.type.bits == p.wei.type.bits and prod(self.taps) > 1
        return plain and alike and not p.variable_weights and not p.attributes.zero_points

    @property
    def is_depthwise(self) -> bool:
        """Whether a vector is better filled across groups than within one."""
        groups, layout = self.problem.groups, self.problem.src.layout
        outputs = self.problem.dst.shape[1] // groups
        if self.merging:
            return False
        if self.channels == 1:
            return groups > 1 and outputs < FEW_CHANNELS
        adjacent = layout.strides[1] == 1 and not layout.blocks
        return groups > 1 and adjacent and self.channels <= outputs and outputs in (2, 4, 8)

    @property
    def merged(self) -> int:
        """The last axes whose taps are summed as one run, since a pixel is too short a one."""
        dense = self.problem.groups == 1 and self.dilations[-1] == 1 < self.taps[-1]
        return self.merging or int(dense and self.channels <= FEW_CHANNELS)

    def taps_inside(self, axis: int) -> list[int]:
        """For each output along an axis, counted from the end, its taps that are not padding."""
        p = self.problem
        if -axis > len(self.outputs) or (self.wrapped and axis == -2):
            return [1]
        if p.driver == "deconv":
            return [1] * self.outputs[axis]
        taps = [tap * self.dilations[axis] - p.padding[axis][0] for tap in range(self.taps[axis])]
        starts = (output * self.strides[axis] for output in range(self.outputs[axis]))
        return [max(1, sum(0 <= at + tap < p.src.shape[axis] for tap in taps)) for at in starts]

    def patch_pixels(self, lines: int, pixels: int, gaps: bool = True) -> int:
        """How many pixels of src a block of outputs reads, with the `gaps` between wide taps."""
        if self.wrapped:
            further = self._reach(-2) * self.pitch + self._reach(-1)
            phases = prod(map(min, self.strides[-2:], self.taps[-2:])) * prod(self.taps[:-2])
            return phases * (pixels + further)
        counts = (1, lines, pixels)[-len(self.outputs) :]
        total = 1
        for count, taps, stride, dilation in zip(
            counts, self.taps, self.strides, self.dilations, strict=True
        ):
            unit = gcd(stride * (count > 1), dilation * (taps > 1)) or 1
            span = ((count - 1) * stride + (taps - 1) * dilation) // unit + 1
            total *= span if gaps or dilation == 1 else min(span, count * taps)
        return total

    def shape(self, flat: bool = False) -> GemmShape:
        """The rows are all the pixels if `flat`, and otherwise those of one line."""
        problem, src = self.problem, self.problem.src
        rank = len(src.shape)
        groups = runs(problem, {"src": list(range(1, rank)), "wei": list(range(1 - rank, 0))})
        pixels = src.shape[0] * prod(self.outputs) * self.phases
        rows = pixels if flat else self.outputs[-1]
        if self.wrapped:
            pixels, rows = pixels // rows * self.pitch, self.outputs[-2] * self.pitch
        line = prod(self.taps[len(self.taps) - self.merged :])
        unpadded = all(greatest(width) <= 0 for pair in problem.padding for width in pair)
        whole = self.is_pointwise and src.shape[2:] == self.outputs
        apart = 1 if self.is_depthwise else problem.groups
        return GemmShape(
            problem,
            batch=apart * pixels // max(rows, 1),
            m=rows,
            n=problem.dst.shape[1] // apart,
            k=self.channels * line,
            taps=prod(self.taps) // line,
            scale_group=groups["scale_group"],
            zero_group=groups["zero_group"],
            a_along_k=src.layout.strides[1] == 1 and not src.layout.blocks,
            is_flat=flat and not self.is_pointwise,
            evenly_spaced=whole if flat else unpadded and problem.driver == "conv",
        )


@gemm_shape.register
def _(problem: Convolution) -> GemmShape:
    image = ImageShape.of(problem)
    if not (image.is_pointwise or image.can_be_flat):
        raise UnsupportedError("this convolution is not a matmul")
    shape = image.shape(flat=True)
    return replace(shape, interleaved=problem.groups > 1 and shape.a_along_k and not shape.is_flat)
