"""The knobs of the attention schedule."""

from collections.abc import Iterable
from copy import copy

from tilewright.problems import sizes
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu.gemm.space import MOST_ROWS, WORK_PER_THREAD
from tilewright.schedules.cpu.sharing import DivisibleSpace, Tasks, evenly_shared, lengths
from tilewright.schedules.space import knob
from tilewright.targets.instructions import F32, HALF_TYPES, MMAS, holds
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import (
    MANY_THREADS,
    ceil_div,
    even_blocks,
    from_both_ends,
    round_up,
    thread_counts,
)

MOST_TASK_ROWS, MOST_BLOCK_KEYS = 1024, 1024
"""With the head's size, these bound a thread's scratch memory, whatever the sequence's length."""
_SHARED_APPEND = 1 << 14
"""The elements of new keys and values beyond which threads share their append."""


class AttentionSpace(DivisibleSpace):
    name = "attention"
    drivers = ("sdpa",)
    version = 4

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, AttentionProblem)
        specs = {**problem.inputs, **problem.outputs}
        if any(0 in spec.shape for spec in specs.values()):
            raise UnsupportedError("attention over an empty dimension is not supported")
        if any(spec.type is DType.F64 for spec in specs.values()):
            raise UnsupportedError("attention in f64 is not supported")
        samples, heads, queries, self.width = specs["dst"].shape
        (_, sets, self.head_size, _), self.keys = specs["key"].shape, problem.capacity
        self.group, self.sequences = heads // sets, problem.sequences
        self.new_elements = sum(spec.span for spec in problem.new)
        self.varies = problem.by_sequence or problem.variable_keys
        self.hoists_scales = problem.scales_whole_heads
        self.sets, self.all_rows = samples * sets, queries * heads // sets
        self.lanes = machine.target.lanes
        self.useful_threads = problem.operations / 2 / self.lanes / WORK_PER_THREAD
        self.causal = problem.mask.startswith("causal")
        self.version += machine.threads >= MANY_THREADS
        self.has_bytes = self.hoists_scales and problem.src.type is problem.keys.type is DType.S8
        self.version += 2 * self.has_bytes  # Their product was once in f32.

    def admit(self, ranged: Problem) -> None:
        """Blocks shrink to fit each call. So they are chosen for long sequences, which lets most
        parts of a range have the same code."""
        assert isinstance(ranged, AttentionProblem)
        queries, keys = ranged.outputs["dst"].shape[2], ranged.capacity
        self.varies, self.keys = True, min(sizes.greatest(keys), 3 * MOST_BLOCK_KEYS)
        if self.sequences.packed or (self.group < self.all_rows > MOST_ROWS // 2):
            self.all_rows = self.group * min(sizes.greatest(queries), MOST_TASK_ROWS)

    @knob
    def dot(self, c: Config) -> Iterable[str]:
        """The MMA instruction of both products. Those for 16 bits need a query of their type, and
        keys and values that it holds exactly, at most scaled. Everything else takes `fma`."""
        inputs = self.problem.inputs
        query = inputs["query"].type
        exact = all(holds(query, inputs[name].type) for name in ("key", "value"))
        plain = not any(name.endswith(("_scales", "_zero_points")) for name in inputs)
        narrow = query if exact and (plain or self.hoists_scales) else None
        typed = (mma for mma in MMAS.values() if HALF_TYPES.get(mma.a, mma.a) in (narrow, F32))
        usable = (mma for mma in typed if self.all_rows >= MOST_ROWS or not mma.uses_tiles)
        return [next(mma.name for mma in usable if mma.runs_on(self.machine.target))]

    @knob
    def key_vectors(self, c: Config) -> Iterable[int]:
        """The width, in vectors of keys, of the register tile that computes the logits."""
        return range(1, min(self._widest(c), ceil_div(self.keys, self.lanes)) + 1)

    @knob
    def value_vectors(self, c: Config) -> Iterable[int]:
        """The width, in vectors of channels, of the register tile that sums the values."""
        return range(1, min(self._widest(c), ceil_div(self.width, self.lanes)) + 1)

    @knob
    def rows(self, c: Config) -> Iterable[int]:
        """The queries in a strip, which is the height of both register tiles."""
        mma, vectors = MMAS[c.dot], max(c.key_vectors, c.value_vectors)
        if mma.has_tile_registers:
            return [16, 32] if self.all_rows > 16 else [16]
        most = min(mma.most_rows(vectors, self.machine.target), MOST_ROWS, self.all_rows)
        least = most if most == self.all_rows else most - most // 3
        return range(round_up(least, mma.m), most + 1, mma.m)

    @knob
    def k_block(self, c: Config) -> Iterable[int]:
        """The keys in a block. The row max and the sums are rescaled once for each block, and
        a strip's logits for one block should fit in L1."""
        odd = c.key_vectors % 2 and MMAS[c.dot].has_tile_registers
        step = c.key_vectors * self.lanes * (2 if odd else 1)
        blocks = even_blocks(self.keys, step)
        return [size for size in blocks if 64 <= size <= MOST_BLOCK_KEYS] or blocks[:1]

    @knob
    def threads(self, c: Config) -> Iterable[int]:
        """The threads that share the tasks."""
        return thread_counts(self.machine.threads, self.useful_threads)

    @knob
    def m_block(self, c: Config) -> Iterable[int]:
        """The queries in a task. They share the cost of packing each block of keys and values,
        and their sums should fit in L2."""
        fit = [n for n in even_blocks(self.all_rows, c.rows, c.threads) if n <= MOST_TASK_ROWS]
        return [size for size in fit if size >= 32] or fit[:1]

    @knob
    def splits(self, c: Config) -> Iterable[int]:
        """How many tasks share the keys of one block of queries, where queries alone would leave
        threads idle. A second parallel region then merges their results."""
        tasks, blocks = self._tasks(c), ceil_div(self.keys, c.k_block)
        if tasks >= 4 * c.threads or tasks % c.threads == 0 or self.sequences.packed:
            return [1]
        return sorted({min(blocks, n) for n in (1, 2, ceil_div(c.threads, tasks), c.threads)})

    @knob
    def prefetch(self, c: Config) -> Iterable[int]:
        """How many keys ahead to prefetch keys and values, or 0 for none. It applies to a task of
        one strip, which reads them in place."""
        return [0, 16, 32, 64] if c.m_block == c.rows else [0]

    def default(self) -> Config:
        if self.varies:
            return self.usual_config()
        return evenly_shared(self, AttentionSpace.usual_config, ["rows"], ["m_block", "splits"])

    def tasks(self, c: Config) -> Tasks:
        """Under a causal mask, a block's work grows with the keys that its middle row sees."""
        work: list[float] = [*lengths(self.all_rows, c.m_block)]
        if self.causal:
            hidden = max(0, self.keys - self.all_rows // self.group)
            seen = (hidden + (i * c.m_block + n / 2) / self.group for i, n in enumerate(work))
            work = [
                n * (min(keys, self.keys) + self.lanes) for n, keys in zip(work, seen, strict=True)
            ]
        order = (from_both_ends(i, len(work)) for i in range(len(work)))
        keys = lengths(self.keys, ceil_div(ceil_div(self.keys, c.k_block), c.splits) * c.k_block)
        return Tasks(
            [[1] * self.sets, [work[i] for i in order], (keys + [0] * c.splits)[: c.splits]]
        )

    def tile_cost(self, c: Config) -> float:
        return float(1 + 1 / c.rows)

    def overhead(self, c: Config) -> float:
        """Packing, state beyond L2, and merging."""
        spilled = 4 * c.m_block * (self.width + self.head_size) > self.machine.l2 / 2
        return float(1 + (16 / c.m_block + 0.03 * spilled + 0.01 * c.splits))

    def usual_config(self) -> Config:
        few = self.all_rows <= MOST_ROWS
        widest = 4 if self.machine.target.registers > 16 else 2
        vectors = ceil_div(self.width, self.lanes)
        wanted: dict[str, Value] = {
            "key_vectors": 1 if few else widest,
            "value_vectors": ceil_div(
                vectors, ceil_div(vectors, 2 if self.all_rows in range(7, 15) else widest)
            ),
            "rows": 16,
            "prefetch": 32,
            "threads": max(1, int(self.useful_threads)),
        }
        # A block's packed keys and values take a quarter of L2.
        wanted["k_block"] = min(384, self.machine.l2 // 4 // self._key_bytes(self.nearest(wanted)))
        c = self.nearest(wanted)
        blocks = [self.nearest(wanted | {"m_block": rows}) for rows in self.m_block.values(self, c)]
        splits = [
            self.nearest({**b, "splits": n}) for b in blocks for n in self.splits.values(self, b)
        ]
        return min(splits, key=self._cost)

    def decoding(self, c: Config) -> Config | None:
        """The config for those sequences of a packed batch that have one query and a cache."""
        if self.sequences.keys == "packed":
            return None
        one = copy(self)
        one.all_rows = self.group
        short = one.default()
        return Config({**short, "threads": c.threads, "m_block": short.rows})

    def append_threads(self, c: Config) -> int:
        return int(c.threads) if self.new_elements > _SHARED_APPEND else 1

    def _widest(self, c: Config) -> int:
        mma = MMAS[c.dot]
        return 2 if mma.has_tile_registers else self.machine.target.registers // 5 // mma.m

    def _key_bytes(self, c: Config) -> int:
        return (self.head_size + self.width) * MMAS[c.dot].b.bits // 8

    def _tasks(self, c: Config) -> int:
        return int(self.sets * ceil_div(self.all_rows, c.m_block))

    def _cost(self, c: Config) -> float:
        """Time relative to the arithmetic alone: imbalance, packing, and state beyond L2."""
        busiest = ceil_div(self._tasks(c) * c.splits, c.threads) * c.m_block / c.splits
        return float(busiest * c.threads / (self.sets * self.all_rows) * self.overhead(c))
