"""Tensor intrinsics over vector registers, and the forms of them that every CPU has."""

from collections.abc import Callable
from functools import cache

from tvm import tirx

from tilewright.dsl.cpu.intrinsics.tensor import BufferSpec, TensorIntrinsic
from tilewright.dsl.cpu.intrinsics.words import code_type, product, word_of, word_type
from tilewright.dsl.cpu.math import fma
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.expr import Expr, Stmt, index, vector_type
from tilewright.targets.instructions import Mma

MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]

_INSTRUCTIONS: dict[str, MultiplyAdd] = {}


def dot_instruction(name: str) -> Callable[[MultiplyAdd], MultiplyAdd]:
    """Register `lowering(totals, left, right)`, over whole registers, for one of DOTS."""

    def register(lowering: MultiplyAdd) -> MultiplyAdd:
        _INSTRUCTIONS[name] = lowering
        return lowering

    return register


@dot_instruction("fma")
@dot_instruction("fma64")
def _fma(totals: Expr, left: Expr, right: Expr) -> Expr:
    return fma(left, right, totals)


@dot_instruction("mla")
def _mla(totals: Expr, left: Expr, right: Expr) -> Expr:
    return totals + left * right


def _all(lanes: int) -> Expr:
    return tirx.Ramp(index(0), index(1), lanes)


@cache
def vector_dot(dot: Mma, lanes: int) -> TensorIntrinsic:
    """totals[lane] += left . right[lane], with one word broadcast to every lane."""

    def meaning(totals: Buffer, left: Buffer, right: Buffer, lane: Expr) -> Stmt:
        term = product(dot, left[index(0)], right[lane])
        return tirx.BufferStore(totals, totals[lane] + term, [lane])

    def lowering(totals: Buffer, left: Buffer, right: Buffer) -> Stmt:
        sums, words = (tirx.BufferLoad(held, [_all(lanes)]) for held in (totals, right))
        added = _INSTRUCTIONS[dot.name](sums, tirx.Broadcast(left[index(0)], lanes), words)
        return tirx.BufferStore(totals, added, [_all(lanes)])

    word = word_type(dot)
    operands = (
        BufferSpec((lanes,), code_type(dot.accumulator)),
        BufferSpec((1,), word),
        BufferSpec((lanes,), word),
    )
    return TensorIntrinsic(f"{dot.name}_x{lanes}", operands, {"lane": lanes}, meaning, lowering)


@cache
def lanewise_dot(dot: Mma, lanes: int) -> TensorIntrinsic:
    """totals[lane] += left[lane] . right[lane]."""

    def meaning(totals: Buffer, left: Buffer, right: Buffer, lane: Expr) -> Stmt:
        term = product(dot, left[lane], right[lane])
        return tirx.BufferStore(totals, totals[lane] + term, [lane])

    def lowering(*registers: Buffer) -> Stmt:
        every = [_all(lanes)]
        added = _INSTRUCTIONS[dot.name](*(tirx.BufferLoad(held, every) for held in registers))
        return tirx.BufferStore(registers[0], added, every)

    types = code_type(dot.accumulator), word_type(dot), word_type(dot)
    operands = [BufferSpec((lanes,), type) for type in types]
    name = f"lanewise_{dot.name}_x{lanes}"
    return TensorIntrinsic(name, operands, {"lane": lanes}, meaning, lowering)


@cache
def word_transpose(dot: Mma, lanes: int) -> TensorIntrinsic:
    """columns[word, lane] = that word of rows[lane]: a square, in log2(lanes) shuffle rounds."""
    word = word_type(dot)

    def meaning(columns: Buffer, rows: Buffer, at: Expr, lane: Expr) -> Stmt:
        codes = [rows[lane, at * dot.k_pack + d] for d in range(dot.k_pack)]
        return tirx.BufferStore(columns, word_of(codes, dot.b.bits), [at, lane])

    def lowering(columns: Buffer, rows: Buffer) -> Stmt:
        statements: list[Stmt] = []

        def named(value: Expr) -> Expr:
            statements.append(tirx.Bind(name := tirx.Var("row", value.ty), value))
            return name

        loads = (tirx.BufferLoad(rows, [index(i), _all(lanes * dot.k_pack)]) for i in range(lanes))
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

    rows = BufferSpec((lanes, lanes * dot.k_pack), code_type(dot.b))
    return TensorIntrinsic(
        f"transpose_{code_type(dot.b)}_x{lanes}",
        (BufferSpec((lanes, lanes), word), rows),
        {"word": lanes, "lane": lanes},
        meaning,
        lowering,
    )
