"""The gradient of small weights, whose product would spend its time gathering windows."""

from collections.abc import Iterable

from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.depthwise_gradient.space import DepthwiseGradientSpace
from tilewright.schedules.space import knob
from tilewright.targets.sizes import ceil_div

LONG_SUM = 1024
"""The pixels that make up for a last pass over the weights."""
MOST_TAPS = 14
"""With one vector, a taller tile is no faster."""


class DirectGradientSpace(DepthwiseGradientSpace):
    """The lanes hold output channels, and a row of taps has every input channel of each tap."""

    name = "direct_gradient"
    version = 1

    def require_fit(self, layer: Convolution) -> None:
        if layer.groups > 1 or layer.src.type != "f32" or layer.dst.type != "f32":
            raise UnsupportedError("only f32 pixels without groups are broadcast where they lie")
        if 2 * self.channels <= self.lanes or layer.wei.nbytes > self.machine.l2:
            raise UnsupportedError("these weights are better summed as one product")
        self._row, self.padded = layer.kernel[-1] * self.windows.channels, self.windows.merged
        self._vectors = ceil_div(self.channels, self.lanes)

    @knob
    def vectors(self, c: Config) -> Iterable[int]:
        """The vectors of output channels in a register tile. Taps fill the other registers."""
        return range(1, min(4, self.machine.target.registers // 5, self._vectors) + 1)

    def tile_taps(self, c: Config) -> int:
        most = min(MOST_TAPS, (self.machine.target.registers - 1) // c.vectors - 1)
        return ceil_div(self._row, ceil_div(self._row, most))

    def leads(self) -> bool:
        """One vector takes a load for each product, which pays only against padded columns."""
        size, long = self.windows.channels, self.lines * self.length >= LONG_SUM
        return long and size <= 4 * self.lanes and (self._vectors > 1 or size % self.lanes > 0)

    def default(self) -> Config:
        def cycles(c: Config) -> float:
            taps, tiles = self.tile_taps(c), ceil_div(self._vectors, c.vectors)
            each = max(taps * c.vectors / 2, taps, 4) + (taps + c.vectors) / 8
            return tiles * ceil_div(self._row, taps) * each

        wanted = {**super().default(), "band": ceil_div(96, self.length)}
        counts = self.vectors.values(self, Config(wanted))
        return min((self.nearest(wanted | {"vectors": n}) for n in counts), key=cycles)
