"""A convolution laid over a contraction's dimensions, and one more: the lines of an image."""

from dataclasses import replace

from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.gemm.frame import IterationSpace
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.dsl.patterns.window import Borders, slides_of
from tilewright.targets.instructions import Mma


class ImageSpace(IterationSpace):
    """Rows run along the last spatial axis and `lines` along the one before; the rest is batch.

    If `merged`, the depth is a line of taps with all their channels, which lie side by side.
    """

    def __init__(self, op: Contraction, memory: Memory, dot: Mma, lanes: int, merged: bool) -> None:
        self.slides, self.merged = slides_of(op), merged
        self.borders = [Borders.of(op, slide) for slide in self.slides]
        *_, (self.channel, self.channels) = op.k.extents.items()
        tiled = {slide.position for slide in self.slides[-2:]}
        outputs = {**op.m.extents, **op.batch.extents}
        batch = Axes({var: extent for var, extent in outputs.items() if var not in tiled})
        rows = Axes({self.slides[-1].position: self.slides[-1].outputs})
        taps = len(self.slides) - merged
        super().__init__(replace(op, batch=batch, m=rows), memory, dot, lanes, taps)
        self.lines = Dim("l", self.slides[-2].outputs if self.slides[:-1] else 1)
        self.at |= {slide.position: self.lines.index for slide in self.slides[-2:-1]}
