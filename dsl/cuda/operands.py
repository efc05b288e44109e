"""The factors of a contraction as matrices that TMA can load, and what is left for the epilogue."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import ir, tirx

from tilewright.dsl.cuda import wgmma
from tilewright.dsl.cuda.evaluate import offset_of
from tilewright.dsl.cuda.grid import GlobalTensor, Grid
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.stages import store_elements, store_reduction
from tilewright.dsl.cuda.tma import ALONE, Dimension, Matrix, Share, Tile
from tilewright.dsl.expr import (
    Expr,
    as_read,
    compute,
    constant_of,
    find,
    index,
    read,
    simplify,
    stride_of,
    substitute,
    variables,
)
from tilewright.dsl.expr.declaration import summed
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec
from tilewright.targets.cuda.hardware import LINE, ceil_div


class Source:
    """A factor, `depth` elements of the sum at a time. If `transposed`, lines run across it."""

    def __init__(self, matrix: Matrix, depth: int, transposed: bool = False) -> None:
        self.matrix, self.depth, self.transposed = matrix, depth, transposed
        self.trimmed = not transposed  # Only lines of the sum need zeros past the end.
        self.steps = ceil_div(matrix.lines[0] if transposed else matrix.width, depth)

    @property
    def type(self) -> DType:
        return self.matrix.place.spec.type

    def tile(self, address: Expr, size: int) -> Tile:
        """Room for `size` rows of a left factor, or columns of a right one."""
        lines, width = (self.depth, size) if self.transposed else (size, self.depth)
        return Tile(address, lines, width * self.matrix.itemsize)

    def load(
        self, grid: Grid, tile: Tile, at: Sequence[Expr], barrier: Expr, share: Share = ALONE
    ) -> None:
        """`at` is a batch index, a row or column, and a position along the sum."""
        batch, outer, k = at
        where = (k, outer) if self.transposed else (outer, k)
        self.matrix.load(grid, tile, (batch, *where), barrier, share, self.trimmed)

    def arriving(self, size: int, outer: Expr) -> Expr:
        """The bytes that `load` brings of `size` rows or columns, from `outer` on."""
        tile = self.tile(0, size)
        if not self.trimmed:
            return tile.nbytes
        return tirx.max(tirx.min(self.matrix.lines[0] - outer, size), 0) * (tile.panels * LINE)

    def operand(self, tile: Tile, first: Expr = 0) -> wgmma.Descriptor:
        return wgmma.Descriptor(tile, self.type, self.transposed, first)


def matrix_at(place: GlobalTensor, at: Sequence[Expr], *roles: Axes) -> Matrix | None:
    """The matrix of the elements at an index, as the batch, line and width axes vary."""
    extents = {var: size for axes in roles for var, size in axes.extents.items()}
    offset = simplify(offset_of(place.spec, at), extents)
    dimensions: list[list[Dimension]] = []
    for axes in roles:
        strides = [(size, stride_of(offset, var)) for var, size in axes.extents.items()]
        dimensions.append([(size, stride) for size, stride in strides if stride is not None])
    start = constant_of(simplify(substitute(offset, dict.fromkeys(extents, index(0)))))
    linear = sum(map(len, dimensions)) == len(extents)
    return Matrix.find(place, *dimensions) if linear and start == 0 else None


def is_constant(op: Contraction, value: Expr) -> bool:
    reads = (found for call in find(value, ir.Call) if (found := as_read(call)))
    return all(tensor.name in op.problem.constants for tensor, _ in reads)


def source(
    program: CudaProgram, op: Contraction, factor: Factor, outer: Axes, type: DType, depth: int
) -> Source:
    """A factor's codes as they lie, if TMA and wgmma can take that; otherwise a copy of them,
    which is made once if they are constant. `outer` is the rows or the columns."""
    found, constant = as_read(factor.quantized), is_constant(op, factor.quantized)
    if found and factor.type is type and factor.inside is None and not constant:
        place = program.places[found[0].name]
        if matrix := matrix_at(place, found[1], op.batch, outer, op.k):
            return Source(matrix, depth)
        if type.bits == 16 and (matrix := matrix_at(place, found[1], op.batch, op.k, outer)):
            return Source(matrix, depth, transposed=True)
    return copied(program, op, padded_codes(factor), outer, op.k, type, depth)


def copied(
    program: CudaProgram,
    op: Contraction,
    codes: Expr,
    outer: Axes,
    inner: Axes,
    type: DType,
    depth: int,
) -> Source:
    """A source that a grid of its own fills with `codes`, in lines along the `inner` axes."""
    batches = op.batch.size if variables(codes) & op.batch.extents.keys() else 1
    width = ceil_div(inner.size * type.bits, 8 * LINE) * 8 * LINE // type.bits

    def value(batch: Expr, line: Expr, k: Expr) -> Expr:
        code = substitute(codes, op.batch.at(batch) | outer.at(line) | inner.at(k))
        return code if width == inner.size else tirx.if_then_else(k < inner.size, code, 0)

    shape, constant = (batches, outer.size, width), is_constant(op, codes)
    place = program.allocate(TensorSpec.plain(shape, type), constant)
    store_elements(program, compute(shape, value, "copy"), place, packs=constant)
    matrix = Matrix.find(
        place, [(batches, outer.size * width)], [(outer.size, width)], [(width, 1)]
    )
    assert matrix is not None
    return Source(matrix, depth)


def padded_codes(factor: Factor) -> Expr:
    return replace(factor, zero=None).unscaled()


def without_zero_points(program: CudaProgram, op: Contraction, total: Expr) -> Expr:
    """Turn a sum of products of codes into that of (a - x)(b - y), as ab - ya - xb + xy."""
    x, y = op.a.zero, op.b.zero
    if y is not None:
        total = total - y * _code_sum(program, op, op.a, op.m)
    if x is not None:
        total = total - x * _code_sum(program, op, op.b, op.n)
    return total if x is None or y is None else total + x * y * op.k.size


def _code_sum(program: CudaProgram, op: Contraction, factor: Factor, outer: Axes) -> Expr:
    axes = {**op.batch.extents, **outer.extents}

    def term(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        values = zip([*axes, *op.k.extents], [*at[1:], *k], strict=True)
        return substitute(padded_codes(factor), dict(values))

    sums = summed((1, *axes.values()), list(op.k.extents.values()), term, "code_sums")
    store_reduction(program, sums)
    return read(sums, 0, *axes)
