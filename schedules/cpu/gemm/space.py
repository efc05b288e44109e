"""The knobs of the batch-reduce GEMM schedule."""

from collections.abc import Iterable
from dataclasses import replace
from math import lcm
from typing import ClassVar

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import ranges_in
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu.conv.image import ImageShape
from tilewright.schedules.cpu.estimates import tile_rows
from tilewright.schedules.cpu.gemm.cost import GemmCosts
from tilewright.schedules.cpu.gemm.default import MANY_ROWS, USUAL_LENGTH, for_range, for_shape
from tilewright.schedules.cpu.gemm.shape import k_varies, n_varies, refuse_varying
from tilewright.schedules.cpu.sharing import evenly_shared
from tilewright.schedules.space import knob, packing_knob
from tilewright.targets.instructions import HALF_TYPES, MMAS, S8, U8, Mma
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import MANY_THREADS, ceil_div, even_blocks, round_up, thread_counts

MOST_ROWS = 16
"""Beyond this, a tile's row addresses no longer fit the general registers and addressing modes."""

WORK_PER_THREAD = 6000
"""The instructions that a second thread must take over to pay for waking it, about 1 us."""

WINDOW_COPIES = 1.6
"""The factor by which copying every window lengthens a convolution on tile registers."""


class GemmSpace(GemmCosts):
    name = "gemm"
    drivers: ClassVar[tuple[str, ...]] = ("matmul", "ip", "brgemm", "conv", "deconv")
    version = 1
    least_fill = 0.4
    """The share of a tile's K that integers must fill for it to beat vectors."""

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, ContractionProblem)
        if not problem.operations:
            raise UnsupportedError("an empty product has nothing to sum")
        if self.shape.is_flat and not self.shape.mmas(machine.target)[0].has_tile_registers:
            raise UnsupportedError("only matrix instructions gain from copying every window")
        self.version += self.columns_first or self.rows_first
        self.version += self.sums_by_groups
        self.version += self.shape.mmas(machine.target)[0].has_tile_registers

    def admit(self, ranged: Problem) -> None:
        """An N or a K that varies is taken to be of a usual length, so few configs serve all."""
        refuse_varying(ranged, s := self.shape)
        n, k = (USUAL_LENGTH * varies(ranged) for varies in (n_varies, k_varies))
        self.shape = replace(s, n=n or s.n, k=k or s.k)
        self._work_share = s.n * s.k / (self.shape.n * self.shape.k)

    @packing_knob
    def dot(self, c: Config) -> Iterable[str]:
        """The multiply-add instruction. Slower ones are offered too where there are few rows or K
        is short, since they may save decoding or padding."""
        best, *others = self.shape.mmas(self.machine.target)
        few = (self.shape.m <= MOST_ROWS or self._fill(best) <= 0.5) and not self.shape.is_flat
        rivals = [d for d in others if (few or d.features == best.features) and not d.temporaries]
        return [mma.name for mma in (best, *rivals)]

    @packing_knob
    def vectors(self, c: Config) -> Iterable[int]:
        """The width of the register tile along N, in vectors, or in tile registers on AMX. A
        product with few rows needs a wide one to hide the instruction's latency."""
        widest = 4 if MMAS[c.dot].uses_tiles else 8 if self.shape.m <= 4 else 6
        widest = min(widest, self.machine.target.registers // 4)
        return range(1, min(widest, ceil_div(self.shape.n, self.lanes(c))) + 1)

    @knob
    def rows(self, c: Config) -> Iterable[int]:
        """The height of the register tile along M. Its `rows` x `vectors` accumulators must leave
        registers for the operands. It is a multiple of a matrix instruction's rows, 16 on AMX."""
        mma = MMAS[c.dot]
        most = mma.most_rows(c.vectors, self.machine.target)
        if mma.uses_tiles:
            most = min(most, max(MOST_ROWS, 4 * mma.m))
            most = most if self.rows_vary else min(most, round_up(self.shape.m, mma.m))
            return range(mma.m, most + 1, mma.m)
        most = min(most, MOST_ROWS)
        if self.rows_vary:  # each remainder has code of its own
            return range(1, min(most, 8) + 1)
        most = min(most, self.shape.m)
        return range(max(1, most // 2), most + 1)

    @knob
    def wei(self, c: Config) -> Iterable[str]:
        """Where weights take the instruction's form: in registers at each `step` along K, or in a
        `panel` of scratch memory that the tiles of a block share. Weights that change between calls
        may instead be `packed` whole, in a first pass of each call."""
        reused = ["panel"] if self.shape.m > c.rows else []
        if not self.variable_weights:
            if self.compression(c) == 1:
                return ["step"]
            return ["panel"] if MMAS[c.dot].uses_tiles else ["step", *reused]
        # Code that transposes weights would be repeated for every remainder of M, N and K.
        one_row = self.ranged.outputs["dst"].shape[-2] == 1
        ragged = k_varies(self.ranged) or (n_varies(self.ranged) and not one_row)
        if self.needs_column_sums(c) or (self.shape.b_along_k and ragged):
            return ["packed"]
        return ["panel", "packed"] if MMAS[c.dot].uses_tiles else [*reused, "step", "packed"]

    @knob
    def src(self, c: Config) -> Iterable[str]:
        """Whether A is read in `place`, or each block of it is first put in the instruction's form
        in a contiguous `copy`, which pays when many columns reuse it."""
        mma = MMAS[c.dot]
        whole_words = self.shape.a_along_k and self.shape.k % mma.k_pack == 0
        whole_words &= not k_varies(self.ranged)
        if self.lies_in_tiles(c):
            return ["copy", "place"]
        if mma.uses_tiles or (mma.k_pack > 1 and not (self.src_is_operand(c) and whole_words)):
            return ["copy"]
        return ["place", "copy"]

    @knob
    def unroll(self, c: Config) -> Iterable[int]:
        """The steps along K in one pass of the inner loop. A step is one packed K group, such as
        one f32 value, two of bf16 or four of int8."""
        mma = MMAS[c.dot]
        least = lcm(mma.k_groups, self.compression(c))
        if self.transposes(c):
            return [self.lanes(c)]
        if k_varies(self.ranged):  # each remainder has code of its own
            return [least]
        counts = [
            least * times
            for times in (1, 2, 4)
            if least * times <= max(4 + 4 * self.sums_by_groups, 2 * least)
        ]
        return [n for n in counts if self.shape.group % (n * mma.k_pack) == 0]

    @knob
    def k_block(self, c: Config) -> Iterable[int]:
        """The length of a cache block along K. If it is less than K, the accumulators go to scratch
        memory between blocks, and the epilogue runs after the last."""
        step = self.shape.group or c.unroll * MMAS[c.dot].k_pack
        sizes = even_blocks(self.shape.k, step)
        deep = [size for size in sizes if size * self.shape.taps >= 128 * MMAS[c.dot].k_pack]
        return deep or sizes[:1]

    @knob
    def threads(self, c: Config) -> Iterable[int]:
        """The threads that share the blocks of M and N. A small product is faster with few."""
        return thread_counts(self.machine.threads, self.useful_threads(c))

    @knob
    def n_block(self, c: Config) -> Iterable[int]:
        """The columns in one block, which is the work that a thread takes at a time."""
        return even_blocks(self.shape.n, c.vectors * self.lanes(c), c.threads)

    @knob
    def m_block(self, c: Config) -> Iterable[int]:
        """The rows in one block, or the most if M is known only at run time. Its scratch memory is
        kept within twice the L2 cache."""
        sizes = even_blocks(self.shape.m, c.rows, c.threads)
        if self.rows_vary:
            sizes = sorted({*sizes, *even_blocks(MANY_ROWS, c.rows), c.rows}, reverse=True)
        row = 4 * c.n_block * (c.k_block < self.shape.k)
        row += self.k_block_bytes(c) * (c.src == "copy")
        return [size for size in sizes if size * row <= 2 * self.machine.l2] or sizes[-1:]

    @knob
    def order(self, c: Config) -> Iterable[str]:
        """The outer loop of a block. With `columns`, a panel of B stays in cache while all rows
        pass it; with `rows`, a strip of A stays while all panels pass it."""
        both = c.m_block > c.rows and c.n_block > c.vectors * self.lanes(c)
        small = c.wei != "panel" or c.n_block * self.k_block_bytes(c) <= self.machine.l2
        return ["columns", "rows"] if both and small else ["columns"]

    @knob
    def prefetch(self, c: Config) -> Iterable[int]:
        """How many bytes ahead the inner loop prefetches packed weights, or 0 for not at all.
        Beyond 4096 it takes so many bytes' pages in turn, which suits weights read from memory."""
        return [0, 512, 1024, 2048, 4096, 16384, 32768] if self.streams(c) else [0]

    @knob
    def lookahead(self, c: Config) -> Iterable[int]:
        """With 1, the tiles that share a panel of B each prefetch a part of a later panel into
        L2."""
        shared = c.order == "columns" and c.m_block > c.rows
        gathered = self.variable_weights and c.wei == "panel" and not self.shape.b_along_k
        ahead = self.streams(c) or (gathered and c.k_block < self.shape.k)
        return [0, 1] if ahead and shared else [0]

    @knob
    def fetch_dst(self, c: Config) -> Iterable[int]:
        """The cache level into which a tile's part of dst is prefetched while the tile is computed,
        or 0 for none."""
        return [0, 1, 2] if c.k_block >= self.shape.k else [0]

    @knob
    def passing(self, c: Config) -> Iterable[str]:
        """On AMX, the operand that is loaded with the streaming hint, so that it does not evict the
        other from L1."""
        return ["none", "src", "wei"] if MMAS[c.dot].has_tile_registers else ["none"]

    @property
    def pack_threads(self) -> int | None:
        """None, for the config's own, where they may span sockets: the first to write a page gets
        it in its own memory."""
        if self.machine.threads >= MANY_THREADS:
            return None
        words = self.shape.n * self.shape.taps * self.shape.k // 16
        return max(1, min(self.machine.threads, words // WORK_PER_THREAD))

    def transposes(self, c: Config) -> bool:
        """Whether the call itself transposes weights that lie along K into panels."""
        square = self.shape.group % (self.lanes(c) * MMAS[c.dot].k_pack) == 0
        return self.variable_weights and c.wei != "packed" and self.shape.b_along_k and square

    def src_is_operand(self, c: Config) -> bool:
        return _is(MMAS[c.dot], self.types[0])

    def lies_in_tiles(self, c: Config) -> bool:
        """Whether tile registers can load A from where it is."""
        s, mma = self.shape, MMAS[c.dot]
        whole = s.m >= mma.m and s.k % mma.k == 0 and not k_varies(self.ranged)
        rows = s.a_along_k and s.evenly_spaced and self.src_is_operand(c)
        return mma.has_tile_registers and whole and rows

    def spares_copy(self, c: Config) -> bool:
        """Whether tiles of A are better loaded in place: long rows, which few panels come back to.
        A copy is aligned whatever the caller gives, and spread over the sets of L1."""
        s, steps = self.shape, self.shape.k // MMAS[c.dot].k
        narrow = s.n <= min(256, 32 * steps) and (steps >= 4 or s.taps > 1)
        return self.lies_in_tiles(c) and narrow

    def needs_column_sums(self, c: Config) -> bool:
        shifted = (self.types[0], MMAS[c.dot].a) in (("s8", U8), ("u8", S8))
        return shifted or "src_zero_points" in self.problem.inputs

    def streams(self, c: Config) -> bool:
        packed = not self.variable_weights or c.wei == "packed"
        return packed and self.shape.n * self.k_block_bytes(c) > self.machine.l1

    def useful_threads(self, c: Config) -> float:
        return self.instructions(c) / WORK_PER_THREAD

    def leads(self) -> bool:
        """A flat convolution fills tiles that short lines would not, at the price of a copy."""
        s, p = self.shape, self.shape.problem
        if not (s.is_flat and s.n >= 128 and isinstance(p, Convolution)):
            return False
        image, fixed = ImageShape.of(p), not ranges_in(self.ranged.inputs["src"].shape[1:])
        rival = replace(image, wrapped=fixed and image.lines > 1).shape()
        return WINDOW_COPIES * tile_rows(s) < tile_rows(rival)

    def usual_mma(self) -> Value:
        """The fastest instruction, unless its tiles would be mostly padding.

        One that is slow on this target pays only by saving the decoding of 4-bit weights, or where
        a single row waits for memory anyway.
        """
        mmas = [MMAS[name] for name in self.dot.values(self, Config({}))]
        pays = self.types[1].bits == 4 or (self.types[1].bits == 16 and self.rows_per_weight == 1)
        if not pays:
            mmas.sort(key=lambda mma: mma.slow_with in self.machine.target.features)
        best, integers = mmas[0], mmas[0].accumulator.kind == "int"
        padded = self.rows_per_weight < min(best.m, 8 if integers else 2)
        padded |= integers and self._fill(best) < self.least_fill
        return next((mma for mma in mmas if not (mma.uses_tiles and padded)), best).name

    def _fill(self, mma: Mma) -> float:
        return self.shape.k / round_up(self.shape.k, mma.k_pack * mma.k_groups)

    def default(self) -> Config:
        if self.rows_vary:
            return for_range(self)
        return evenly_shared(self, for_shape, ("vectors", "rows"), ("n_block", "m_block"))


def _is(mma: Mma, type: str) -> bool:
    names = {"float": "f", "int": "s", "uint": "u"}
    return type == HALF_TYPES.get(mma.a, f"{names[mma.a.kind]}{mma.a.bits}")
