"""A ring of shared-memory stages that one thread fills and whole warps drain."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.ir import WARP, WARPGROUP, Registers, either, let, when
from tilewright.dsl.expr import Expr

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
    """A thread's position in a ring."""

    def __init__(self, stages: int) -> None:
        self._stages, self._state = stages, Registers(2, "int32", 0)

    @property
    def stage(self) -> Expr:
        return self._state[0]

    @property
    def phase(self) -> Expr:
        return self._state[1]

    def advance(self) -> Expr:
        """Move on, and give the stage that is left."""
        stage = let(self.stage)
        wraps = let(stage == self._stages - 1)
        self._state[0] = tirx.Select(wraps, 0, stage + 1)
        self._state[1] = self.phase ^ wraps.astype("int32")
        return stage

    def skip(self, count: Expr) -> None:
        ahead = let(self.stage + count)
        self._state[0] = ahead % self._stages
        self._state[1] = self.phase ^ ahead // self._stages % 2


class Pipeline:
    """`readers` warpgroups of each of `blocks` blocks release a stage before it is filled again.

    A lane does so for its warp, unless threads read the stage themselves: then it is `by_thread`.
    Call `start` between making rings and using them. Each role has a cursor of its own.
    """

    def __init__(
        self,
        grid: Grid,
        stages: int,
        size: int,
        readers: int,
        blocks: int = 1,
        by_thread: bool = False,
    ) -> None:
        self._grid, self._blocks, self.stages = grid, blocks, stages
        self._size = -(-size // _SWIZZLE_PERIOD) * _SWIZZLE_PERIOD
        self.address = grid.shared(stages * self._size, _SWIZZLE_PERIOD)
        self._lanes = WARP if by_thread else blocks
        self._arrivals = readers * WARPGROUP // WARP * self._lanes

    def arm(self) -> None:
        """Make the barriers. They go after all tiles, which must be aligned far more."""
        self.full = Barriers(self._grid, self.stages, 1)
        self._empty = Barriers(self._grid, self.stages, self._arrivals)

    def cursor(self) -> PipelineState:
        return PipelineState(self.stages)

    def __getitem__(self, stage: Expr) -> Expr:
        return self.address + stage * self._size

    def acquire(self, cursor: PipelineState, size: Expr) -> Expr:
        """The next stage, once it is free, set to be full when `size` bytes have come."""
        self._empty.wait(cursor.stage, cursor.phase ^ 1)
        ptx.run("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1", self.full[cursor.stage], size)
        return cursor.advance()

    def take(self, cursor: PipelineState) -> Expr:
        """The next stage, once it is full."""
        self.full.wait(cursor.stage, cursor.phase)
        return cursor.advance()

    def release(self, stage: Expr) -> None:
        """This warp has done with a stage."""
        lane = self._grid.lane
        with when(lane < self._lanes):
            if self._blocks == 1:
                self._empty.arrive(stage)
            else:
                there = ptx.in_block(self._empty[stage], lane)
                ptx.run("mbarrier.arrive.shared::cluster.b64 _, [%0]", there)


def start(grid: Grid, *rings: Pipeline) -> None:
    """Set up the rings' barriers, once all other shared memory has been taken."""
    for ring in rings:
        ring.arm()
    ptx.sync_block()
    if grid.cluster > 1:
        ptx.sync_cluster(relaxed=True)
    grid.admit_next()


class WarpSpecialization:
    """The first `consumers` warpgroups compute; one thread of the warp after them loads.

    If the producer has a whole warpgroup, that hands its registers to the consumers.
    """

    def __init__(self, grid: Grid, consumers: int) -> None:
        self._grid, self._consumers = grid, consumers
        self._trades = grid.threads % WARPGROUP == 0
        self.group = let(grid.warp // (WARPGROUP // WARP))

    @staticmethod
    def threads(consumers: int, trades: bool) -> int:
        return consumers * WARPGROUP + (WARPGROUP if trades else WARP)

    @contextmanager
    def split(self) -> Iterator[None]:
        """Holds one `with producer()` and then one `with consumers()`."""
        with either(self.group == self._consumers) as self._branches:
            yield

    @contextmanager
    def producer(self, cluster_syncs: int = 0) -> Iterator[None]:
        """`cluster_syncs` is how often the consumers will wait for the whole cluster."""
        with self._branches[0]:
            if self._trades:
                ptx.run(f"setmaxnreg.dec.sync.aligned.u32 {_PRODUCER_REGISTERS}")
            with when(self._grid.warp == self._consumers * WARPGROUP // WARP), when(ptx.elected()):
                yield
            ptx.sync_warp()
            for _ in range(cluster_syncs):
                ptx.sync_cluster(relaxed=True)

    @contextmanager
    def consumers(self) -> Iterator[None]:
        with self._branches[1]:
            if self._trades:
                at_launch = _REGISTER_FILE // self._grid.threads // 8 * 8
                spare = (at_launch - _PRODUCER_REGISTERS) // self._consumers
                ptx.run(f"setmaxnreg.inc.sync.aligned.u32 {(at_launch + spare) // 8 * 8}")
            yield


class OrderedBarrier:
    """Lets warpgroups through a section one after the other, in a circle."""

    def __init__(self, grid: Grid, groups: int) -> None:
        self._grid, self._groups = grid, groups
        self._barriers = Barriers(grid, groups, WARPGROUP // WARP)
        self._round = Registers(1, "int32", 0)

    @contextmanager
    def turn(self, group: Expr) -> Iterator[None]:
        self._barriers.wait(group, self._round[0] ^ (group == 0).astype("int32"))
        self._round[0] = self._round[0] ^ 1
        yield
        with when(self._grid.lane == 0):
            self._barriers.arrive((group + 1) % self._groups)
