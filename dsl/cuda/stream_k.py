"""Stream-K: every block takes an equal share of all the tiles' steps, so no wave is part empty."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import WARP, Grid
from tilewright.dsl.expr import Expr, compute, type_of
from tilewright.dsl.gpu.grid import Grid as AnyGrid
from tilewright.dsl.gpu.loops import Loops
from tilewright.dsl.gpu.statements import Registers, bind, loop, select, when
from tilewright.dsl.gpu.tiles import TileOrigin, TileScheduler
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import greatest, larger, smaller
from tilewright.problems.tensor import TensorSpec

_WORDS_IN_FLIGHT = 32


class StreamKScheduler(TileScheduler):
    """A `TileScheduler` whose clusters cut the last one or two waves of tiles anywhere along K.

        tiles.reserve(loops, clusters, threads)
        with tiles.each(grid) as at:
            sum the steps of tiles.k_range(grid)
            with when(tiles.fix_up(grid, accumulators)): store them

    The cluster that has a tile's last step adds the others' sums to its own, always in one order.
    Those have lower numbers and store their sums before all else, so its wait always ends.
    """

    def reserve(self, loops: Loops[Grid], clusters: int, threads: int) -> None:
        """Before the launch, make room for the sums of `threads` in each block of at most so many
        `clusters`, and add a launch that clears the flags which announce them."""
        if self.split * self.parts > 1 or self.depth:
            raise InputError("stream-K takes no split, parts or depth")
        self._tiles, self._threads = super().blocks // self.cluster, threads
        self._clusters = min(clusters, greatest(self._tiles * self.k_tiles))
        self._cut = smaller(self._tiles, self._tiles % self._clusters + self._clusters)
        steps, blocks = self._cut * self.k_tiles, self._clusters * self.cluster
        self._share, self._longer = steps // self._clusters, steps % self._clusters
        sums = TensorSpec.plain((blocks, self.rows, self.columns), DType.S32)
        flags = TensorSpec.plain((blocks * threads // WARP,), DType.S32)
        self._sums, self._flags = loops.allocate(sums), loops.allocate(flags)
        zeros = compute(flags.shape, lambda _: tirx.const(0, "int32"), "flags")
        loops.store_elements(zeros, self._flags)

    @property
    def blocks(self) -> int:
        """The number of blocks to launch."""
        if not hasattr(self, "_clusters"):
            raise InputError("call reserve() of a StreamKScheduler before launching it")
        return smaller(self._clusters, self._tiles * self.k_tiles) * self.cluster

    @contextmanager
    def each(self, grid: AnyGrid, first: Expr = 0, every: int = 1) -> Iterator[TileOrigin]:
        """Run the body for each tile that this block has steps of: those that are cut, from the
        last to the first, and then whole ones."""
        if (grid.cluster, grid.blocks, grid.persistent, every) != (self.cluster, self.blocks, 0, 1):
            raise InputError(f"stream-K needs launch({self.blocks}, ..., cluster={self.cluster})")
        own, steps = bind(grid.block // self.cluster), self.k_tiles
        begin, end = bind(self._start(own)), bind(self._start(own + 1))
        top = bind((end - 1) // steps)
        pieces = bind(top - begin // steps + 1)
        with loop(0, pieces + (self._tiles - self._cut) // self._clusters) as turn:
            is_cut, whole = turn < pieces, self._cut + (turn - pieces) * self._clusters + own
            self._patch = bind(select(is_cut, top - turn, whole))
            self._range = (
                bind(select(is_cut, tirx.max(begin - self._patch * steps, 0), 0)),
                bind(select(is_cut, tirx.min(end - self._patch * steps, steps), steps)),
            )
            yield self._origin(grid, self._patch)

    def k_range(self, grid: AnyGrid) -> tuple[Expr, Expr]:
        """Within `each`, this block's first step of the tile, and the one after its last."""
        return self._range

    def fix_up(self, grid: Grid, accumulators: Sequence[Registers]) -> Expr:
        """Hand the sums on, or add those that others handed on. Returns whether they are whole."""
        (first, last), own = self._range, grid.block // self.cluster
        sums = [(acc, i) for acc in accumulators for i in range(0, len(acc), 4)]

        def address(block: Expr, vector: int) -> Expr:
            start = bind(block * (self.rows * self.columns) + grid.thread * 4)
            return grid.address(self._sums, start + vector * 4 * self._threads, "uint32")

        def flag(block: Expr) -> Expr:
            return grid.address(self._flags, block * (self._threads // WARP) + grid.warp, "uint32")

        with when(last < self.k_tiles):
            for vector, (acc, i) in enumerate(sums):
                grid.store("global", address(grid.block, vector), [acc[i + j] for j in range(4)])
            ptx.sync_warp()
            with when(grid.lane == 0):
                ptx.run("st.release.gpu.global.b32 [%0], 1", flag(grid.block))
        is_whole = bind(last == self.k_tiles)
        others = self._owner(self._patch * self.k_tiles), own
        with when(tirx.all(is_whole, first > 0)), loop(*others) as other:
            block = bind(other * self.cluster + grid.block % self.cluster)
            test = "ld.acquire.gpu.global.b32 r, [%0]; setp.eq.b32 p, r, 0"
            ptx.run(f"{{.reg .pred p; .reg .b32 r; AGAIN: {test}; @p bra AGAIN;}}", flag(block))
            for start in range(0, len(sums), _WORDS_IN_FLIGHT // 4):
                some = list(enumerate(sums))[start : start + _WORDS_IN_FLIGHT // 4]
                type = type_of(accumulators[0][0])
                loaded = [grid.load("global", address(block, v), 4, type) for v, _ in some]
                for words, (_, (acc, i)) in zip(loaded, some, strict=True):
                    for j in range(4):
                        acc[i + j] += words[j]
        return is_whole

    def _start(self, cluster: Expr) -> Expr:
        """Its first step, among those of all the tiles. The first few have one step more."""
        return cluster * self._share + tirx.min(cluster, self._longer)

    def _owner(self, step: Expr) -> Expr:
        return tirx.max(step // (self._share + 1), (step - self._longer) // larger(self._share, 1))
