"""Narrow weights, packed once in the order that threads decode them into wgmma's A.

A record holds 64 columns by 128 steps of the sum: first each thread's values in 16-byte chunks,
then, for each group along the sum and each column, a zero point and a scale.
"""

from collections.abc import Sequence

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.tensor import TensorSpec
from tilewright.schedules.cuda.mixed.space import K_TILE
from tilewright.targets.cuda.hardware import SLAB
from tilewright.targets.sizes import ceil_div

_CHUNK_BYTES = 16 * cuda.WARPGROUP
# A float whose last mantissa bit is worth 1, and its bits: or-ing a value into those adds it.
_MAGIC = {DType.BF16: (128, 0x4300), DType.F16: (1024, 0x6400)}
_BOTH_HALVES = 0x10001


class Weights:
    """The B of a contraction, to be decoded into `type` in `group`s along the sum.

    Decoding gives `quantized - zero` exactly. A `scale` that changes along the sum is kept aside.
    """

    def __init__(self, loops: cuda.Loops, op: lang.Contraction, type: DType, group: int) -> None:
        if op.b.type is None:
            raise UnsupportedError("the weights must be an argument, with a zero point and a scale")
        self._op, self._type, self._stored, self.group = op, type, op.b.type, group
        self.scale = op.b.scale if op.run_of(op.b.scale) else None
        read = lang.as_read(self.scale) if self.scale is not None else None
        own = loops.place(read[0]).spec.type if read else DType.F32
        self._scale_type = own if own.bits == 16 else DType.F32
        self._entry_words = int(self.scale is not None or op.b.zero is not None)
        self._entry_words += self.scale is not None and self._scale_type is DType.F32
        self._value_bytes = SLAB * K_TILE * self._stored.bits // 8
        self.record_bytes = self._value_bytes + K_TILE // group * SLAB * 4 * self._entry_words
        self._shape = op.batch.size, ceil_div(op.n.size, SLAB), ceil_div(op.k.size, K_TILE)
        self.constant = cuda.is_constant(op, op.b.quantized)
        spec = TensorSpec.plain((*self._shape, self.record_bytes // 4), DType.S32)
        self._place = loops.allocate(spec, self.constant)
        records = self._shape[0] * self._shape[1] * self._shape[2]
        with loops.launch(records, cuda.WARPGROUP, early=True, packing=self.constant) as grid:
            grid.await_inputs()
            self._pack(grid)

    def address(self, grid: cuda.Grid, batch: Expr, slab: Expr, step: Expr) -> Expr:
        """Of a record. The last slab stands in for those past it."""
        _, slabs, steps = self._shape
        record = (batch * slabs + cuda.least(slab, slabs - 1)) * steps + step
        return grid.address(self._place, lang.cast(record, "int64") * self.record_bytes)

    def read_words(self, grid: cuda.Grid, record: Expr) -> list[Expr]:
        """This thread's words of a record in shared memory."""
        own = record + grid.thread % cuda.WARPGROUP * 16
        chunks = range(0, self._value_bytes, _CHUNK_BYTES)
        return [each for chunk in chunks for each in grid.load("shared", own + chunk, 4)]

    def read_group(
        self, grid: cuda.Grid, record: Expr, group: int
    ) -> tuple[list[Expr], list[Expr]]:
        """What to subtract from, and then multiply by, each of this thread's two columns."""
        count = self._entry_words
        if not count:
            return [], []
        entries = grid.load("shared", record + self._entry_offset(grid, group), 2 * count)
        zeros = [cuda.bind(_permute(entries[i * count], 0x1010)) for i in range(2)]
        lasts, half = (entries[count - 1], entries[2 * count - 1]), int(count == 1)
        return zeros, [cuda.bind(grid.decode(self._scale_type, last, half)) for last in lasts]

    def decode(
        self, grid: cuda.Grid, words: Sequence[Expr], step: int, zeros: Sequence[Expr]
    ) -> list[Expr]:
        """The four words of wgmma's operand for one step of 16."""
        pairs = []
        for i in range(4):
            index, slot = divmod(4 * step + i, 16 // self._stored.bits)
            if not self._stored.is_integer:
                pairs.append(
                    self._widen(grid, lang.cast(words[index] >> cuda.word(16 * slot), "uint16"))
                )
                continue
            pair = self._biased(words[index] >> cuda.word(slot * self._stored.bits))
            if self._op.b.zero is not None:
                pair = self._subtract(pair, zeros[i % 2])
            elif self._bias:
                bits = int(self._type.numpy.type(self._bias).view("uint16"))
                pair = self._subtract(pair, cuda.word(bits * _BOTH_HALVES))
            pairs.append(pair)
        return [cuda.bind(pair) for pair in pairs]

    @property
    def _splits_sign(self) -> bool:
        """bf16 has no room for 8 bits below its leading one."""
        return self._type is DType.BF16 and self._stored.bits == 8

    @property
    def _bias(self) -> int:
        """By how much `_biased` exceeds the quantized value."""
        return (-128 if self._splits_sign else _MAGIC[self._type][0]) - self._stored.limits[0]

    def _biased(self, bits: Expr) -> Expr:
        """Two floats from the unsigned values at the bottom of each half of a word."""
        magic = _MAGIC[self._type][1] * _BOTH_HALVES

        def merged(mask: int, table: int = 0xEA) -> Expr:  # by default, bits & mask | magic
            text = f"lop3.b32 %0, %1, {mask * _BOTH_HALVES}, {magic}, {table}"
            return cuda.asm_value("uint32", text, bits)

        if self._splits_sign:  # 128 + the low bits, less 128 if the top bit is set and else 256
            return self._subtract(merged(0x7F), merged(0x80, 0xAE))
        return merged((1 << self._stored.bits) - 1)

    def _subtract(self, a: Expr, b: Expr) -> Expr:
        return cuda.asm_value("uint32", f"sub.rn.{self._type}x2 %0, %1, %2", a, b)

    def _widen(self, grid: cuda.Grid, values: Expr) -> Expr:
        halves = cuda.asm_value("uint32", f"cvt.rn.f16x2.{self._stored[3:]}x2 %0, %1", values)
        if self._type is DType.F16:
            return halves
        return grid.pack(self._type, grid.unpack(DType.F16, [cuda.bind(halves)], 2))[0]

    def _entry_offset(self, grid: cuda.Grid, group: int) -> Expr:
        pair = grid.thread % cuda.WARPGROUP // 4
        return self._value_bytes + (group * SLAB + 2 * pair) * 4 * self._entry_words

    def _pack(self, grid: cuda.Grid) -> None:
        """A block for each record, in which each thread packs what it will decode."""
        evaluate, op, stored = grid.evaluate, self._op, self._stored
        batch, slab, step = (cuda.bind(i) for i in lang.unflatten(grid.block, self._shape))
        first_column, first_k = cuda.fragment_origin(grid)
        record = lang.cast(grid.block, "int64") * (self.record_bytes // 4)

        def at(node: Expr, column: int, k: Expr) -> Expr:
            """Past the edges any finite weight will do, as it meets zeros or is not stored."""
            n = cuda.least(slab * SLAB + first_column + column, op.n.size - 1)
            k += step * K_TILE
            known = op.batch.at(batch) | op.n.at(n)
            value = evaluate(node, known | op.k.at(cuda.least(k, op.k.size - 1)))
            return cuda.bind(cuda.select(k < op.k.size, value, lang.cast(0, lang.type_of(value))))

        def put(offset: Expr, bits: Expr) -> None:
            evaluate.store(self._place, record + offset // 4, [lang.cast(bits, "int32")])

        pairs = 16 // stored.bits
        for index in range(self._value_bytes // 4 // cuda.WARPGROUP):
            places = [cuda.fragment_position(2 * pairs * index + i) for i in range(2 * pairs)]
            values = [at(op.b.quantized, column, first_k + k) for column, k in places]
            if stored.is_integer:  # Unsigned, with a pair's values in the two halves of the word.
                values = [value - stored.limits[0] for value in values[::2] + values[1::2]]
            type = DType(f"u{stored.bits}") if stored.is_integer else stored
            offset = index // 4 * _CHUNK_BYTES + grid.thread * 16 + index % 4 * 4
            put(offset, grid.pack(type, values)[0])
        for group in range(K_TILE // self.group if self._entry_words else 0):
            for i in range(2):
                where = 8 * i, group * self.group
                zero = 0 if op.b.zero is None else at(op.b.zero, *where) + self._bias
                words = grid.pack(self._type, [zero])
                if self.scale is not None:
                    words += grid.pack(self._scale_type, [at(self.scale, *where)])
                if len(words) > self._entry_words:
                    words = [words[0] | words[1] << cuda.word(16)]
                with cuda.when(grid.lane % 4 == 0):
                    for j, bits in enumerate(words, i * len(words)):
                        put(self._entry_offset(grid, group) + 4 * j, bits)


def _permute(bits: Expr, selector: int) -> Expr:
    return cuda.asm_value("uint32", f"prmt.b32 %0, %1, %1, {selector}", bits)
