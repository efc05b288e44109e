"""The knobs of depthwise convolution, whose columns are the channels of all the groups."""

from collections.abc import Iterable
from math import prod

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu.conv.space import ConvSpace
from tilewright.schedules.cpu.gemm.space import MOST_ROWS
from tilewright.schedules.space import knob, packing_knob
from tilewright.targets.instructions import HALF_TYPES, MMAS, Mma
from tilewright.targets.sizes import ceil_div, round_up


class DepthwiseSpace(ConvSpace):
    name = "depthwise"
    version = 1

    def require_fit(self) -> None:
        single = self.problem.inputs["src"].shape[1] == self.problem.outputs["dst"].shape[1] == 1
        if not (self.image.is_depthwise or single):
            raise UnsupportedError("its groups are too large to share a vector")

    def admit(self, ranged: Problem) -> None:
        if self.image.channels > 1 and ranged.inputs["src"].layout.strides[1] != 1:
            raise UnsupportedError("groups that share a vector must lie side by side")

    @packing_knob
    def dot(self, c: Config) -> Iterable[str]:
        """The vector instruction that multiplies and adds, each lane with operands of its own."""
        return [mma.name for mma in self.shape.mmas(self.machine.target) if self._takes(mma)]

    @packing_knob
    def vectors(self, c: Config) -> Iterable[int]:
        """The width of a register tile, in vectors of channels."""
        return range(1, min(4, ceil_div(self.shape.n, self.lanes(c))) + 1)

    @knob
    def rows(self, c: Config) -> Iterable[int]:
        """The pixels of a register tile. Each has its sums, and loads that the next tap reuses."""
        most = max(1, (self.machine.target.registers - 4) // (2 * c.vectors))
        most = min(most, MOST_ROWS, 8 if self.rows_vary else self.shape.m)
        return range(ceil_div(most, 3), most + 1)

    @knob
    def src(self, c: Config) -> Iterable[str]:
        """It is always `place`: src is read where it lies, without a copy."""
        return ["place"]

    @knob
    def unroll(self, c: Config) -> Iterable[int]:
        """It is always 1: a step of the inner loop takes one packed group of channels."""
        return [1]

    @knob
    def skip(self, c: Config) -> Iterable[str]:
        """It is always `pixels`: every tap that falls on padding is left out of the sum."""
        return ["pixels"]

    @knob
    def k_block(self, c: Config) -> Iterable[int]:
        """It is always all the channels of a group, which are summed in one block."""
        return [round_up(self.shape.k, MMAS[c.dot].k_pack)]

    @knob
    def fetch_dst(self, c: Config) -> Iterable[int]:
        """It is always 0: dst is not prefetched."""
        return [0]

    def _takes(self, mma: Mma) -> bool:
        """Narrow values must lie as packed K groups, or be single, and need no sums of src."""
        src, wei = self.types
        stored = src.bits == mma.a.bits and (src.is_integer or src is HALF_TYPES.get(mma.a))
        grouped = self.shape.k == 1 or (stored and self.shape.k % mma.k_pack == 0)
        centred = wei is not DType.U8 and "wei_zero_points" not in self.problem.inputs
        return mma.k_pack == 1 or (
            grouped and centred and wei is not DType.S4 and not mma.uses_tiles
        )

    def streams(self, c: Config) -> bool:
        return False

    def instructions(self, c: Config) -> float:
        """Decoding and memory traffic take about as long again as the arithmetic."""
        return 2 * super().instructions(c)

    def preferences(self, c: Config) -> dict[str, Value]:
        return {"order": "rows"}

    def _cycles(self, mma: Mma, rows: int, vectors: int) -> float:
        """For one line of taps."""
        taps, stride = self.image.taps[-1], self.image.strides[-1]
        loads = vectors * (min(rows * taps, (rows - 1) * stride + taps) + taps)
        cycles = taps * max(rows * vectors / 2, mma.latency) + loads / 2 + 2
        return cycles * (1.25 if rows > 7 and self._straddles_far_lines else 1)

    @property
    def _straddles_far_lines(self) -> bool:
        """Whether long pixels come from memory, and start in the middle of cache lines. Each is a
        stream of its own then, and a long tile has more than the prefetcher follows."""
        src = self.problem.inputs["src"]
        pixel = src.shape[1] * self.types[0].bits // 8
        return pixel > 512 and pixel % 64 > 0 and src.nbytes > self.machine.l3 // 8

    def block_cost(self, c: Config) -> float:
        """Imbalance; and a thread streams best through whole pixels and many lines.

        In a volume, the next plane reads a block's lines again, so they should stay in L2.
        """
        again = 0.0
        if prod(self.image.taps[:-2]) > 1:
            pixels = self.image.patch_pixels(c.line_block, min(c.m_block, self.shape.m))
            held = pixels * self.problem.inputs["src"].shape[1] * self.types[0].bits / 8
            again = 0.1 * max(0, held / self.machine.l2 - 0.5)
        return float((1 + 16 / c.n_block + 0.1 / c.line_block + again) / self.balance(c))
