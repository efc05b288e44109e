"""Tiles of shared memory, and the matrices that the tensor memory accelerator moves them from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import Grid, TensorMap
from tilewright.dsl.expr import Expr, all_of, cast
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.statements import bind, select, when
from tilewright.dsl.gpu.tiles import Multicast
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.sizes import Size, generic, larger, typical
from tilewright.targets.cuda.hardware import LINE
from tilewright.targets.sizes import ceil_div

Dimension = tuple[int, int]
"""A size and a stride in elements."""

_STRIDE_BYTES = 16
_BATCH_DIMENSIONS = 3
_MAX_SIZE, _MAX_BOX = 1 << 31, 256
_SHORT_BOXES = (64, 16)


@dataclass(frozen=True)
class SharedTile:
    """`lines` of `width` bytes, kept as swizzled panels that are each 128 bytes wide."""

    address: Expr
    lines: int
    width: int

    @property
    def panels(self) -> int:
        return ceil_div(self.width, LINE)

    @property
    def nbytes(self) -> int:
        return self.panels * self.lines * LINE

    def offset(self, line: Expr, byte: Expr) -> Expr:
        """Where a line starts to reach a byte, before swizzling."""
        return (byte // LINE * self.lines + line) * LINE + byte % LINE


ALONE = Multicast()


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices with contiguous lines. Reads outside give 0; writes there are dropped.

    Each of `batch` is a dimension and the number of flat batch indices that one of its steps spans.
    """

    place: GlobalTensor
    width: int
    lines: Dimension
    batch: tuple[tuple[Dimension, int], ...] = ()

    @classmethod
    def find(
        cls,
        place: GlobalTensor,
        batch: Sequence[Dimension],
        lines: Sequence[Dimension],
        width: Sequence[Dimension],
    ) -> "Matrix | None":
        """The matrix whose three flat indices span these dimensions, if TMA can take it."""
        bits = place.spec.type.bits
        across, down = _merged(width) or [(1, 1)], _merged(lines) or [(1, LINE)]
        outer, span = [], 1
        for size, stride in reversed(_merged(batch)):
            outer += [((size, stride), span)] if stride else []
            span *= size
        strided = [*down, *(dimension for dimension, _ in outer)]
        if (
            bits not in (8, 16, 32)
            or len(across) + len(down) > 2
            or across[0][1] != 1
            or len(outer) > _BATCH_DIMENSIONS
            or any(
                generic(stride) <= 0 or stride * bits // 8 % _STRIDE_BYTES for _, stride in strided
            )
            or any(typical(size) >= _MAX_SIZE for size, _ in across + strided)
        ):
            return None
        return cls(place, across[0][0], down[0], tuple(outer))

    @property
    def itemsize(self) -> int:
        return self.place.spec.type.bits // 8

    def map(self, lines: int, width: int = LINE) -> TensorMap:
        """For boxes of `width` bytes, which are swizzled if that is a whole line."""
        outer = [self.lines, *(dimension for dimension, _ in self.batch)]
        return TensorMap(
            self.place,
            (self.width, *(size for size, _ in outer)),
            tuple(stride for _, stride in outer),
            (width // self.itemsize, lines, *(1 for _ in self.batch)),
            LINE if width == LINE else 0,
        )

    def load(
        self,
        grid: Grid,
        tile: SharedTile,
        at: Sequence[Expr],
        barrier: Expr,
        multicast: Multicast = ALONE,
        trimmed: bool = False,
        end: Expr | None = None,
    ) -> None:
        """Start filling a tile from `at`, a batch index, line and element. Blocks that share the
        tile each fetch some of its lines for all. If `trimmed`, lines past the matrix are left as
        they were, as TMA is slower to fill one with zeros than to fetch one. With an `end`,
        only the `lines_fetched` to reach that line arrive."""
        batch, line, element = at
        lines, total = tile.lines // multicast.count, self.lines[0]
        line = line + multicast.rank * lines
        boxes: dict[int, Expr | None] = {lines: None}
        if lines > _MAX_BOX or tile.lines % (8 * multicast.count):
            raise UnsupportedError(
                f"TMA loads a multiple of 8 lines of a tile, and at most {_MAX_BOX}, for each "
                f"block that shares it; this tile has {tile.lines} for {multicast.count}"
            )
        if trimmed and isinstance(total, Size):  # Each call gives the last box its own height.
            whole = line + lines <= total
            boxes = {
                lines: whole,
                larger(total % lines, 1): all_of([line < total, line + lines > total]),
            }
        elif trimmed:
            boxes = {lines: line + lines <= total} if total >= lines else {}
            boxes |= {total % lines: line == total // lines * lines} if total % lines else {}
        if end is not None:
            fetched = bind(lines_fetched(lines, end - line))
            boxes = {n: fetched == n for n in (lines, *_SHORT_BOXES) if n <= lines}
        for height, condition in boxes.items():
            with when(condition):
                for panel in range(tile.panels):
                    start = batch, line, element + panel * LINE // self.itemsize
                    target = tile.address + tile.offset(multicast.rank * lines, panel * LINE)
                    fetch(
                        grid, self.map(height), target, self._coordinates(start), barrier, multicast
                    )

    def store(self, grid: Grid, address: Expr, lines: int, width: int, at: Sequence[Expr]) -> None:
        """Start writing one box, as a part of the bulk group that is committed next."""
        coordinates = self._coordinates(at)
        rank, coordinates = len(coordinates), _narrow(coordinates)
        text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
        operands = f"[%0, {ptx.group(2, rank)}], [%1]"
        ptx.run(
            f"{text} {operands}", grid.descriptor(self.map(lines, width)), address, *coordinates
        )

    def prefetch(self, grid: Grid, lines: int, width: int, at: Sequence[Expr]) -> None:
        """Start bringing so many lines of `width` elements into L2."""
        (batch, line, element), map = at, grid.descriptor(self.map(lines))
        for first in range(0, width, LINE // self.itemsize):
            corner = _narrow(self._coordinates((batch, line, element + first)))
            text = f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global"
            ptx.run(f"{text} [%0, {ptx.group(1, len(corner))}]", map, *corner)

    def _coordinates(self, at: Sequence[Expr]) -> list[Expr]:
        batch, line, element = at
        return [element, line, *(batch // span % size for (size, _), span in self.batch)]


def lines_fetched(lines: int, wanted: Expr) -> Expr:
    """The height of the shortest box that holds the `wanted` ones among a tile's `lines`."""
    height = cast(lines, "int32")
    for short in (n for n in _SHORT_BOXES if n < lines):
        height = select(wanted <= short, short, height)
    return height


def fetch(
    grid: Grid,
    map: TensorMap,
    target: Expr,
    coordinates: Sequence[Expr],
    barrier: Expr,
    multicast: Multicast,
    taps: Sequence[Expr] = (),
) -> None:
    """Start loading one box. `taps` are the offsets within the window of an im2col map."""
    rank, map = len(coordinates), replace(map, rounds=map.place.spec.type is DType.F32)
    text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global"
    text += f"{'.im2col' if taps else ''}.mbarrier::complete_tx::bytes"
    operands = f"[%0], [%1, {ptx.group(3, rank)}], [%2]"
    values = [target, grid.descriptor(map), barrier, *_narrow(coordinates)]
    if taps:
        operands += f", {ptx.group(len(values), len(taps))}"
        values += [cast(tap, "uint16") for tap in taps]
    if multicast.count > 1:
        text, operands = f"{text}.multicast::cluster", f"{operands}, %{len(values)}"
        values.append(cast(multicast.mask, "uint16"))
    ptx.run(f"{text} {operands}", *values)


def bulk_copy(target: Expr, source: Expr, size: int, barrier: Expr) -> None:
    """Start copying `size` contiguous bytes from global to shared memory. They count towards the
    `barrier`, such as `pipeline.full[stage]`. Both addresses and the size are multiples of 16."""
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    ptx.run(f"{text} [%0], [%1], {size}, [%2]", target, source, barrier)


def _narrow(coordinates: Sequence[Expr]) -> list[Expr]:
    return [x if isinstance(x, int) else cast(x, "int32") for x in coordinates]


def _merged(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """As few dimensions as make the same flat index, outermost first."""
    merged: list[Dimension] = []
    for size, stride in dimensions:
        if size in (0, 1):
            continue
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        else:
            merged.append((size, stride))
    return merged
