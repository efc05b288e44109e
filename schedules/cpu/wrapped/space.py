"""Direct convolution on tile registers, whose rows one line of pixels would not fill."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import ranges_in
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.conv.image import ImageShape
from tilewright.schedules.cpu.conv.space import ConvSpace
from tilewright.schedules.cpu.estimates import tile_rows
from tilewright.schedules.cpu.gemm.shape import GemmShape
from tilewright.schedules.space import packing_knob


class WrappedSpace(ConvSpace):
    """The rows are the pixels of a padded plane. Those in its padding are summed and dropped."""

    name = "wrapped"
    version = 1

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        assert isinstance(problem, Convolution)
        self.image = image = ImageShape.of(problem)
        self.require_fit()
        self._usual = image.shape()
        self._mma = self._usual.mmas(self.machine.target)[0]
        plain = not (image.merged or image.channels_first) and prod(image.taps) > 1
        if not (self._mma.has_tile_registers and plain and image.lines > 1):
            raise UnsupportedError("only tile registers gain from wrapping around lines")
        self.image = replace(image, wrapped=True)
        return replace(self.image.shape(), evenly_spaced=False)

    def admit(self, ranged: Problem) -> None:
        if ranges_in(ranged.inputs["src"].shape[1:]):
            raise UnsupportedError("of sizes, a wrapped convolution takes only a batch")

    @packing_knob
    def dot(self, c: Config) -> Iterable[str]:
        """The MMA instruction. Only the fastest is offered, since wrapping is for its sake."""
        return [self._mma.name]

    def leads(self) -> bool:
        """Line by line, no row is tested before it is stored, and lines of padding are skipped."""
        fills = self._mma.accumulator.kind != "int" or self._fill(self._mma) >= self.least_fill
        return fills and self.shape.m >= 8 and tile_rows(self.shape) < 0.94 * tile_rows(self._usual)
