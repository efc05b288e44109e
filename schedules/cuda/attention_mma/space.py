"""The knobs of attention by `mma.sync`."""

from collections.abc import Iterable

from tilewright.problems import sizes
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cuda.attention_fp8.space import is_fp8
from tilewright.schedules.gpu.online.space import require_dense
from tilewright.schedules.gpu.shape import HALVES
from tilewright.schedules.space import Space, knob
from tilewright.targets.cuda.hardware import BOX_BYTES, SLAB, require_storable
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div, round_up

FRAGMENT = 16
PART = 64
"""The columns of an f32 result whose sums over one step of keys are taken together."""

_MAX_HEAD = 256
_REGISTERS = 192  # for sums and scores
_LEAST_SPLIT_KEYS = 128


class AttentionMmaSpace(Space):
    """Four warps take 16 queries each of a slab of 64 through the keys, `columns` at a time.

    With few queries, the heads that share keys are `packed` into the rows of one tile.
    """

    name = "attention_mma"
    drivers = ("sdpa",)
    version = 2

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        require_storable(problem, machine)
        assert isinstance(problem, AttentionProblem)
        require_dense(problem)
        self.type, types = problem.src.type, {problem.keys.type, problem.values.type}
        if is_fp8(problem):
            self.type = DType.F16
        elif self.type not in (*HALVES, DType.F32) or types != {self.type}:
            raise UnsupportedError("query, key and value must be all f32, bf16, f16 or fp8")
        self.exact = self.type is DType.F32 and problem.attributes.fpmath not in ("tf32", "any")
        samples, heads, queries, head_size = problem.src.shape
        _, shared_heads, self.length, width = problem.values.shape
        if not (problem.operations and head_size and width) or max(head_size, width) > _MAX_HEAD:
            raise UnsupportedError(f"heads must have 1 to {_MAX_HEAD} elements")
        self.head_size, self.width = round_up(head_size, FRAGMENT), round_up(width, FRAGMENT)
        self.packed = queries < SLAB
        self.rows = queries * (heads // shared_heads if self.packed else 1)
        self.batch = samples * heads * queries // self.rows
        self._splits = True
        if self._bytes(SLAB, FRAGMENT, 2) > machine.l1:
            raise UnsupportedError(
                f"heads this wide do not fit the shared memory of {machine.target}"
            )

    def admit(self, ranged: Problem) -> None:
        """The batch and the lengths may be known only at run time."""
        assert isinstance(ranged, AttentionProblem)
        _, heads, queries, head_size = ranged.src.shape
        fixed = heads, ranged.keys.shape[1], head_size, ranged.dst.shape[3]
        if any(isinstance(size, sizes.Size) for size in fixed):
            super().admit(ranged)
        if isinstance(queries, sizes.Size):
            samples, heads, self.rows, _ = self.problem.inputs["query"].shape
            self.packed, self.batch = False, samples * heads
            self._splits = sizes.greatest(queries) <= SLAB  # Scratch memory grows with both.

    @knob
    def slabs(self, config: Config) -> Iterable[int]:
        """The slabs of which a warp takes its rows. They share its loads of keys and values."""
        return [n for n in (1, 2) if n == 1 or (self.rows > SLAB and self._fits(n, n, 32))]

    @knob
    def warpgroups(self, config: Config) -> Iterable[int]:
        """The sets of four warps in a block, which share its copies of keys and values."""
        more = self.rows > config.slabs * SLAB and self._fits(config.slabs, 2 * config.slabs, 32)
        return [1, 2] if more else [1]

    @knob
    def columns(self, config: Config) -> Iterable[int]:
        """The keys in one step of the online softmax."""
        slabs, longest = config.slabs * config.warpgroups, 64 if self.exact else 128
        steps = (n for n in (32, 64, 128) if n <= longest and n < 2 * self.length)
        return [n for n in steps if self._fits(config.slabs, slabs, n)] or [FRAGMENT]

    @knob
    def stages(self, config: Config) -> Iterable[int]:
        """The steps of keys and values that shared memory holds."""
        rows = self.tile_rows(config)
        return [n for n in (2, 3, 4) if self._bytes(rows, config.columns, n) <= self.machine.l1]

    @knob
    def split(self, config: Config) -> Iterable[int]:
        """The blocks that each take a part of one tile's keys, as in flash decoding. A second
        launch merges their results. It pays only while there are too few tiles."""
        most = min(self.length // _LEAST_SPLIT_KEYS, 4 * self.machine.threads // self.tiles(config))
        return [
            n
            for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
            if n == 1 or n <= most * self._splits
        ]

    def tile_rows(self, config: Config) -> int:
        return int(config.slabs * config.warpgroups * SLAB)

    def tiles(self, config: Config) -> int:
        return self.batch * ceil_div(self.rows, self.tile_rows(config))

    def default(self) -> Config:
        """The tallest tile that leaves work for all, with room for two blocks where there is."""
        processors = self.machine.threads
        config = self.nearest({"slabs": 2, "columns": 64})
        if self.tiles(config) < 2 * processors:
            config = self.nearest({"slabs": 1, "columns": 64})
        if 2 * self._bytes(self.tile_rows(config), config.columns, 2) > self.machine.l1:
            config = self.nearest({**config, "columns": 32 if self.type is DType.F32 else 64})
        splits = self.knobs["split"].values(self, config)
        split = max(n for n in splits if n == 1 or int(n) * self.tiles(config) <= 2 * processors)
        return self.nearest({**config, "split": split})

    def _fits(self, own: int, slabs: int, keys: int) -> bool:
        """Whether a warp has registers for its `own` slabs, and the block memory for all."""
        registers = own * (self.width + keys + self.exact * min(PART, self.width)) // 2
        room = self._bytes(slabs * SLAB, keys, 2) <= self.machine.l1
        return room and registers <= _REGISTERS - 2 * FRAGMENT * self.exact

    def _bytes(self, rows: int, keys: int, stages: int) -> int:
        size = self.type.bits // 8
        queries = max(rows * self.head_size * size, rows // FRAGMENT * BOX_BYTES)
        return queries + stages * keys * (self.head_size + self.width) * size
