"""Direct convolution on matrix instructions, whose rows a pixel alone would leave half empty."""

from collections.abc import Iterable
from dataclasses import replace

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.conv.image import FEW_CHANNELS, ImageShape
from tilewright.schedules.cpu.conv.space import ConvSpace
from tilewright.schedules.cpu.gemm.shape import GemmShape
from tilewright.schedules.space import packing_knob
from tilewright.targets.sizes import ceil_div


class MergedSpace(ConvSpace):
    """A row holds a line of taps with their channels or, if those are very few, a whole plane."""

    name = "merged"
    version = 1

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        assert isinstance(problem, Convolution)
        self._usual = image = ImageShape.of(problem)
        line, plane = (replace(image, merging=min(n, len(image.taps))) for n in (1, 2))
        self._mma = mma = line.shape().mmas(self.machine.target)[0]
        in_line = image.dilations[-1] == 1 < image.taps[-1]
        narrow = FEW_CHANNELS <= image.channels <= mma.k // 2 and line.shape().a_along_k
        if image.merged and mma.has_tile_registers and self._steps(plane) < self._steps(line):
            self.image = plane
        elif in_line and narrow and not image.merged:
            self.image = line
        else:
            raise UnsupportedError("merging its taps would save no matrix instructions")
        return self.image.shape()

    def _steps(self, image: ImageShape) -> int:
        s = image.shape()
        return s.taps * ceil_div(s.k, self._mma.k)

    @packing_knob
    def dot(self, c: Config) -> Iterable[str]:
        """The MMA instruction. Only the fastest is offered, since merging taps is for its sake."""
        return [self._mma.name]

    def leads(self) -> bool:
        """Integers are faster still in vectors if groups share one, or the window is small."""
        s, is_integer = self._usual.shape(), self._mma.accumulator.kind == "int"
        small = self._usual.merged and s.taps * ceil_div(s.k, 4) * ceil_div(s.n, 16) < 36
        shared = is_integer and (self._usual.is_depthwise or small)
        steps, usual = self._steps(self.image), self._steps(self._usual)
        pays = 2 * steps <= usual or (usual - steps) * ceil_div(self.shape.n, 16) >= 12
        return not shared and self.shape.m >= 4 and (pays or self._usual.is_depthwise)
