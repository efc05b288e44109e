"""The knobs of the schedule that transposes through shared memory."""

from collections.abc import Iterable
from itertools import takewhile
from math import gcd, prod
from typing import Any

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.sizes import factor, typical
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine

_SIDES = (32, 64, 128)
_LEAST_SIDE, _VECTOR_BITS = 16, 128


class TransposeSpace(GpuSpace):
    """The dimensions `across` are innermost in src, and those `down` are innermost in dst."""

    name = "transpose"
    drivers = ("reorder",)
    version = 1

    def __init__(self, problem: Any, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.admit(problem)

    def admit(self, ranged: Any) -> None:
        src, dst = ranged.src, ranged.dst
        if src.layout.blocks or dst.layout.blocks or src.type.bits > 32 or ranged.compensations:
            raise UnsupportedError("it copies plain layouts of at most 32 bits, and takes no sums")
        reading, writing = (
            [d for d in x.order[::-1] if x.shape[d] not in (0, 1)] for x in (src, dst)
        )
        self.across = [*takewhile(lambda d: d != writing[0], reading)][::-1]
        self.down = [*takewhile(lambda d: d not in self.across, writing)][::-1]
        self._height, self._width = (
            typical(prod(src.shape[d] for d in x)) for x in (self.down, self.across)
        )
        if not src.span or min(self._height, self._width) < _LEAST_SIDE:
            raise UnsupportedError(f"it does not transpose matrices with sides of {_LEAST_SIDE}")
        self.load_lanes = gcd(factor(src.shape[reading[0]]), _VECTOR_BITS // max(16, src.type.bits))
        self.store_lanes = gcd(
            factor(dst.shape[writing[0]]), _VECTOR_BITS // max(16, dst.type.bits)
        )

    @knob
    def rows(self, config: Config) -> Iterable[Value]:
        """The elements of a block's tile along the innermost dimensions of dst."""
        return [n for n in _SIDES if n <= 2 * self._height]

    @knob
    def columns(self, config: Config) -> Iterable[Value]:
        """The elements of a block's tile along the innermost dimensions of src."""
        fitting = (n for n in _SIDES if 4 * config.rows * (n + 1) <= self.machine.l1)
        return [n for n in fitting if n <= 2 * self._width and n * config.rows <= 8192]

    @knob
    def threads(self, config: Config) -> Iterable[Value]:
        """The threads in a block, each of which moves at least one vector."""
        vectors = config.rows * config.columns // max(self.load_lanes, self.store_lanes)
        return [n for n in self.block_sizes() if n <= vectors]

    def default(self) -> Config:
        """Tiles whose sides are whole cache lines."""
        return self.nearest({"rows": 64, "columns": 64, "threads": 256})
