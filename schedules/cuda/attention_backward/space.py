"""The knobs of attention's fused backward pass."""

from collections.abc import Iterable

from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.gradient import Gradient
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.gpu.shape import HALVES
from tilewright.schedules.space import Space, knob
from tilewright.targets.cuda.hardware import BARRIER_BYTES, BOX_BYTES, LINE, SLAB, require_hopper
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div, round_up

PART = 128
"""The columns of a head whose sums a launch keeps in registers."""

_MAX_HEAD = 256
_REGISTERS = 192  # for two sums, the scores and their gradient
_STATISTICS_BYTES = 2048
# What they cost, in steps: a tile's start and end, the launches that add parts, and a partial tile.
_TILE_STEPS, _ADDING_STEPS, _PARTIAL_STEPS = 3, 4, 0.08


class AttentionBackwardSpace(Space):
    """Each of a block's warpgroups holds 64 queries or keys, while the others stream by."""

    name = "attention_backward"
    drivers = ("backward.sdpa",)
    version = 2

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        require_hopper(problem, machine)
        assert isinstance(problem, Gradient) and isinstance(problem.forward, AttentionProblem)
        self.forward = p = problem.forward
        self.type = p.src.type
        if self.type not in HALVES or {p.keys.type, p.values.type, p.dst.type} != {self.type}:
            raise UnsupportedError("query, key, value and dst must be all bf16 or all f16")
        samples, heads, self.queries, head_size = p.src.shape
        _, shared_heads, self.keys, width = p.values.shape
        if not all(spec.span for spec in problem.inputs.values()):
            raise UnsupportedError("backward attention takes no empty tensors")
        if max(head_size, width) > _MAX_HEAD:
            raise UnsupportedError(f"heads must have 1 to {_MAX_HEAD} elements")
        self.head_size, self.width = round_up(head_size, 16), round_up(width, 16)
        self.heads, self.shared_heads = samples * heads, samples * shared_heads

    @knob
    def warpgroups(self, config: Config) -> Iterable[int]:
        """The consumer warpgroups of a block. With two, one's softmax runs during the other's
        products, and they share what streams by."""
        return [n for n in (1, 2) if n == 1 or self._room(n) >= 2 * self._stage_bytes(SLAB)]

    @knob
    def key_step(self, config: Config) -> Iterable[int]:
        """The keys in one step towards the gradient of queries."""
        return self._steps(config, 2 * min(PART, self.head_size), self.keys)

    @knob
    def query_step(self, config: Config) -> Iterable[int]:
        """The queries in one step towards the gradients of keys and values."""
        return self._steps(config, min(PART, self.head_size) + min(PART, self.width), self.queries)

    @knob
    def stages(self, config: Config) -> Iterable[int]:
        """The depth of the pipeline of what streams by. Any room that it leaves holds the next
        tile's own rows."""
        step = max(config.key_step, config.query_step)
        return range(2, min(4, self._room(config.warpgroups) // self._stage_bytes(step)) + 1)

    @knob
    def split(self, config: Config) -> Iterable[int]:
        """The blocks that share the queries of one tile of keys. Later launches add up their sums.
        It pays where tiles of keys are too few, as when many heads share them."""
        most = min(
            ceil_div(self.queries, config.query_step),
            4 * self.machine.threads // self._key_tiles(config),
        )
        return [n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if n == 1 or n <= most]

    def tile_stages(self, config: Config) -> int:
        """Two, if there is room to fetch the next tile's own rows early."""
        step = max(config.key_step, config.query_step)
        spare = self._room(config.warpgroups) - config.stages * self._stage_bytes(step)
        return 1 + int(spare >= self._pair_bytes(config.warpgroups * SLAB))

    def default(self) -> Config:
        tiles = self.heads * ceil_div(self.queries, 2 * SLAB)
        few = 2 * tiles <= self.machine.threads or max(self.queries, self.keys) <= SLAB
        plain = not (self.forward.mask_type or self.forward.attributes.dropout)
        step = 128 if plain else 64
        config = self.nearest(
            {"warpgroups": 1 if few else 2, "key_step": step, "query_step": step, "stages": 3}
        )
        splits = (
            self.nearest({**config, "split": n}) for n in self.knobs["split"].values(self, config)
        )
        return min(splits, key=self._key_steps)

    def _key_tiles(self, config: Config) -> int:
        return self.shared_heads * ceil_div(self.keys, config.warpgroups * SLAB)

    def _key_steps(self, config: Config) -> float:
        """About the time, in steps, of the gradients of keys and values."""
        tiles = self._key_tiles(config) * config.split
        pairs = 1 + self.forward.mask.startswith("causal")  # Two tiles then take one's steps.
        steps = (
            ceil_div(self.queries, config.query_step * config.split)
            * self.heads
            // self.shared_heads
        )
        adding = (_ADDING_STEPS + tiles * _PARTIAL_STEPS) * (config.split > 1)
        return float(ceil_div(tiles, pairs * self.machine.threads) * (steps + _TILE_STEPS) + adding)

    def _steps(self, config: Config, sums: int, length: int) -> list[int]:
        """They divide a tile, so that a step reads only statistics that a tile has written."""
        return [
            n
            for n in (32, 64, 128)
            if n <= config.warpgroups * SLAB
            and sums // 2 + n <= _REGISTERS
            and n < 2 * max(32, length)
            if 2 * self._stage_bytes(n) <= self._room(config.warpgroups)
        ]

    def _pair_bytes(self, rows: int) -> int:
        """Whichever of rows and head lies contiguous is rounded up to whole lines."""
        return (
            2
            * round_up(rows, LINE // 2)
            * sum(round_up(n, LINE // 2) for n in (self.head_size, self.width))
        )

    def _stage_bytes(self, rows: int) -> int:
        return self._pair_bytes(rows) + _STATISTICS_BYTES

    def _room(self, warpgroups: int) -> int:
        """For the pipeline, beside a tile's own rows and the buffers of two outputs."""
        own = self._pair_bytes(warpgroups * SLAB) + 2 * 4 * warpgroups * BOX_BYTES
        return self.machine.l1 - BARRIER_BYTES - own
