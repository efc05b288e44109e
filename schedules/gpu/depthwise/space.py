"""The knobs of the schedule for convolutions whose groups have few input channels."""

from collections.abc import Iterable
from math import gcd, prod
from typing import Any

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import ranges_in
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

_MOST_INPUTS, _MOST_DENSE_INPUTS = 8, 4  # channels of a group, and of a layer that has one group
_MOST_LINE = 64  # taps along a line, times the channels of a group
_MOST_SUMS, _MOST_PRODUCTS = 64, 3200  # that a thread keeps, and that its code spells out
_REGISTERS = 1 << 16  # of a processor


class GpuDepthwiseSpace(GpuSpace):
    """A thread sums `lines` by `pixels` outputs for `lanes` channels.

    A deconvolution is one convolution for each residue of its strides, and sizes are those of one.
    """

    name = "depthwise"
    drivers = ("conv", "deconv")
    version = 1

    def __init__(self, problem: Any, machine: Machine) -> None:
        super().__init__(problem, machine)
        src, dst, self._groups = problem.src, problem.dst, problem.groups
        self._inputs, self._outputs = src.shape[1] // self._groups, dst.shape[1] // self._groups
        self._size, self._taps, self._strides = dst.shape[2:], problem.kernel, problem.strides
        self._bits = src.type.bits
        if problem.driver == "deconv":
            steps = (
                s // gcd(s, d) for s, d in zip(problem.strides, problem.dilations, strict=True)
            )
            self._size = tuple(map(ceil_div, self._size, problem.strides))
            self._taps, self._strides = tuple(map(ceil_div, self._taps, steps)), (1, 1)
        if not problem.operations or problem.depthwise or DType.F64 in (src.type, dst.type):
            raise UnsupportedError("it takes one convolution with 32-bit sums")
        if self._inputs > (_MOST_INPUTS if self._groups > 1 else _MOST_DENSE_INPUTS):
            raise UnsupportedError("its groups have too many channels to unroll")
        if self._taps[-1] * self._inputs > _MOST_LINE:
            raise UnsupportedError("its window is too wide to unroll")
        if dst.shape[1] == 1 or dst.layout.strides[1] != 1 or dst.layout.blocks:
            raise UnsupportedError("the channels of dst are not innermost")
        if self._groups > 1 and (src.layout.strides[1] != 1 or src.layout.blocks):
            raise UnsupportedError("the channels of src are not innermost")

    def admit(self, ranged: Problem) -> None:
        if ranges_in(ranged.inputs["wei"].shape):
            raise UnsupportedError("its channels and window must be fixed")

    def leads(self) -> bool:
        """Narrow groups would leave most of the tensor cores' columns empty. For a small first
        layer, gathering the windows for them takes longer than all the products do here."""
        if self._groups > 1:
            return bool(self._outputs <= 2 * _MOST_INPUTS)
        return bool(self._bits == 16 and self._outputs * self._inputs * prod(self._taps) <= 64 * 27)

    @knob
    def lanes(self, config: Config) -> Iterable[Value]:
        """The neighbouring output channels of a thread, which it loads and stores as a vector."""
        run = self._outputs if self._outputs > 1 else self._groups if self._inputs == 1 else 1
        fitting = [n for n in (1, 2, 4, 8) if run % n == 0]
        return fitting[1:] or fitting

    @knob
    def pixels(self, config: Config) -> Iterable[Value]:
        """The outputs of a thread along a line. Their taps share the pixels that it loads."""
        return self._counts(self._size[-1], config.lanes, self._taps[-1], (1, 2, 3, 4, 6, 7, 8, 14))

    @knob
    def lines(self, config: Config) -> Iterable[Value]:
        """The lines of outputs of a thread. They share its weights, and the lines that it loads."""
        size = self._size[-2] if len(self._size) > 1 else 1
        return self._counts(size, config.lanes * config.pixels, prod(self._taps[-2:]), (1, 2, 4, 7))

    @knob
    def width(self, config: Config) -> Iterable[Value]:
        """The neighbouring threads that take one tile, each with other channels. A block of a
        narrow one has more tiles, which share their borders in L1."""
        vectors = self._groups * self._outputs // config.lanes
        parts = (gcd(vectors, n) for n in (16, 32))
        return sorted({vectors, *(n for n in parts if n * config.lanes * self._bits >= 512)})

    @knob
    def threads(self, config: Config) -> Iterable[Value]:
        """The threads in a block."""
        return 64, 128, 256

    def default(self) -> Config:
        """The tile that takes the least time, by a count of its instructions and its threads.
        The largest save few instructions, and leave too few warps to hide their loads."""
        start = {"lanes": 4 if self._groups > 1 else 8, "width": 32, "threads": 128}
        tiles = [
            self.nearest({**start, "pixels": pixels, "lines": lines})
            for pixels in ((1, 2, 4, 7) if self._strides[-1] == 1 else (1, 2, 4))
            for lines in ((1, 2) if self._groups > 1 else (1,))
        ]
        modest = (c for c in tiles if c.lines == 1 or self._products(c) <= _MOST_PRODUCTS // 2)
        return min(modest, key=self._cost)

    def unrolls_lines(self, config: Config) -> bool:
        """Whether the taps down the window are unrolled too, so that all loads can be in flight."""
        is_short = self._products(config) <= _MOST_PRODUCTS // 4
        return len(self._size) > 1 and (config.lines > 1 or is_short)

    def resident(self, config: Config) -> int:
        """How many blocks fit a processor, by an estimate of the registers that a thread needs."""
        lines = min(config.lines, self._taps[-2]) if config.lines > 1 else 0
        weights = max(1, lines * self._taps[-1]) * self._inputs * config.lanes
        line = (config.pixels - 1) * min(self._strides[-1], self._taps[-1]) + self._taps[-1]
        line *= config.lanes if self._outputs == 1 else self._inputs
        registers = 32 + config.lanes * config.pixels * config.lines + weights + line
        return max(1, int(min(768, _REGISTERS // registers) // config.threads))

    def _products(self, c: Config) -> int:
        return int(c.lanes * c.pixels * c.lines * self._inputs * prod(self._taps[-2:]))

    def _counts(self, size: int, sums: int, taps: int, counts: Iterable[int]) -> list[int]:
        most = min(_MOST_SUMS // sums, _MOST_PRODUCTS // (sums * taps * self._inputs), size)
        return sorted({min(n, size) for n in counts if min(n, size) <= most} | {1})

    def _cost(self, c: Config) -> float:
        *_, (down, step), (across, stride) = (1, 1), *zip(self._taps, self._strides, strict=False)
        loads = ((c.lines - 1) * step + down) * ((c.pixels - 1) * stride + across)
        sums, products = c.lanes * c.lines * c.pixels, self._inputs * down * across
        instructions = 100 + sums * (products + 2) + loads * (c.lanes + 3) + 4 * products
        height, length = (1, *self._size)[-2:]
        tiles = ceil_div(height, c.lines) * ceil_div(length, c.pixels)
        threads = prod(self.problem.outputs["dst"].shape) / (height * length * c.lanes) * tiles
        return float(instructions * max(threads, 256 * self.machine.threads))
