"""The knobs of Winograd's convolution, and whether it pays."""

from collections.abc import Iterable
from math import prod

from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import ranges_in
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gemm.space import MOST_ROWS, WORK_PER_THREAD
from tilewright.schedules.space import Space, knob, packing_knob
from tilewright.targets.instructions import mmas_for
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div, even_blocks, thread_counts

L3_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 16, 4
MOST_POINTS = 6
MOST_UNROLLED = 81
"""The points of a tile. More would take too long to compile."""


class WinogradSpace(Space):
    """The rows of its matmuls are the image's tiles, and there is one matmul for each point."""

    name = "winograd"
    drivers = ("conv",)
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, Convolution)
        if not problem.may_use_winograd or not problem.operations:
            raise UnsupportedError("Winograd takes small 2-D windows under --alg=wino or auto")
        self.conv, self.variable_weights = problem, problem.variable_weights
        self.channels, self.columns = problem.src.shape[1], problem.dst.shape[1]
        self.lanes, self.pack_threads = machine.target.lanes, machine.threads
        self.direct = problem.operations / 2 / self.lanes
        # It multiplies as f32, where direct convolution may have an instruction for 16 bits.
        mma = mmas_for(machine.target, problem.src.type, problem.wei.type, "strict")[0]
        self._at_once = mma.k * mma.m
        optional = problem.alg == "auto" or self._at_once > 1
        if optional and (self.variable_weights or not self._pays()):
            raise UnsupportedError("Winograd would be no faster than direct convolution")

    def admit(self, ranged: Problem) -> None:
        """Its parts are slow to compile, and take minutes if an image's sides vary."""
        if self.conv.alg != "wino" or ranges_in(ranged.inputs["src"].shape[2:]):
            raise UnsupportedError("of sizes, Winograd takes only a batch, under --alg=wino")

    @packing_knob
    def tile(self, c: Config) -> Iterable[int]:
        """The side of a tile of outputs. A larger one saves more products, but has more weights.
        Along an axis it has at most six points for each phase of the stride, to bound its error."""
        axes = zip(self.conv.kernel, self.conv.strides, strict=True)
        most = min(MOST_POINTS + 1 - ceil_div(taps, stride) for taps, stride in axes)
        sides = [tile for tile in (4, 2, 3) if tile <= most]
        return [tile for tile in sides if self.points(Config({"tile": tile})) <= MOST_UNROLLED]

    @packing_knob
    def vectors(self, c: Config) -> Iterable[int]:
        """The width of a register tile of the matmuls, in vectors of output channels."""
        return range(1, min(4, ceil_div(self.columns, self.lanes)) + 1)

    @knob
    def rows(self, c: Config) -> Iterable[int]:
        """The height of a register tile of the matmuls, in tiles of the image."""
        most = min((self.machine.target.registers - 1) // c.vectors - 1, MOST_ROWS, self.tiles(c))
        most = min(most, 6) if self.ranged.ranges else most  # Each remainder has its own code.
        return range(ceil_div(most, 2), most + 1)

    @knob
    def unroll(self, c: Config) -> Iterable[int]:
        """The input channels that one pass of the inner loop takes."""
        return [2, 1, 4]

    @knob
    def threads(self, c: Config) -> Iterable[int]:
        """The threads that share the tasks."""
        return thread_counts(self.machine.threads, self.direct / WORK_PER_THREAD / 2)

    @knob
    def n_block(self, c: Config) -> Iterable[int]:
        """The output channels of one task. Tasks that share tiles each transform them again."""
        sizes = even_blocks(self.columns, c.vectors * self.lanes, c.threads)
        return [size for size in sizes if 2 * c.threads * size >= self.columns] or sizes[:1]

    @knob
    def m_block(self, c: Config) -> Iterable[int]:
        """The image tiles of one task. Their transformed points must fit in twice the L2 cache."""
        sizes = even_blocks(self.tiles(c), c.rows, c.threads)
        most = 2 * self.machine.l2 // self._scratch(c, 1)
        return [size for size in sizes if size <= most] or sizes[-1:]

    @knob
    def prefetch(self, c: Config) -> Iterable[int]:
        """How many bytes ahead the inner loop prefetches packed weights, or 0 for none."""
        return [0, 1024, 4096]

    @knob
    def lookahead(self, c: Config) -> Iterable[int]:
        """1 if the tiles that share a panel of weights prefetch the next into L2, or else 0."""
        return [1, 0]

    def tiles(self, c: Config) -> int:
        batch, _, *size = self.conv.dst.shape
        return batch * prod(ceil_div(length, c.tile) for length in size)

    def points(self, c: Config) -> int:
        axes = zip(self.conv.kernel, self.conv.strides, strict=True)
        return int(prod((c.tile - 1) * stride + taps for taps, stride in axes))

    def default(self) -> Config:
        threads = self.nearest({"threads": max(1, int(self.direct / WORK_PER_THREAD / 2))}).threads
        found = [Config({"unroll": 2, "threads": threads})]
        for name in ("tile", "vectors", "rows", "n_block", "m_block"):
            values = self.knobs[name].values
            found = [Config({**c, name: value}) for c in found for value in values(self, c)]
        return self.nearest(min(found, key=self._cycles))

    def _pays(self) -> bool:
        c = self.default()
        return bool(self._cycles(c) * c.threads < 0.9 * self.direct / 2 / self._at_once)

    def _scratch(self, c: Config, tiles: int) -> int:
        return int(4 * self.points(c) * tiles * (self.channels + c.n_block))

    def _cycles(self, c: Config) -> float:
        """Those of the busiest thread, on a core with two multiply-add units."""
        m, points, tiles = self.machine, self.points(c), self.tiles(c)
        rows, columns = min(c.m_block, tiles), min(c.n_block, self.columns)
        vectors = ceil_div(columns, self.lanes)
        steps = ceil_div(rows, c.rows) * ceil_div(vectors, c.vectors)
        loads = (c.rows + 2 * c.vectors) * steps
        products = points * (self.channels + 4) * (max(rows * vectors / 2, 4 * steps) + loads / 16)
        transforms = points**1.5 * rows * (ceil_div(self.channels, self.lanes) + vectors)
        weights, scratch = 4 * points * self.channels * columns, self._scratch(c, rows)
        in_l3 = 4 * points * self.channels * self.columns <= m.l3 * 3 / 4
        stream = weights / (L3_BYTES_PER_CYCLE if in_l3 else MEMORY_BYTES_PER_CYCLE)
        turns = ceil_div(self.columns, c.n_block) if tiles > c.m_block else 1
        stream *= turns * weights + scratch > m.l2  # A thread takes each block of columns in turn.
        spills = 2 * max(0, scratch - m.l2 / 2) / L3_BYTES_PER_CYCLE
        tasks = ceil_div(tiles, c.m_block) * ceil_div(self.columns, c.n_block)
        task = max(products, stream) + min(products, stream) / 4 + transforms + spills
        return float(ceil_div(tasks, c.threads) * task)
