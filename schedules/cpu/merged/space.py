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


class MergedSpace(ConvSpace):
    """A row holds a line of taps with their channels, as in `conv` only if those are very few."""

    name = "merged"
    version = 1

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        assert isinstance(problem, Convolution)
        self._usual = image = ImageShape.of(problem)
        self.image = replace(image, merging=True)
        shape = self.image.shape()
        self._mma = mma = shape.mmas(self.machine.target)[0]
        in_line = image.dilations[-1] == 1 < image.taps[-1] and shape.a_along_k
        narrow = FEW_CHANNELS <= image.channels <= mma.k_pack * mma.k_groups // 2
        if not (in_line and narrow) or image.merged:
            raise UnsupportedError("merging its taps would save no matrix instructions")
        return shape

    @packing_knob
    def dot(self, c: Config) -> Iterable[str]:
        """The MMA instruction. Only the fastest is offered, since merging taps is for its sake."""
        return [self._mma.name]

    def leads(self) -> bool:
        """Groups of integers that share a vector are faster still."""
        shared = self._usual.is_depthwise and self._mma.accumulator.kind == "int"
        return not shared and self.shape.m >= 4
