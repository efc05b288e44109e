"""What a config of the GEMM costs, estimated from the shape and the machine alone."""

from math import gcd

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu.gemm.shape import GemmShape, gemm_shape
from tilewright.schedules.cpu.sharing import DivisibleSpace, Tasks, lengths
from tilewright.targets.instructions import MMAS, Mma
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import MANY_THREADS, ceil_div, round_up


class GemmCosts(DivisibleSpace):
    """The estimates by which a default is chosen, and which the tuner's model takes as features."""

    _work_share = 1.0

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, ContractionProblem)
        self.shape = self.shape_of(problem)
        self.variable_weights = problem.variable_weights
        self.types = problem.src.type, problem.wei.type

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        return gemm_shape(problem)

    def lanes(self, c: Config) -> int:
        return self.machine.target.vector_bits // MMAS[c.dot].accumulator.bits

    @property
    def rows_vary(self) -> bool:
        """Whether M is known only at run time, when each call evens out its blocks."""
        return bool(self.ranged.ranges)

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

    def k_block_bytes(self, c: Config) -> int:
        """One row or column of a block, as operands."""
        return int(c.k_block * self.shape.taps * MMAS[c.dot].a.bits // 8)

    def instructions(self, c: Config) -> float:
        """Vector multiply-adds, with a store counted as a few of them."""
        s, mma = self.shape, MMAS[c.dot]
        vectors = s.batch * s.m * ceil_div(s.n, self.lanes(c)) * self._work_share
        return vectors * (s.taps * s.k / mma.k_pack / (8 if mma.has_tile_registers else 1) + 4)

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

    @property
    def columns_first(self) -> bool:
        """Whether a thread's run of tasks stays among the same columns. Large weights are then
        read by neighbouring threads alone, which also pack them, and so have them nearby."""
        if self.machine.threads < MANY_THREADS or self.variable_weights or self.ranged.ranges:
            return False
        return self.weight_bytes > max(self.machine.l2, self.problem.inputs["src"].nbytes)

    @property
    def rows_first(self) -> bool:
        """Whether a block of rows goes through the whole batch, which shares its cache lines and
        pages, before the next does."""
        p, l2 = self.shape.problem, self.machine.l2
        return self.shape.interleaved and p.src.nbytes + p.dst.nbytes > l2 > self.weight_bytes

    @property
    def stores_bind(self) -> bool:
        """Whether sums are so short that it pays to prefetch dst. Narrower vectors take twice as
        long over them, which hides all but main memory."""
        m, s = self.machine, self.shape
        near = m.l2 if m.target.vector_bits >= 512 else max(m.l2, m.l3 // 4)
        return s.k * s.taps <= 256 and s.problem.dst.nbytes > near

    def fetches_rows(self, c: Config) -> bool:
        """Whether tile registers gain from prefetches of src and dst. They do if a thread's share
        is beyond its L2, and a tile's sum is long enough to spread them over."""
        s, p, m, mma = self.shape, self.shape.problem, self.machine, MMAS[c.dot]
        far = p.src.nbytes + p.dst.nbytes > m.l2 * m.threads * 3 // 4
        return mma.has_tile_registers and far and s.k * s.taps >= 4 * mma.k

    @property
    def sums_by_groups(self) -> bool:
        """Whether integer sums over s4 weights are scaled after each group along K."""
        return self.types[0].is_integer and self.types[1] == "s4" and self.shape.group > 0

    def usual_unroll(self, dot: Value) -> int:
        """Four steps leave a loop's own instructions a smaller share. Narrower types gain nothing,
        and code for ranges has a copy of the loop for each remainder."""
        # A group's loop would end every few steps. On Arm, the unrolled one spills.
        on_arm = self.machine.target.architecture == "aarch64"
        if self.sums_by_groups and self.shape.m > 16 and not on_arm:
            return 4 if self.ranged.ranges else 8
        if self.is_short(MMAS[str(dot)]):  # In a loop of two rounds, LLVM may spill the sums.
            return 1
        s, plain = self.shape, dot == "fma" and self.types[1].bits == 32
        return 4 if plain and s.k >= 32 and s.k % 4 == 0 and not self.ranged.ranges else 2

    def column_work(self, c: Config) -> list[int]:
        """The vectors in each block of columns."""
        return [ceil_div(n, self.lanes(c)) for n in lengths(self.shape.n, c.n_block)]

    def tasks(self, c: Config) -> Tasks:
        rows = [ceil_div(m, MMAS[c.dot].m) for m in lengths(self.shape.m, c.m_block)]
        blocks = [rows, self.column_work(c)]
        if self.rows_first:
            return Tasks([rows, [1] * self.shape.batch, blocks[1]])
        return Tasks([[1] * self.shape.batch, *(blocks[::-1] if self.columns_first else blocks)])

    def overhead(self, c: Config) -> float:
        return self.block_cost(c) * self.balance(c)

    def for_tiles(self, c: Config, distant: bool) -> dict[str, Value]:
        """A tile load waits for all its lines. Rows that about fit L1 stay there, while weights
        from beyond L2, which lie in one run, are fetched ahead."""
        s, mma = self.shape, MMAS[c.dot]
        strip = c.rows * s.k * s.taps * mma.a.bits // 8
        many = s.m > 4 * c.rows and strip * s.m / c.rows > self.machine.l2 / 3
        stay = strip <= 1.5 * self.machine.l1 and (many or not distant)
        order, passing = ("rows", "wei") if stay else ("columns", "src")
        ahead = 2048 if self.rows_per_weight > c.rows else 4096
        ahead *= not self._weights_stay() and self.rows_per_weight < 8 * c.rows
        passing = "none" if self.weight_bytes <= self.machine.l1 / 2 else passing
        fetch = 2 * self.fetches_rows(c)
        return {"order": order, "passing": passing, "prefetch": ahead, "fetch_dst": fetch}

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
        return cost * (1.25 if spills or crowds or self.lacks_registers(c) else 1)

    def is_short(self, mma: Mma) -> bool:
        """Whether a sum in vectors has so few steps that LLVM unrolls them all."""
        return not mma.uses_tiles and self.shape.k <= 4 * mma.k_pack

    def lacks_registers(self, c: Config) -> bool:
        """Whether what a schedule holds beside the tile would push its sums onto the stack."""
        return False

    def is_brief(self, mma: Mma) -> bool:
        """Whether a tile register's sum takes about as long as storing it."""
        return self.shape.taps * ceil_div(self.shape.k, mma.k) <= 5

    def _rows_alias(self) -> bool:
        return self.shape.k * self.types[0].bits // 8 % 4096 == 0

    def _cycles(self, mma: Mma, rows: int, vectors: int) -> float:
        sums, loads = rows * vectors, rows + vectors
        if mma.in_vectors:
            return max(sums, mma.latency) + loads / 4
        if mma.has_tile_registers:  # a tile takes about as long to come from L2 as to be multiplied
            if not self.is_brief(mma):
                return (sums + loads) / 2
            # Only a small tile's stores overlap the next one's sum.
            is_product = self.shape.m == self.rows_per_weight
            most = 4 if mma.accumulator.kind == "int" and is_product else 2
            return (sums + loads / 8) * (1.25 if sums > most or rows > 2 else 1) + rows / 64
        # A broadcast that serves only one vector takes nearly a cycle.
        return max(sums / 2, 0.9 * rows, mma.latency) + loads / 8 + vectors / 8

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
        if self.stores_bind and c.order == "columns" and s.n > tile:
            traffic += rows / 2048  # Each panel comes back to every row's page of dst.
        if columns < s.n and not MMAS[c.dot].uses_tiles:
            # Two tasks meet in a cache line of each row, which a short sum cannot make up for.
            traffic += 8 * self.lanes(c) * MMAS[c.dot].k_pack / (columns * s.k * s.taps)
        if self.rows_first:  # What was fetched beside one product's rows must wait for the others.
            traffic += rows / s.m * (s.problem.src.nbytes + s.problem.dst.nbytes) / self.machine.l2
        if MMAS[c.dot].has_tile_registers and c.wei != "panel" and self._weights_stay():
            # Tiles wait for a copy of the rows, and less if it is still in L1.
            traffic, copies = (
                0.25 / rows,
                8 * copies + rows * self.k_block_bytes(c) / self.machine.l2,
            )
        elif MMAS[c.dot].has_tile_registers and c.wei != "panel":
            # Each block of rows waits for its weights, unless a thread's own columns stay in L2.
            kept = rows == s.m and self.weight_bytes <= 0.6 * self.machine.l2 * c.threads
            traffic += 0 if kept else 6 / rows
        return float(1 + traffic + copies) / self.balance(c)
