"""Pipelines of shared-memory stages, which one thread fills and warpgroups drain."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tvm import tirx
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import WARP, WARPGROUP, Grid
from tilewright.dsl.cuda.operands import Operand
from tilewright.dsl.cuda.tma import ALONE, SharedTile
from tilewright.dsl.cuda.wgmma import Descriptor
from tilewright.dsl.expr import Expr
from tilewright.dsl.gpu.statements import Registers, bind, when
from tilewright.dsl.gpu.tiles import TileScheduler
from tilewright.problems.errors import InputError

_SWIZZLE_PERIOD = 1024
_REGISTER_FILE = 65536
_PRODUCER_REGISTERS = 40


class Barriers:
    """mbarriers, each of which flips its phase after `arrivals` and any bytes that it expects."""

    def __init__(self, grid: Grid, count: int, arrivals: int) -> None:
        self._address = grid.shared(8 * count, 8)
        with when(grid.thread < count):
            ptx.run(f"mbarrier.init.shared.b64 [%0], {arrivals}", self[grid.thread])
            ptx.run("fence.mbarrier_init.release.cluster")

    def __getitem__(self, index: Expr) -> Expr:
        return self._address + 8 * index

    def wait(self, index: Expr, phase: Expr) -> None:
        """Until the phase of that parity is over. At first, an odd one is."""
        test = "mbarrier.try_wait.parity.shared.b64 p, [%0], %1"
        ptx.run(f"{{.reg .pred p; AGAIN: {test}; @!p bra AGAIN;}}", self[index], phase)

    def arrive(self, index: Expr) -> None:
        ptx.run("mbarrier.arrive.shared.b64 _, [%0]", self[index])


class PipelineState:
    """A thread's position in a pipeline: a `stage`, and the `phase` of its barrier."""

    def __init__(self, stages: int) -> None:
        self._stages, self._state = stages, Registers(2, "int32", 0)

    @property
    def stage(self) -> Expr:
        """The stage that is next."""
        return self._state[0]

    @property
    def phase(self) -> Expr:
        """The parity of the number of times that the thread has been round the pipeline."""
        return self._state[1]

    def advance(self) -> Expr:
        """Move on by one stage, and return the one that was left."""
        stage = bind(self.stage)
        wraps = bind(stage == self._stages - 1)
        self._state[0] = tirx.Select(wraps, 0, stage + 1)
        self._state[1] = self.phase ^ wraps.astype("int32")
        return stage

    def skip(self, count: Expr) -> None:
        """Move on by `count` stages, which other warpgroups consume."""
        ahead = bind(self.stage + count)
        self._state[0] = ahead % self._stages
        self._state[1] = self.phase ^ ahead // self._stages % 2


