"""The operands of a contraction as matrices that TMA can load."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.cuda import wgmma
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.tma import ALONE, Dimension, Matrix, SharedTile, lines_fetched
from tilewright.dsl.expr import (
    Expr,
    as_read,
    cast,
    compute,
    constant_of,
    guarded,
    index,
    simplify,
    sized_stride_of,
    substitute,
    variables,
)
from tilewright.dsl.expr.indices import recombined
from tilewright.dsl.gpu.evaluate import Evaluator, offset_of
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.loops import Loops, is_constant
from tilewright.dsl.gpu.tiles import Multicast
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.dsl.patterns.grouped import GroupedContraction
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.tensor import TensorSpec
from tilewright.targets.cuda.hardware import LINE
from tilewright.targets.sizes import ceil_div


class Operand:
    """A or B in device memory, which TMA loads in `k_tiles` steps of `k_tile` elements along K.

    `Loops.operand` gives it. If it is `transposed`, its contiguous lines run along M or N. What
    lies past the end of K arrives as zeros.
    """

    def __init__(self, matrix: Matrix, k_tile: int, transposed: bool = False) -> None:
        self.matrix, self.k_tile, self.transposed = matrix, k_tile, transposed
        self.trimmed = not transposed  # Only lines of the sum need zeros past the end.
        self.k_tiles = ceil_div(matrix.lines[0] if transposed else matrix.width, k_tile)

    @property
    def type(self) -> DType:
        """The type of its elements."""
        return self.matrix.place.spec.type

    def depth(self, evaluate: Evaluator, batch: Expr) -> Expr:
        """How many of the `k_tiles` steps are needed at a batch index. The others add zeros."""
        return self.k_tiles

    def needed(self, evaluate: Evaluator, batch: Expr, number: Expr) -> Expr:
        """Which step is that `number` among those that `depth` counts."""
        return number

    def tile(self, address: Expr, size: int) -> SharedTile:
        """A tile in shared memory, at an address, for `size` rows of A or columns of B."""
        lines, width = (self.k_tile, size) if self.transposed else (size, self.k_tile)
        return SharedTile(address, lines, width * self.matrix.itemsize)

    def load(
        self,
        grid: Grid,
        tile: SharedTile,
        at: Sequence[Expr],
        barrier: Expr,
        multicast: Multicast = ALONE,
    ) -> None:
        """Start loading a tile from `at`: a batch index, a row or column, and a position along K.

        For A of a grouped matmul, the tile's `end` may follow. Few rows past it are then loaded.
        """
        batch, outer, k, *end = at
        where = (k, outer) if self.transposed else (outer, k)
        self.matrix.load(grid, tile, (batch, *where), barrier, multicast, self.trimmed, *end)

    def arriving(self, size: int, outer: Expr, end: Expr | None = None, parts: int = 1) -> Expr:
        """The bytes that `load` brings of `size` rows or columns, from `outer` on.

        With an `end`, give the number of blocks that multicast their `parts` of the tile.
        """
        tile, part = self.tile(0, size), size // parts
        if end is not None:
            lines = sum(lines_fetched(part, end - outer - first) for first in range(0, size, part))
            return lines * (tile.panels * LINE)
        if not self.trimmed:
            return tile.nbytes
        lines = tirx.max(tirx.min(self.matrix.lines[0] - outer, size), 0)
        return cast(lines, "int32") * (tile.panels * LINE)

    def descriptor(self, tile: SharedTile, first: Expr = 0) -> wgmma.Descriptor:
        """A loaded tile as wgmma reads it, from its `first` row or column on."""
        return wgmma.Descriptor(tile, self.type, self.transposed, first)


def matrix_at(place: GlobalTensor, at: Sequence[Expr], *roles: Axes) -> Matrix | None:
    """The matrix of the elements at an index, as the batch, line and width axes vary."""
    extents = {var: size for axes in roles for var, size in axes.extents.items()}
    offset = recombined(simplify(offset_of(place.spec, at), extents))
    dimensions: list[list[Dimension]] = []
    for axes in roles:
        strides = [(size, sized_stride_of(offset, var)) for var, size in axes.extents.items()]
        dimensions.append([(size, stride) for size, stride in strides if stride is not None])
    start = constant_of(simplify(substitute(offset, dict.fromkeys(extents, index(0)))))
    linear = sum(map(len, dimensions)) == len(extents)
    return Matrix.find(place, *dimensions) if linear and start == 0 else None


def operand(
    loops: Loops[Grid], op: Contraction, which: str, type: DType, k_tile: int, copy: bool, pad: bool
) -> Operand:
    if which not in ("a", "b") or k_tile < 1 or k_tile * type.bits % (8 * wgmma.K_BYTES):
        raise InputError(
            f'an operand is "a" or "b", in tiles of a multiple of {wgmma.K_BYTES} bytes along K, '
            f"not {which!r} in tiles of {k_tile} {type}"
        )
    found = _operand(loops, op, which, type, k_tile, copy, pad)
    # A group's tiles start at any row, so the last of them has no height that is known here.
    found.trimmed &= not (which == "a" and isinstance(op, GroupedContraction))
    return found


def _operand(
    loops: Loops[Grid], op: Contraction, which: str, type: DType, k_tile: int, copy: bool, pad: bool
) -> Operand:
    grouped = isinstance(op, GroupedContraction)
    factor, outer = (op.a, op.m) if which == "a" else (op.b, op.n)
    why = f"it is not simply an argument of type {type}"
    if (found := as_read(factor.quantized)) and factor.type is type and factor.inside is None:
        place = loops.place(found[0])
        why = (
            f"{found[0].name} must be a whole matrix, contiguous along K (or, with 16 bits, M or N)"
            f", whose other strides are multiples of 16 bytes; it has {place.spec.layout.strides} "
            f"elements of {type}"
        )
        if not pad and (grouped or not (copy and is_constant(op, factor.quantized))):
            if matrix := matrix_at(place, found[1], op.batch, outer, op.k):
                return Operand(matrix, k_tile)
            transposes = type.bits == 16 and not (grouped and which == "a")
            if transposes and (matrix := matrix_at(place, found[1], op.batch, op.k, outer)):
                return Operand(matrix, k_tile, transposed=True)
    if not copy:
        raise UnsupportedError(f"TMA cannot load {which.upper()}: {why}; give copy=True to copy it")
    return copied(loops, op, guarded(factor.inside, factor.quantized), outer, op.k, type, k_tile)


def copied(
    loops: Loops[Grid],
    op: Contraction,
    element: Expr,
    outer: Axes,
    inner: Axes,
    type: DType,
    k_tile: int,
) -> Operand:
    """An operand that a launch fills with each `element`, in lines along the `inner` axes."""
    batches = op.batch.size if variables(element) & op.batch.extents.keys() else 1
    width = ceil_div(inner.size * type.bits, 8 * LINE) * 8 * LINE // type.bits

    def value(batch: Expr, line: Expr, k: Expr) -> Expr:
        each = substitute(element, op.batch.at(batch) | outer.at(line) | inner.at(k))
        return each if width == inner.size else tirx.if_then_else(k < inner.size, each, 0)

    shape, constant = (batches, outer.size, width), is_constant(op, element)
    place = loops.allocate(TensorSpec.plain(shape, type), constant)
    loops.store_elements(compute(shape, value, "copy"), place, packing=constant)
    matrix = Matrix.find(
        place, [(batches, outer.size * width)], [(outer.size, width)], [(width, 1)]
    )
    assert matrix is not None
    return Operand(matrix, k_tile)
