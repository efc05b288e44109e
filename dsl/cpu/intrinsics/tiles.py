"""What the instructions that multiply whole tiles mean. Each processor gives their lowerings."""

from collections.abc import Callable

from tvm import tirx

from tilewright.dsl.cpu.intrinsics.tensor import BufferSpec, TensorIntrinsic
from tilewright.dsl.cpu.intrinsics.words import element_type, product, word_of
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.expr import Expr, Stmt, Store
from tilewright.targets.instructions import Mma

Lowering = Callable[..., Stmt]


def _sums(mma: Mma, scope: str = "local") -> BufferSpec:
    return BufferSpec((mma.m, mma.n), element_type(mma.accumulator), scope)


def tile_zero(name: str, mma: Mma, lowering: Lowering) -> TensorIntrinsic:
    def meaning(sums: Buffer, row: Expr, lane: Expr) -> Store:
        return tirx.BufferStore(sums, tirx.const(0, _sums(mma).type), [row, lane])

    loops = {"row": mma.m, "lane": mma.n}
    return TensorIntrinsic(f"{name}_zero", [_sums(mma)], loops, meaning, lowering)


def tile_store(name: str, mma: Mma, lowering: Lowering) -> TensorIntrinsic:
    def meaning(memory: Buffer, sums: Buffer, row: Expr, lane: Expr) -> Store:
        return tirx.BufferStore(memory, sums[row, lane], [row, lane])

    operands, loops = [_sums(mma, "global"), _sums(mma)], {"row": mma.m, "lane": mma.n}
    return TensorIntrinsic(f"{name}_store", operands, loops, meaning, lowering)


def tile_product(
    name: str, mma: Mma, lowering: Lowering, start: TensorIntrinsic, store: TensorIntrinsic
) -> TensorIntrinsic:
    """sums[row, lane] += left[row] . right[:, lane], with both operands read from memory."""
    order = -1 if mma.in_vectors else 1

    def meaning(
        sums: Buffer, left: Buffer, right: Buffer, row: Expr, word: Expr, lane: Expr
    ) -> Store:
        values = [left[row, word * mma.k_pack + d] for d in range(mma.k_pack)]
        term = product(mma, word_of(values, mma.a.bits), right[(word, lane)[::order]])
        return tirx.BufferStore(sums, sums[row, lane] + term, [row, lane])

    left = BufferSpec((mma.m, mma.k), element_type(mma.a), "global")
    right = BufferSpec((mma.k_groups, mma.n)[::order], "int32", "global")
    loops = {"row": mma.m, "word": mma.k_groups, "lane": mma.n}
    operands = [_sums(mma), left, right]
    return TensorIntrinsic(
        name, operands, loops, meaning, lowering, ("word",), start=start, store=store
    )
