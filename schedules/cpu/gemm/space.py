"""The knobs of the batch-reduce GEMM schedule, and the config that it has untuned."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from math import gcd, lcm, log2
from typing import ClassVar, Self

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu.gemm.shape import (
    GemmShape,
    gemm_shape,
    k_varies,
    n_varies,
    refuse_varying,
)
from tilewright.schedules.space import Space, knob, packing_knob
from tilewright.targets.instructions import MMAS, TILE_REGISTERS, Mma
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div, even_blocks, round_up, thread_counts

MOST_ROWS = 16
"""Beyond this, a tile's row addresses no longer fit the general registers and addressing modes."""

MANY_ROWS = 1536
"""Where M is known only at run time, blocks are chosen as for so many rows."""

USUAL_LENGTH = 256
"""Where N or K is known only at run time, tiles and blocks are chosen as for this length."""

WORK_PER_THREAD = 6000
"""The instructions that a second thread must take over to pay for waking it, about 1 us."""


class GemmSpace(Space):
    name = "gemm"
    drivers: ClassVar[tuple[str, ...]] = ("matmul", "ip", "brgemm", "conv", "deconv")
    version = 1
    least_fill = 0.4
    """The share of a tile's K that integers must fill for it to beat vectors."""
    _work_share = 1.0

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, ContractionProblem)
        self.shape = self.shape_of(problem)
        self.variable_weights = problem.variable_weights
        self.types = problem.src.type, problem.wei.type
        if not problem.operations:
            raise UnsupportedError("an empty product has nothing to sum")
        if self.shape.is_flat and not self.shape.mmas(machine.target)[0].uses_tiles:
            raise UnsupportedError("only matrix instructions gain from copying every window")

    def admit(self, ranged: Problem) -> None:
        """An N or a K that varies is taken to be of a usual length, so few configs serve all."""
        refuse_varying(ranged, s := self.shape)
        n, k = (USUAL_LENGTH * varies(ranged) for varies in (n_varies, k_varies))
        self.shape = replace(s, n=n or s.n, k=k or s.k)
        self._work_share = s.n * s.k / (self.shape.n * self.shape.k)

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        return gemm_shape(problem)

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
        registers for the operands. On AMX it is a multiple of 16."""
        mma = MMAS[c.dot]
        if mma.uses_tiles:  # a register for each sum, each vector of weights, and the rows
            most = max(1, min((TILE_REGISTERS - 1 - c.vectors) // c.vectors, 4))
            most = most if self.rows_vary else min(most, ceil_div(self.shape.m, mma.m))
            return [mma.m * tiles for tiles in range(1, most + 1)]
        spare = c.vectors + 1 + mma.temporaries
        most = min((self.machine.target.registers - spare) // c.vectors, MOST_ROWS)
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
        counts = [least * times for times in (1, 2, 4) if least * times <= max(4, 2 * least)]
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
        return thread_counts(self.machine.threads, self.instructions(c) / WORK_PER_THREAD)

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
        return ["none", "src", "wei"] if MMAS[c.dot].uses_tiles else ["none"]

    def lanes(self, c: Config) -> int:
        return self.machine.target.vector_bits // MMAS[c.dot].accumulator.bits

    @property
    def rows_vary(self) -> bool:
        """Whether M is known only at run time, when each call evens out its blocks."""
        return bool(self.ranged.ranges)

    @property
    def pack_threads(self) -> int:
        words = self.shape.n * self.shape.taps * self.shape.k // 16
        return max(1, min(self.machine.threads, words // WORK_PER_THREAD))

    @property
    def rows_per_weight(self) -> int:
        return self.shape.m

    @property
    def weight_bytes(self) -> int:
        return self.problem.inputs["wei"].nbytes

    def compression(self, c: Config) -> int:
        """How many packed K groups of B one word of the packed weights holds."""
        if self.variable_weights or 1 in (self.shape.scale_group, self.shape.zero_group):
            return 1
        return MMAS[c.dot].compression(self.types[1], self.shape.group)

    def transposes(self, c: Config) -> bool:
        """Whether the call itself transposes weights that lie along K into panels."""
        square = self.shape.group % (self.lanes(c) * MMAS[c.dot].k_pack) == 0
        return self.variable_weights and c.wei != "packed" and self.shape.b_along_k and square

    def src_is_operand(self, c: Config) -> bool:
        return _is(MMAS[c.dot], self.types[0])

    def needs_column_sums(self, c: Config) -> bool:
        shifted = self.types[0] == "s8" and MMAS[c.dot].a.kind == "uint"
        return shifted or "src_zero_points" in self.problem.inputs

    def streams(self, c: Config) -> bool:
        packed = not self.variable_weights or c.wei == "packed"
        return packed and self.shape.n * self.k_block_bytes(c) > self.machine.l1

    def k_block_bytes(self, c: Config) -> int:
        """One row or column of a block, as operands."""
        return int(c.k_block * self.shape.taps * MMAS[c.dot].a.bits // 8)

    def instructions(self, c: Config) -> float:
        """Vector multiply-adds, with a store counted as a few of them."""
        s, mma = self.shape, MMAS[c.dot]
        vectors = s.batch * s.m * ceil_div(s.n, self.lanes(c)) * self._work_share
        return vectors * (s.taps * s.k / mma.k_pack / (8 if mma.uses_tiles else 1) + 4)

    def balance(self, c: Config) -> float:
        """The mean work of a thread over the greatest."""
        s = self.shape
        across, rows = s.batch * ceil_div(s.n, c.n_block), c.m_block
        if self.rows_vary:
            down = round_up(ceil_div(s.m, rows), c.threads // gcd(c.threads, across))
            rows = round_up(ceil_div(s.m, down), c.rows)
        blocks = across * ceil_div(s.m, rows)
        busiest = ceil_div(blocks, c.threads) * min(rows, s.m) * min(c.n_block, s.n)
        return float(s.batch * s.m * s.n / c.threads / busiest)

    def leads(self) -> bool:
        """A flat convolution fills tiles that short lines would not, at the price of a copy."""
        line = self.shape.problem.dst.shape[-1]
        return self.shape.is_flat and self.shape.n >= 128 and round_up(line, 32) > 1.25 * line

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
        padded = self.rows_per_weight < (8 if integers else 3)
        padded |= integers and self._fill(best) < self.least_fill
        return next((mma for mma in mmas if not (mma.uses_tiles and padded)), best).name

    def _fill(self, mma: Mma) -> float:
        return self.shape.k / round_up(self.shape.k, mma.k_pack * mma.k_groups)

    def default(self) -> Config:
        return self._for_range() if self.rows_vary else self.for_shape()

    def _for_range(self) -> Config:
        """Few configs serve all sizes: one for a single tile of rows, and one for any more.

        Weights that are decoded, or come from beyond L2, have a third for a few tiles.
        """
        many = self._with_rows(MANY_ROWS).for_shape()
        useful = int(self.instructions(many) / WORK_PER_THREAD)
        threads = self.nearest({**many, "threads": useful}).threads
        if n_varies(self.ranged) or k_varies(self.ranged):  # Their code is long, so one serves all.
            return self._for_any_shape(many, threads)
        far = many.wei == "panel" or self.weight_bytes > self.machine.l2
        counts = (many.rows, *[max(32, 2 * many.rows)] * far)
        rows = next((n for n in counts if self.shape.m <= n), MANY_ROWS)
        some = self._with_rows(min(rows, 3 * many.rows))
        c = self._with_rows(rows).for_shape(threads, lambda c: some.balance(c) ** 0.25)
        few = {"m_block": min(c.m_block, round_up(rows, c.rows)), "threads": threads}
        return self.nearest({**c, **few})

    def _for_any_shape(self, many: Config, threads: int) -> Config:
        """Where K varies, a block's sums wait in L1 for the next block of K."""
        wanted = {**many, "threads": threads, "order": "rows", "n_block": USUAL_LENGTH}
        wanted |= {"m_block": 96, "prefetch": 0, "lookahead": 0, "fetch_dst": 0}
        if many.wei == "panel":
            wanted["wei"] = (
                "step" if self.types[1].bits == MMAS[many.dot].b.bits == 32 else "packed"
            )
        return self.nearest(wanted)

    def _with_rows(self, rows: int) -> Self:
        space = copy(self)
        space.shape = replace(self.shape, m=rows)
        return space

    def for_shape(
        self, threads: int | None = None, merit: Callable[[Config], float] = lambda _: 1
    ) -> Config:
        wanted: dict[str, Value] = {"dot": self.usual_mma(), "unroll": 2, "lookahead": 1}
        # Weights that come from beyond L2 arrive no faster in a wider panel.
        distant = self.weight_bytes > self.machine.l2
        widest = 8 if not distant else 2 if MMAS[str(wanted["dot"])].uses_tiles else 4
        tiles = [
            self.nearest(wanted | {"vectors": vectors, "rows": rows})
            for vectors in list(self.vectors.values(self, self.nearest(wanted)))[:widest]
            for rows in self.rows.values(self, self.nearest(wanted | {"vectors": vectors}))
        ]
        c = min(tiles, key=self.tile_cost)
        wanted |= {"vectors": c.vectors, "rows": c.rows}
        if self.compression(c) > 1 or self.variable_weights:
            wanted["wei"] = "panel" if self.shape.m > 3 * c.rows else "step"
        if self.shape.m <= 2 and self.transposes(c):  # each column is a stream of its own
            wanted["vectors"] = 1
        unaided = self.machine.streams_unaided and self.compression(c) == 1
        ahead = 4096 if self.machine.streams_unaided else 16384
        wanted["prefetch"] = ahead if distant and self.shape.m <= c.rows and not unaided else 0
        wide = self.shape.n > 4 * c.vectors * self.lanes(c)
        if (wide and not self.src_is_operand(c)) or not self.shape.a_along_k:
            wanted["src"] = "copy"
        if self.weight_bytes <= self.shape.batch * 2 * self.machine.l1:  # so write whole rows
            wanted["order"] = "rows"
        if MMAS[c.dot].uses_tiles:
            wanted |= self.for_tiles(c, distant) | {"lookahead": int(not self.variable_weights)}
        elif self.shape.k <= 256 and self.shape.problem.dst.nbytes > self.machine.l2:
            wanted["fetch_dst"] = 2
        c = self.nearest(wanted)
        # A panel takes a quarter of L2, which leaves room for the next one and for the rows.
        panel = c.vectors * self.lanes(c) * self.k_block_bytes(c) / c.k_block
        reused = self.shape.m > c.rows
        k_block = self.machine.l2 / 4 / panel if reused else self.shape.k
        if reused and not self.shape.a_along_k:  # Its copy reads a line of every step.
            k_block = min(k_block, 8192 // MMAS[c.dot].a.bits)
        if MMAS[c.dot].uses_tiles and self.compression(c) > 2 and self.shape.m <= 8:
            k_block = (
                self.machine.l1 / 3 / panel
            )  # Few rows would wait for what is decoded into L2.
        blocks = ceil_div(self.shape.k, max(1, int(k_block)))
        wanted["k_block"] = ceil_div(self.shape.k, blocks)
        wanted["threads"] = threads or max(1, int(self.instructions(c) / WORK_PER_THREAD))
        c = self.nearest(wanted)

        def split(columns: Value, rows: Value) -> Config:
            blocks = Config({**c, "n_block": columns, "m_block": rows})
            orders = (o for o in self.order.values(self, blocks) if o == wanted.get("order"))
            return Config({**blocks, "order": next(orders, "columns")})

        splits = (
            split(columns, rows)
            for columns in self.n_block.values(self, c)
            for rows in self.m_block.values(self, Config({**c, "n_block": columns}))
        )
        best = min(splits, key=lambda c: self.block_cost(c) / merit(c))
        return self.nearest(wanted | {"n_block": best.n_block, "m_block": best.m_block})

    def for_tiles(self, c: Config, distant: bool) -> dict[str, Value]:
        """A tile load waits for all its lines. Rows that about fit L1 stay there, while weights
        from beyond L2, which lie in one run, are fetched ahead."""
        strip = c.rows * self.shape.k * self.shape.taps * MMAS[c.dot].a.bits // 8
        stay = strip <= 1.5 * self.machine.l1 and (self.shape.m > 4 * c.rows or not distant)
        order, passing = ("rows", "wei") if stay else ("columns", "src")
        ahead = 0 if self._weights_stay() else 2048 if self.rows_per_weight > c.rows else 4096
        return {"order": order, "passing": passing, "prefetch": ahead, "fetch_dst": 2}

    def _weights_stay(self) -> bool:
        """Whether all of them remain in each core's L2 from one task to the next."""
        return self.weight_bytes <= 0.6 * self.machine.l2

    def tile_cost(self, c: Config) -> float:
        """Cycles for one step along K over all tiles, on a core with two multiply-add units."""
        mma = MMAS[c.dot]
        tall, short = divmod(ceil_div(self.shape.m, mma.m), c.rows // mma.m)
        wide, narrow = divmod(ceil_div(self.shape.n, self.lanes(c)), c.vectors)
        heights, widths = ((c.rows // mma.m, tall), (short, 1)), ((c.vectors, wide), (narrow, 1))
        tiles = ((m * n, rows, vectors) for rows, m in heights for vectors, n in widths)
        cost = sum(count * self._cycles(mma, *tile) for count, *tile in tiles if all(tile))
        # Decoding in the loop keeps the packed words in registers too, and its constants.
        decodes = self.compression(c) > 1 and not mma.uses_tiles and self.shape.m <= 3 * c.rows
        spills = decodes and (c.rows + 2) * c.vectors + 3 > self.machine.target.registers
        # Integer sums of a short group are added to totals, which want registers of their own.
        if mma.b.kind == "uint" and self.shape.group and not mma.uses_tiles:
            spills |= (2 * c.rows + 1) * c.vectors + 1 > self.machine.target.registers
        # Rows a multiple of 4 KiB apart all fall in one set of L1, which has a way for each 4 KiB.
        crowds = self._rows_alias() and not mma.uses_tiles and c.rows > self.machine.l1 // 4096 - 2
        return cost * (1.25 if spills or crowds else 1)

    def _rows_alias(self) -> bool:
        return self.shape.k * self.types[0].bits // 8 % 4096 == 0

    def _cycles(self, mma: Mma, rows: int, vectors: int) -> float:
        sums, loads = rows * vectors, rows + vectors
        if mma.uses_tiles:  # a tile takes about as long to come from L2 as to be multiplied
            return (sums + loads) / 2
        return max(sums / 2, mma.latency) + loads / 8 + vectors / 8

    def block_cost(self, c: Config) -> float:
        """Time relative to the arithmetic alone: imbalance, and traffic from beyond L2."""
        s = self.shape
        rows, columns = min(c.m_block, s.m), min(c.n_block, s.n)
        kept, other, tile = rows, columns, c.vectors * self.lanes(c)
        if c.order == "rows":
            kept, other, tile = columns, rows, c.rows
        resident = kept * self.k_block_bytes(c) <= self.machine.l2 / 2
        traffic = 2 / kept + 2 / (other if resident else tile)
        copies = 8 / columns * (c.src == "copy") + 8 / rows * (c.wei == "panel")
        if MMAS[c.dot].uses_tiles and c.wei != "panel" and self._weights_stay():
            # Tiles wait for a copy of the rows, and less if it is still in L1.
            traffic, copies = (
                0.25 / rows,
                8 * copies + rows * self.k_block_bytes(c) / self.machine.l2,
            )
        return float(1 + traffic + copies) / self.balance(c)

    def features(self, c: Config) -> dict[str, float]:
        s, m, mma = self.shape, self.machine, MMAS[c.dot]
        width, k_bytes = c.vectors * self.lanes(c), self.k_block_bytes(c)
        sums = c.rows // mma.m * c.vectors
        ideal = s.m / mma.m * s.n / self.lanes(c) / 2
        return {
            "register_use": sums / (TILE_REGISTERS if mma.uses_tiles else m.target.registers),
            "loads_per_multiply": (c.rows // mma.m + c.vectors) / sums,
            "tile_efficiency": ideal / self.tile_cost(c),
            "block_cost": self.block_cost(c),
            "thread_balance": self.balance(c),
            "thread_share": c.threads / m.threads,
            "work_per_thread": log2(self.instructions(c) / c.threads),
            "panel_in_l1": log2(width * k_bytes / m.l1),
            "rows_in_l1": log2(c.rows * k_bytes / m.l1),
            "row_block_in_l2": log2(c.m_block * k_bytes / m.l2),
            "column_block_in_l2": log2(c.n_block * k_bytes / m.l2),
            "result_block_in_l2": log2(4 * c.m_block * c.n_block / m.l2),
            "weights_in_l2": log2(self.weight_bytes / m.l2),
            "panel_reuse": log2(c.m_block / c.rows),
            "row_reuse": log2(c.n_block / width),
            "depth_blocks": log2(ceil_div(s.k, c.k_block)),
            "row_aliasing": float(c.src == "place" and self._rows_alias()),
            "tail_waste": round_up(s.n, self.lanes(c)) / s.n,
            "compression": self.compression(c),
        }


def _is(mma: Mma, type: str) -> bool:
    names = {"float": "bf" if mma.a.bits == 16 else "f", "int": "s", "uint": "u"}
    return type == f"{names[mma.a.kind]}{mma.a.bits}"
