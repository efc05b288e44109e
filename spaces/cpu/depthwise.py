"""The knobs of depthwise convolution, whose columns are the channels of all the groups."""

from collections.abc import Iterable

from tilewright.problems.errors import UnsupportedError
from tilewright.spaces.cpu.conv import Conv
from tilewright.spaces.cpu.dots import Dot
from tilewright.spaces.cpu.gemm import MOST_ROWS
from tilewright.spaces.cpu.sizes import ceil_div
from tilewright.spaces.space import Config, Value, knob, packing_knob


class Depthwise(Conv):
    name = "depthwise"
    version = 1

    def require_fit(self) -> None:
        if not self.image.is_depthwise:
            raise UnsupportedError("a depthwise convolution has one input channel in each group")

    @packing_knob
    def dot(self, c: Config) -> Iterable[Value]:
        return [dot.name for dot in self.shape.dots(self.machine.target) if dot.depth == 1]

    @packing_knob
    def vectors(self, c: Config) -> Iterable[Value]:
        return range(1, min(4, ceil_div(self.shape.columns, self.lanes(c))) + 1)

    @knob
    def rows(self, c: Config) -> Iterable[Value]:
        """Each row has a sum, and a load that it keeps for the next tap."""
        most = max(1, (self.machine.target.registers - 4) // (2 * c.vectors))
        most = min(most, MOST_ROWS, self.shape.rows)
        return range(ceil_div(most, 3), most + 1)

    @knob
    def src(self, c: Config) -> Iterable[Value]:
        return ["place"]

    @knob
    def unroll(self, c: Config) -> Iterable[Value]:
        return [1]

    @knob
    def skip(self, c: Config) -> Iterable[Value]:
        return ["pixels"]

    def streams(self, c: Config) -> bool:
        return False

    def instructions(self, c: Config) -> float:
        """Decoding and memory traffic take about as long again as the arithmetic."""
        return 2 * super().instructions(c)

    def preferences(self, c: Config) -> dict[str, Value]:
        return {"order": "rows"}

    def _cycles(self, dot: Dot, rows: int, vectors: int) -> float:
        """For one line of taps."""
        taps, stride = self.image.taps[-1], self.image.strides[-1]
        latency = 4 if dot.total.kind == "float" else 1
        loads = vectors * (min(rows * taps, (rows - 1) * stride + taps) + taps)
        return taps * max(rows * vectors / 2, latency) + loads / 2 + 2

    def _block_cost(self, c: Config) -> float:
        """Imbalance; and a thread streams best through whole pixels and many lines."""
        return float((1 + 16 / c.n_block + 0.1 / c.line_block) / self.balance(c))
