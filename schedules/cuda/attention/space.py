"""The knobs of the attention schedule."""

from collections.abc import Iterable
from copy import copy
from typing import Any

from tilewright.problems.drivers.sdpa import CHANNELS, AttentionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.shape import HALVES
from tilewright.schedules.space import Space, knob
from tilewright.targets.cuda.hardware import (
    BARRIER_BYTES,
    BOX_BYTES,
    LINE,
    SLAB,
    owners,
    require_hopper,
    usable_processors,
)
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

_MAX_HEAD = 256
_NARROW = (DType.S8, DType.F8_E4M3, DType.F8_E5M2)
_STEP_KEYS = 24  # A step costs about this many keys more than it holds.
# Registers that a thread can spare for scores, probabilities and sums, by the block's warpgroups.
_REGISTERS = {1: 208, 2: 196, 3: 120}


class CudaAttentionSpace(Space):
    """Each of a block's warpgroups takes 64 queries through the keys, `columns` of them at a time.

    With few queries, the heads that share keys are `packed` into the rows of one tile.
    They always are where operands are loaded `by_token`: for caches and packed batches.
    """

    name = "attention"
    drivers = ("sdpa",)
    version = 4

    def __init__(self, problem: Any, machine: Machine) -> None:
        super().__init__(problem, machine)
        require_hopper(problem, machine)
        self.type, stored = problem.src.type, {problem.keys.type, problem.values.type}
        self.is_narrow = stored <= set(_NARROW)
        if self.type not in HALVES or not (self.is_narrow or stored == {self.type}):
            raise UnsupportedError(
                "the query must be bf16 or f16, and keys and values alike or 8-bit"
            )
        quantized = problem.attributes.scales or problem.attributes.zero_points
        if quantized and not (self.is_narrow and problem.scales_whole_heads):
            raise UnsupportedError("wgmma takes only 8-bit keys with scales for whole heads")
        self.by_token = problem.by_sequence or self.is_narrow
        if self.by_token:
            _require_tokens(problem)
        elif problem.variable_keys and (problem.mask_type or not _has_lines_of_keys(problem)):
            raise UnsupportedError("a key length needs contiguous heads of whole vectors, no mask")
        samples, heads, queries, head_size = problem.src.shape
        (_, shared_heads, _, width), self.length = problem.values.shape, problem.capacity
        if not (problem.operations and head_size and width) or max(head_size, width) > _MAX_HEAD:
            raise UnsupportedError(f"heads must have 1 to {_MAX_HEAD} elements")
        self.head_size, self.width = ceil_div(head_size, 16) * 16, ceil_div(width, 8) * 8
        # Narrow sums gain nothing by it, and what multiplies probabilities needs their headroom.
        self.rescales_lazily = width > SLAB and not (self.is_narrow or problem.attributes.dropout)
        self.packed = queries < SLAB
        self.rows = queries * (heads // shared_heads if self.packed else 1)
        self.batch = samples * heads * queries // self.rows
        self.group, self.is_mixed = heads // shared_heads, problem.sequences.packed
        if self.by_token:
            count = problem.sequences.count
            self.batch = count * shared_heads
            self.rows = ceil_div(queries, count if self.is_mixed else 1) * self.group
            self.length = ceil_div(self.length, count if problem.sequences.keys == "packed" else 1)
            self.rows = max(self.rows, 2 * SLAB) if self.decoding() else self.rows

    def admit(self, ranged: Problem) -> None:
        self.version += 1
        if self.by_token:
            _require_tokens(ranged)
        elif "key_length" in ranged.inputs and not _has_lines_of_keys(ranged):
            super().admit(ranged)

    def decoding(self) -> "CudaAttentionSpace | None":
        """The space for those sequences of a packed batch that have a cache and few queries."""
        if not self.is_mixed or "key_offsets" in self.problem.inputs:
            return None
        short = copy(self)
        short.rows, short.is_mixed = self.group, False
        return short

    @knob
    def warpgroups(self, config: Config) -> Iterable[Value]:
        """The consumer warpgroups of a block. Each takes 64 queries, and all share the loads of
        keys and values."""
        most = ceil_div(self.rows, SLAB)
        return [n for n in _REGISTERS if n <= most and self._registers(64) <= _REGISTERS[n]]

    @knob
    def columns(self, config: Config) -> Iterable[Value]:
        """The keys in one step of the online softmax. More of them spread the cost of a step,
        and take more registers and shared memory."""
        return [
            n
            for n in (64, 80, 96, 128, 160, 176, 192)
            if self._registers(n) <= _REGISTERS[config.warpgroups]
            and (n in (64, 128) or not self.is_narrow)
            and (n == 64 or (n <= self.length and self._most_stages(config, n) >= 2))
        ]

    @knob
    def split(self, config: Config) -> Iterable[Value]:
        """The blocks of a cluster that each take a part of one tile's keys, as in flash
        decoding. It pays only while there are too few tiles for the multiprocessors."""
        most = min(
            ceil_div(self.length, config.columns), 2 * self.machine.threads // self.tiles(config)
        )
        room = 2 * self._tile_bytes(config.columns, self.head_size)
        room = 2 * self._stage_bytes(config.columns) if self.is_narrow else room
        sums = 4 * config.warpgroups * SLAB * self.width
        fitting = (
            n for n in range(2, min(8, most) + 1) if sums * n // owners(self.width, n) <= room
        )
        return [1, *(fitting if config.warpgroups == 1 and not self.is_mixed else ())]

    @knob
    def stages(self, config: Config) -> Iterable[Value]:
        """The depth of the pipeline of keys in shared memory, and of that of values."""
        return range(2, max(2, min(4, self._most_stages(config, config.columns))) + 1)

    @knob
    def team(self, config: Config) -> Iterable[Value]:
        """With `pingpong`, warpgroups take turns at the tensor cores, so that one's softmax runs
        during another's products. With `free`, they run in any order."""
        return ["pingpong", "free"] if config.warpgroups > 1 and not self.is_narrow else ["free"]

    @property
    def variant(self) -> object:
        """Parts of a range share their code only if their heads are packed alike."""
        return self.packed

    def smaller_splits(self, config: Config) -> list[int]:
        """The config's, and those that serve the calls of a range that have ever more tiles."""
        legal = self.split.values(self, config)
        return [config.split, *(n for n in (3, 2, 1) if n < config.split and n in legal)]

    def tiles(self, config: Config) -> int:
        return int(self.batch * ceil_div(self.rows, config.warpgroups * SLAB))

    def last_heads(self, config: Config) -> int:
        """So many heads have four tiles for each multiprocessor."""
        height = ceil_div(self.rows, config.warpgroups * SLAB)
        return int(min(self.batch, ceil_div(4 * self.machine.threads, height)))

    def query_stages(self, config: Config) -> int:
        """Two, if there is room to fetch the next tile's queries early."""
        size = self._tile_bytes(config.warpgroups * SLAB, self.head_size)
        return 2 if config.split == 1 and self._spare(config) >= size else 1

    def buffers(self, config: Config) -> int:
        """Staging buffers for each warp's output."""
        extra = (self.query_stages(config) - 1) * self._tile_bytes(
            config.warpgroups * SLAB, self.head_size
        )
        return 1 + int(self._spare(config) - extra >= 4 * config.warpgroups * BOX_BYTES)

    def default(self) -> Config:
        """As many keys at a time as there is room for, short of padding the last block much."""
        config = self.nearest({"warpgroups": 2})
        if 2 * self.tiles(config) <= self.machine.threads:
            config = self.nearest({"warpgroups": 1})
        sizes = (128,) if config.warpgroups == 1 else (176, 128, 64)
        sizes = sizes[-2:] if "mask" in self.problem.inputs else sizes  # It needs registers too.
        sizes = (64,) if self.problem.attributes.dropout else sizes
        seen = self._keys_seen(config.warpgroups * SLAB)
        columns = min(sizes, key=lambda n: sum(ceil_div(x, n) for x in seen) * (n + _STEP_KEYS))
        tiles = self.tiles(config)
        split = max(
            n for n in range(1, 9) if n == 1 or tiles * n <= usable_processors(self.machine, n)
        )
        return self.nearest({**config, "columns": columns, "split": split, "stages": 4})

    def _keys_seen(self, rows: int) -> list[int]:
        """By each of a head's tiles, or by one if they all see as many."""
        if self.packed or self.by_token or not self.problem.mask.startswith("causal"):
            return [self.length]
        offset = self.length - self.rows if self.problem.mask == "causal_bottom_right" else 0
        ends = range(rows + offset, self.rows + rows + offset, rows)
        return [min(max(end, 1), self.length) for end in ends]

    def _registers(self, keys: int) -> int:
        return keys // 2 + keys // 4 + self.width // 2

    def _tile_bytes(self, positions: int, head: int) -> int:
        """Whichever of the two lies contiguous is rounded up to whole lines."""
        if self.problem.inputs["key"].order[-1] == 3 or self.problem.inputs["value"].order[-1] == 2:
            positions = ceil_div(2 * positions, LINE) * LINE // 2
        return positions * ceil_div(2 * head, LINE) * LINE

    def _stage_bytes(self, keys: int, widened: bool = False) -> int:
        share = 2 if self.is_narrow and not widened else 1
        return sum(self._tile_bytes(keys, n // share) for n in (self.head_size, self.width))

    def _room(self, config: Config, keys: int) -> int:
        """For the pipelines, beside the queries, the output's buffers and a split's maxima,
        and any keys and values that have been widened, with their scales."""
        queries = self._tile_bytes(config.warpgroups * SLAB, self.head_size)
        other = 4 * config.warpgroups * BOX_BYTES + (8 * 2048 if config.warpgroups == 1 else 0)
        other += self._stage_bytes(keys, widened=True) + 8 * keys + 1024 if self.is_narrow else 0
        return int(self.machine.l1 - BARRIER_BYTES - queries - other)

    def _most_stages(self, config: Config, keys: int) -> int:
        return self._room(config, keys) // self._stage_bytes(keys)

    def _spare(self, config: Config) -> int:
        return int(
            self._room(config, keys := config.columns) - config.stages * self._stage_bytes(keys)
        )


def _require_tokens(problem: Problem) -> None:
    assert isinstance(problem, AttentionProblem)
    for name, channel in {"query": 3, **CHANNELS}.items():
        spec = problem.inputs[name]
        dims = enumerate(zip(spec.shape, spec.layout.strides, strict=True))
        others = [stride for dim, (size, stride) in dims if dim != channel and size != 1]
        is_aligned = not any(stride * spec.type.bits % 128 for stride in others)
        if spec.layout.blocks or spec.layout.strides[channel] != 1 or not is_aligned:
            raise UnsupportedError(f"TMA needs each head of {name} to be whole vectors in a row")
    if problem.sequences.pages is not None and problem.keys.shape[3] % 8:
        raise UnsupportedError("TMA needs pages of a multiple of 8 keys")
    if problem.src.shape[1] > SLAB * problem.keys.shape[1] or problem.attributes.dropout:
        raise UnsupportedError(f"at most {SLAB} heads may share a cache, which takes no dropout")


def _has_lines_of_keys(problem: Any) -> bool:
    """Whether TMA can start reading keys and values at any position."""
    return all(
        not spec.layout.blocks
        and spec.layout.strides[head] == 1 not in spec.shape[2:]
        and all(stride % 8 == 0 for dim, stride in enumerate(spec.layout.strides) if dim != head)
        for spec, head in ((problem.keys, 2), (problem.values, 3))
    )