class Pipeline:
    """A circular buffer of `stages` of `size` bytes in shared memory, as CUTLASS's
    PipelineTmaAsync.

        producer:  stage = acquire(state, bytes);  start copies to pipeline[stage]
        consumer:  stage = wait(state);  read pipeline[stage];  release(stage)

    The `consumers` warpgroups of each of `blocks` blocks release a stage before it is filled again.
    One lane does so for its warp, unless threads read the stage themselves, `by_thread`.
    """

    def __init__(
        self,
        grid: Grid,
        stages: int,
        size: int,
        consumers: int,
        blocks: int = 1,
        by_thread: bool = False,
    ) -> None:
        if stages < 1:
            raise InputError(f"a pipeline needs at least one stage, not {stages}")
        self._grid, self._blocks, self.stages = grid, blocks, stages
        if blocks > 1:
            grid.missing[self] = "drain() of a pipeline that a cluster shares"
        self._size = -(-size // _SWIZZLE_PERIOD) * _SWIZZLE_PERIOD
        self._start = grid.shared(stages * self._size, _SWIZZLE_PERIOD)
        self._lanes = WARP if by_thread and blocks == 1 else blocks
        self._is_local_too = by_thread and blocks > 1
        self._arrivals = consumers * WARPGROUP // WARP * (self._lanes + WARP * self._is_local_too)

    def _arm(self) -> None:
        """Make the barriers. They go after all tiles, which must be aligned far more."""
        self.full = Barriers(self._grid, self.stages, 1)
        self._empty = Barriers(self._grid, self.stages, self._arrivals)

    def state(self) -> PipelineState:
        """A new position at the first stage. The producer and the consumers each need their own."""
        return PipelineState(self.stages)

    def __getitem__(self, stage: Expr) -> Expr:
        return self._start + stage * self._size

    def acquire(self, state: PipelineState, size: Expr) -> Expr:
        """Wait for the next stage to be free. It is full once `size` bytes reach `full[stage]`."""
        self._require_barriers()
        self._empty.wait(state.stage, state.phase ^ 1)
        ptx.run("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1", self.full[state.stage], size)
        return state.advance()

    def wait(self, state: PipelineState) -> Expr:
        """Wait for the next stage to be full, and return it."""
        self._require_barriers()
        self.full.wait(state.stage, state.phase)
        return state.advance()

    def release(self, stage: Expr) -> None:
        """Tell the producer that this warp has finished with a stage."""
        lane = self._grid.lane
        if self._is_local_too:
            self._empty.arrive(stage)
        with when(lane < self._lanes):
            if self._blocks == 1:
                self._empty.arrive(stage)
            else:
                there = self._grid.in_block(self._empty[stage], lane)
                ptx.run("mbarrier.arrive.shared::cluster.b64 _, [%0]", there)

    def drain(self) -> None:
        """End the consumers' work. A block must outlive the others' releases of its stages."""
        if self._grid.missing.pop(self, None):
            self._grid.sync_cluster(relaxed=True)

    def _require_barriers(self) -> None:
        if not hasattr(self, "full"):
            raise InputError("call init_pipelines() between making a pipeline and using it")


class TmaPipeline(Pipeline):
    """A pipeline whose stage holds a tile of each operand, given with its rows or columns.

        TmaPipeline(grid, {a: 128, b: 256}, stages=4, consumers=2)

    With the scheduler of a cluster as `multicast`, each block loads a part of A and of B for all
    the blocks that share it.
    """

    def __init__(
        self,
        grid: Grid,
        tiles: dict[Operand, int],
        stages: int,
        consumers: int,
        multicast: TileScheduler | None = None,
    ) -> None:
        self._sizes = tiles
        self._multicasts = multicast.multicasts(grid) if multicast else [ALONE] * len(tiles)
        blocks = multicast.down * multicast.across if multicast else 1
        super().__init__(grid, stages, sum(t.nbytes for t in self._tiles(0)), consumers, blocks)

    def load(self, state: PipelineState, *origins: Sequence[Expr]) -> None:
        """Wait for a free stage, and load each tile from its origin, as `Operand.load` does."""
        parts = list(zip(self._sizes.items(), origins, self._multicasts, strict=True))
        sizes = (
            x.arriving(size, at[1], at[3] if len(at) > 3 else None, multicast.count)
            for (x, size), at, multicast in parts
        )
        stage = self.acquire(state, sum(sizes))
        for ((x, _), at, multicast), tile in zip(parts, self._tiles(self[stage]), strict=True):
            x.load(self._grid, tile, at, self.full[stage], multicast)

    def take(self, state: PipelineState, first: Expr = 0) -> tuple[Expr, list[Descriptor]]:
        """Wait for a full stage. Return it and its tiles, the first of them from row `first` on."""
        stage = self.wait(state)
        tiles = enumerate(zip(self._sizes, self._tiles(self[stage]), strict=True))
        return stage, [x.descriptor(tile, 0 if i else first) for i, (x, tile) in tiles]

    def _tiles(self, address: Expr) -> Iterator[SharedTile]:
        for operand, size in self._sizes.items():
            yield (tile := operand.tile(address, size))
            address = address + tile.nbytes


def init_pipelines(grid: Grid, *pipelines: Pipeline) -> None:
    """Set up the pipelines' barriers and sync the cluster. Call it before warps take their
    roles."""
    for pipeline in pipelines:
        pipeline._arm()
    grid.sync()
    if grid.cluster > 1:
        grid.sync_cluster(relaxed=True)
    grid.admit_next()


class WarpSpecialization:
    """Gives the first `consumers` warpgroups of a block one program, and a producer another.

        with roles.producer(): ...     ->  if (warpgroup == consumers) { if (elected) { ... } }
        with roles.consumers(): ...        else { ... }

    `group` is the number of the thread's warpgroup. A producer that has a whole warpgroup hands its
    registers to the consumers.
    """

    def __init__(self, grid: Grid, consumers: int) -> None:
        self._grid, self._consumers = grid, consumers
        if grid.threads - consumers * WARPGROUP not in (WARP, WARPGROUP):
            raise InputError(
                f"{consumers} consumer warpgroups and a producer are "
                f"{self.threads(consumers, False)} or {self.threads(consumers)} threads, "
                f"not {grid.threads}"
            )
        self._trades, self._branches = grid.threads % WARPGROUP == 0 and consumers > 1, ExitStack()
        self.group = bind(grid.warp // (WARPGROUP // WARP))

    @staticmethod
    def threads(consumers: int, trades: bool = True) -> int:
        """The threads of such a block, whose producer has a warpgroup if it `trades` registers."""
        return consumers * WARPGROUP + (WARPGROUP if trades else WARP)

    @contextmanager
    def producer(self, cluster_syncs: int = 0) -> Iterator[None]:
        """The code of the one thread that loads. Its warp then joins so many `cluster_syncs`."""
        self._grid.missing[self] = "consumers(), which must follow producer()"
        self._branches.enter_context(builder.If(self.group == self._consumers))
        with builder.Then():
            if self._trades:
                ptx.run(f"setmaxnreg.dec.sync.aligned.u32 {_PRODUCER_REGISTERS}")
            with when(self._grid.warp == self._consumers * WARPGROUP // WARP), when(ptx.elected()):
                yield
            ptx.sync_warp()
            for _ in range(cluster_syncs):
                self._grid.sync_cluster(relaxed=True)

    @contextmanager
    def consumers(self) -> Iterator[None]:
        """The code of the warpgroups that compute. It must directly follow the producer's."""
        if not self._grid.missing.pop(self, None):
            raise InputError("consumers() must follow producer()")
        with self._branches, builder.Else():
            if self._trades:
                at_launch = _REGISTER_FILE // self._grid.threads // 8 * 8
                spare = (at_launch - _PRODUCER_REGISTERS) // self._consumers
                ptx.run(f"setmaxnreg.inc.sync.aligned.u32 {(at_launch + spare) // 8 * 8}")
            yield


class OrderedBarrier:
    """Lets `groups` warpgroups through a section one after the other, as ping-pong needs."""

    def __init__(self, grid: Grid, groups: int) -> None:
        self._grid, self._groups = grid, groups
        self._barriers = Barriers(grid, groups, WARPGROUP // WARP)
        self._round = Registers(1, "int32", 0)

    @contextmanager
    def turn(self, group: Expr) -> Iterator[None]:
        """Run the body once the warpgroup before this `group` has left it."""
        self._barriers.wait(group, self._round[0] ^ (group == 0).astype("int32"))
        self._round[0] = self._round[0] ^ 1
        yield
        with when(self._grid.lane == 0):
            self._barriers.arrive((group + 1) % self._groups)
