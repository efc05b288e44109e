"""The knobs of the contraction on Intel's matrix units."""

from collections.abc import Iterable

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.gpu.shape import BYTES, FP8, HALVES, LAYERS, MmaShape, run_of
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine
from tilewright.targets.opencl.hardware import Dpas, architecture
from tilewright.targets.sizes import ceil_div

_EXACT_UP_TO = {DType.BF16: 256, DType.F16: 2048, DType.S8: 127}
_SPARE_REGISTERS, _MOST_SUB_GROUPS, _LEAST_PART = 24, 32, 256


class XeGemmSpace(GpuSpace):
    """A sub-group sums `rows` by `columns`, and a block has `down` by `across` sub-groups.

    Scales that change along K do so in a `run`. B's zero points are either subtracted as it is
    loaded, or `hoisted` into the epilogue with A's.
    """

    name = "gemm"
    family = "opencl"
    drivers = ("matmul", "grouped", *LAYERS)
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self._device, self.product = architecture(machine.target), (p := MmaShape.of(problem))
        a = DType.F16 if p.a in FP8 else p.a
        widens = p.b.bits < a.bits and p.b is not DType.E8M0 and (a in HALVES or p.b.is_integer)
        b = (DType.S8 if a in BYTES else a) if widens else p.b
        self.mma = Dpas(a, b, self._device.dpas_lanes)
        self.run = run_of(problem, "src_scales", "wei_scales")
        if self.run % self.mma.k:
            raise UnsupportedError(f"DPAS needs scales in groups of {self.mma.k}")
        zeros = [name for name in ("src_zero_points", "wei_zero_points") if name in problem.inputs]
        self.hoisted = a in BYTES and self._can_hoist(zeros)
        if zeros and not self.hoisted and not self._can_subtract(zeros):
            raise UnsupportedError(f"these zero points cannot be subtracted exactly in {b}")
        if p.sums > 1 and (self.run or zeros or p.b not in HALVES):
            raise UnsupportedError("DPAS takes a gate only on plain 16-bit weights")
        self._columns, self._k = p.columns // p.sums, p.k * p.taps

    def _can_hoist(self, zeros: list[str]) -> bool:
        problem = self.problem
        padded = any(width > 0 for widths in getattr(problem, "padding", ()) for width in widths)
        masked = problem.driver == "deconv" or ("src_zero_points" in zeros and padded)
        return not (self.run or run_of(problem, *zeros) or masked)

    def _can_subtract(self, zeros: list[str]) -> bool:
        if zeros != ["wei_zero_points"] or not self.product.b.is_integer:
            return False
        (low, high), (least, most) = (
            self.product.b.limits,
            self.problem.inputs[zeros[0]].type.limits,
        )
        return max(high - least, most - low) <= _EXACT_UP_TO.get(self.mma.b, 0)

    def admit(self, ranged: Problem) -> None:
        """Any size may be known only at run time."""

    @knob
    def registers(self, config: Config) -> Iterable[int]:
        """The register file of a sub-group. With 256 it holds a larger tile, and half as many
        sub-groups run at once."""
        return 128, 256

    @knob
    def rows(self, config: Config) -> Iterable[int]:
        """The height (M) of a sub-group's tile."""
        return [n for n in (8, 16, 32) if n == 8 or n < 2 * self.product.rows]

    @knob
    def columns(self, config: Config) -> Iterable[int]:
        """The width (N) of a sub-group's tile: one, two or four columns for each lane."""
        least = self.mma.n
        more = (n for n in (2 * least, 4 * least) if n < 2 * self._columns)
        return [least, *(n for n in more if self._fits(config, n, 1))]

    @knob
    def depth(self, config: Config) -> Iterable[int]:
        """The instructions along K whose operands are loaded together."""
        whole = (n for n in (2, 4) if self.run % (n * self.mma.k) == 0)
        useful = (n for n in whole if n * self.mma.k < 2 * self._k)
        return [1, *(n for n in useful if self._fits(config, config.columns, n))]

    @knob
    def down(self, config: Config) -> Iterable[int]:
        """The sub-groups of a block along M. They read the same B, which stays in their cache."""
        return [n for n in (1, 2, 4, 8) if n == 1 or n * config.rows < 2 * self.product.rows]

    @knob
    def across(self, config: Config) -> Iterable[int]:
        """The sub-groups of a block along N, which read the same A."""
        fitting = (n for n in (2, 4, 8) if n * config.down <= _MOST_SUB_GROUPS)
        return [1, *(n for n in fitting if n * config.columns < 2 * self._columns)]

    @knob
    def parts(self, config: Config) -> Iterable[int]:
        """Split-K: the blocks that each sum a part of K for one tile. A second launch adds them."""
        few = self._blocks(config) < self.machine.threads
        splits = few and not self.product.sizes and self.product.sums == 1
        return [1, *(n for n in (2, 4, 8, 16) if splits and n * _LEAST_PART <= self._k)]

    @knob
    def prefetch(self, config: Config) -> Iterable[int]:
        """How many steps ahead a block asks the cache for operands that block loads read."""
        return (0, 1, 2, 3, 4) if self._device.block_io else (0,)

    def default(self) -> Config:
        """The largest tile that does not spill, in blocks small enough to fill the device.
        Operands that lanes evaluate for themselves take registers for their addresses."""
        p, n = self.product, self.mma.n
        plain = p.b is self.mma.b and not self.run and not p.channels
        tiles = [(32, 2, 1), (32, 4, 2)] if self._device.block_io else [(16, 2, 1), (32, 2, 1)]
        rows, columns, depth = tiles[plain]
        tile = {"registers": 256, "rows": rows, "columns": columns * n // p.sums, "depth": depth}
        shapes = ((8, 4), (4, 4), (4, 2), (2, 2))
        configs = [self.nearest({**tile, "down": d, "across": a, "prefetch": 2}) for d, a in shapes]
        best = next((c for c in configs if self._blocks(c) >= self.machine.threads), configs[-1])
        return self.nearest({**best, "parts": self.machine.threads // self._blocks(best)})

    def _blocks(self, c: Config) -> int:
        return self.product.row_tiles(c.rows * c.down) * ceil_div(
            self._columns, c.columns * c.across
        )

    def _fits(self, c: Config, columns: int, depth: int) -> bool:
        """Whether the sums and one step's fragments do."""
        lanes, sums = self.mma.n, self.product.sums
        words = (c.rows + 8 * depth) * columns * sums + c.rows * depth * 8
        return words // lanes + _SPARE_REGISTERS <= c.registers
