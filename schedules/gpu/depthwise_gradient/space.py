"""The knobs of the schedule for the gradient of weights whose groups have few channels."""

from collections.abc import Iterable
from math import prod
from typing import Any

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.shape import coarse_and_fine
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

_MOST_INPUTS, _MOST_DENSE_INPUTS = 8, 4  # channels of a group, and of a layer that has one group
_MOST_SUMS, _MOST_HELD = 64, 128  # registers for sums, and for those and a tile's pixels


class GpuDepthwiseGradientSpace(GpuSpace):
    """A thread has the sums of `lanes` output channels, for a line of taps and all their inputs."""

    name = "depthwise_gradient"
    drivers = ("backward.conv", "backward.deconv")
    version = 1

    def __init__(self, problem: Any, machine: Machine) -> None:
        super().__init__(problem, machine)
        layer = problem.forward
        (a, b), self._groups = coarse_and_fine(layer), layer.groups
        self._outputs, self._inputs = (spec.shape[1] // layer.groups for spec in (a, b))
        self._taps, self._stride = layer.kernel, layer.strides[-1]
        self._lines, self._length = a.shape[0] * prod(a.shape[2:-1]), a.shape[-1]
        self._bits = max(a.type.bits, b.type.bits)
        self._is_strict: bool = self._bits == 32 and problem.attributes.fpmath == "strict"
        if not problem.operations or DType.F64 in (a.type, b.type, layer.wei.type):
            raise UnsupportedError("it takes a convolution with 32-bit sums")
        most = _MOST_INPUTS if layer.groups > 1 else _MOST_DENSE_INPUTS
        if self._inputs > most or self._inputs * self._taps[-1] > _MOST_SUMS:
            raise UnsupportedError("a line of its window is too large for registers")
        for spec in (a, b) if layer.groups > 1 else (a,):
            if spec.shape[1] == 1 or spec.layout.strides[1] != 1 or spec.layout.blocks:
                raise UnsupportedError("the channels are not innermost")

    def leads(self) -> bool:
        """Narrow groups would leave most of the tensor cores' rows empty, or a `tiled` block's."""
        if self._groups > 1:
            return bool(min(self._inputs, self._outputs) < _MOST_INPUTS or self._is_strict)
        return self._is_strict

    @knob
    def lanes(self, config: Config) -> Iterable[Value]:
        """The neighbouring output channels of a thread, which it loads as a vector."""
        run = self._outputs if self._outputs > 1 else self._groups if self._inputs == 1 else 1
        most = min(128 // self._bits, _MOST_SUMS // (self._inputs * self._taps[-1]))
        return [n for n in (1, 2, 4, 8) if run % n == 0 and n <= most]

    @knob
    def pixels(self, config: Config) -> Iterable[Value]:
        """The pixels of a line that a thread takes at once. Their taps share what it loads."""
        counts = {min(n, self._length) for n in (1, 2, 4, 7, 8, 14)}
        return sorted(n for n in counts if n == 1 or self._held(config.lanes, n) <= _MOST_HELD)

    @knob
    def width(self, config: Config) -> Iterable[Value]:
        """The neighbouring threads that take the same pixels and taps, each with other channels."""
        vectors = self._groups * self._outputs // config.lanes
        return sorted({ceil_div(vectors, ceil_div(vectors, n)) for n in (8, 16, 32)})

    @knob
    def threads(self, config: Config) -> Iterable[Value]:
        """The threads in a block. Those with the same channels and taps take other pixels."""
        return [
            n for n in self.block_sizes() if 4 * n * config.lanes * self._inputs < self.machine.l1
        ]

    @knob
    def parts(self, config: Config) -> Iterable[Value]:
        """The blocks that share the pixels of the same sums. A second launch adds up theirs."""
        count, own = self.teams(config)
        most = ceil_div(self._lines * ceil_div(self._length, config.pixels), config.threads // own)
        fitting = self.machine.threads * self.resident(config)
        filling = (fitting * n // ceil_div(count, own) for n in (1, 2))
        return sorted({max(1, min(n, most)) for n in filling})

    def teams(self, config: Config) -> tuple[int, int]:
        """How many threads it takes to hold every sum once, and how many of those a block has."""
        strip = config.width * prod(self._taps[:-1])
        strips = ceil_div(self._groups * self._outputs // config.lanes, config.width)
        return strips * strip, min(strip, config.threads)

    def resident(self, config: Config) -> int:
        """Each thread may have 128 registers."""
        return int(512 // config.threads)

    def default(self) -> Config:
        """Whole cache lines, and the run that takes the fewest instructions for a product."""
        runs = (
            self.nearest(
                {"lanes": n, "pixels": p, "width": 1024 // self._bits // n, "threads": 512}
            )
            for n in (1, 2, 4)
            for p in (1, 2, 4, 7, 8, 14)
        )
        return min(runs, key=self._cost)

    def _loads(self, lanes: int, pixels: int) -> tuple[int, int]:
        """The pixels of B that a run reads, and the values of each."""
        line = (pixels - 1) * min(self._stride, self._taps[-1]) + self._taps[-1]
        return line, lanes if self._outputs == 1 else self._inputs

    def _held(self, lanes: int, pixels: int) -> int:
        line, each = self._loads(lanes, pixels)
        words = pixels * ceil_div(lanes * self._bits, 32) + line * ceil_div(each * self._bits, 32)
        return int(lanes * self._inputs * self._taps[-1] + each * pixels // 2 + words)

    def _cost(self, c: Config) -> float:
        line, each = self._loads(c.lanes, c.pixels)
        products = c.pixels * c.lanes * self._inputs * self._taps[-1]
        instructions = 60 + products + c.pixels * (c.lanes + 4) + line * (each + 5)
        return float(instructions * ceil_div(self._length, c.pixels) / c.lanes)
