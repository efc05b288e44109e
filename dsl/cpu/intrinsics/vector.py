"""Tensor intrinsics over vector registers, and the forms of them that every CPU has."""

from collections.abc import Callable
from functools import cache

from tvm import tirx

from tilewright.dsl.cpu.intrinsics.tensor import BufferSpec, TensorIntrinsic
from tilewright.dsl.cpu.intrinsics.words import element_type, product, word_of, word_type
from tilewright.dsl.cpu.math import fma
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.expr import Expr, Stmt, Store, index, vector_type
from tilewright.targets.instructions import Mma

MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]

LOWERINGS: dict[str, MultiplyAdd] = {}


def mma_lowering(name: str) -> Callable[[MultiplyAdd], MultiplyAdd]:
    """Register `lowering(acc, a, b)`, over whole registers, for one of `MMAS`."""

    def register(lowering: MultiplyAdd) -> MultiplyAdd:
        LOWERINGS[name] = lowering
        return lowering

    return register


@mma_lowering("fma")
@mma_lowering("fma64")
def _fma(acc: Expr, a: Expr, b: Expr) -> Expr:
    return fma(a, b, acc)


@mma_lowering("mla")
def _mla(acc: Expr, a: Expr, b: Expr) -> Expr:
    return acc + a * b


def _all(lanes: int) -> Expr:
    return tirx.Ramp(index(0), index(1), lanes)


@cache
def vector_mma(mma: Mma, lanes: int) -> TensorIntrinsic:
    """acc[lane] += a . b[lane], with one packed K group of A broadcast to every lane."""

    def meaning(acc: Buffer, a: Buffer, b: Buffer, lane: Expr) -> Store:
        term = product(mma, a[index(0)], b[lane])
        return tirx.BufferStore(acc, acc[lane] + term, [lane])

    def lowering(acc: Buffer, a: Buffer, b: Buffer) -> Stmt:
        sums, words = (tirx.BufferLoad(held, [_all(lanes)]) for held in (acc, b))
        added = LOWERINGS[mma.name](sums, tirx.Broadcast(a[index(0)], lanes), words)
        return tirx.BufferStore(acc, added, [_all(lanes)])

    word = word_type(mma)
    operands = (
        BufferSpec((lanes,), element_type(mma.accumulator)),
        BufferSpec((1,), word),
        BufferSpec((lanes,), word),
    )
    return TensorIntrinsic(f"{mma.name}_x{lanes}", operands, {"lane": lanes}, meaning, lowering)


@cache
def lanewise_mma(mma: Mma, lanes: int) -> TensorIntrinsic:
    """acc[lane] += a[lane] . b[lane]."""

    def meaning(acc: Buffer, a: Buffer, b: Buffer, lane: Expr) -> Store:
        term = product(mma, a[lane], b[lane])
        return tirx.BufferStore(acc, acc[lane] + term, [lane])

    def lowering(*registers: Buffer) -> Stmt:
        every = [_all(lanes)]
        added = LOWERINGS[mma.name](*(tirx.BufferLoad(held, every) for held in registers))
        return tirx.BufferStore(registers[0], added, every)

    types = element_type(mma.accumulator), word_type(mma), word_type(mma)
    operands = [BufferSpec((lanes,), type) for type in types]
    name = f"lanewise_{mma.name}_x{lanes}"
    return TensorIntrinsic(name, operands, {"lane": lanes}, meaning, lowering)


@cache
def word_transpose(mma: Mma, lanes: int) -> TensorIntrinsic:
    """columns[word, lane] = that word of rows[lane]: a square, in log2(lanes) shuffle rounds."""
    word = word_type(mma)

    def meaning(columns: Buffer, rows: Buffer, at: Expr, lane: Expr) -> Store:
        values = [rows[lane, at * mma.k_pack + d] for d in range(mma.k_pack)]
        return tirx.BufferStore(columns, word_of(values, mma.b.bits), [at, lane])

    def lowering(columns: Buffer, rows: Buffer) -> Stmt:
        statements: list[Stmt] = []

        def named(value: Expr) -> Expr:
            statements.append(tirx.Bind(name := tirx.Var("row", value.ty), value))
            return name

        loads = (tirx.BufferLoad(rows, [index(i), _all(lanes * mma.k_pack)]) for i in range(lanes))
        vectors = [named(tirx.reinterpret(vector_type(word, lanes), load)) for load in loads]
        for bit in (1 << power for power in range(lanes.bit_length() - 1)):
            # Each round swaps one bit of the row's number with the same bit of the lane's.
            low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
            high = [position + bit for position in low]
            vectors = [
                named(tirx.Shuffle([vectors[i & ~bit], vectors[i | bit]], high if i & bit else low))
                for i in range(lanes)
            ]
        stores = (
            tirx.BufferStore(columns, v, [index(i), _all(lanes)]) for i, v in enumerate(vectors)
        )
        return tirx.SeqStmt([*statements, *stores])

    rows = BufferSpec((lanes, lanes * mma.k_pack), element_type(mma.b))
    return TensorIntrinsic(
        f"transpose_{element_type(mma.b)}_x{lanes}",
        (BufferSpec((lanes, lanes), word), rows),
        {"word": lanes, "lane": lanes},
        meaning,
        lowering,
    )
