"""Tiles of shared memory, and the matrices that the tensor memory accelerator moves them from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import GlobalTensor, Grid, TensorMap
from tilewright.dsl.cuda.ir import cast, when
from tilewright.dsl.expr import Expr
from tilewright.problems.dtypes import DType
from tilewright.targets.cuda.hardware import LINE, ceil_div

Dimension = tuple[int, int]
"""A size and a stride in elements."""

_STRIDE_BYTES = 16
_BATCH_DIMENSIONS = 3
_MAX_SIZE = 1 << 31


@dataclass(frozen=True)
class Tile:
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


@dataclass(frozen=True)
class Share:
    """This block is number `rank` of the `count` in `mask` that want the same tile."""

    count: int = 1
    rank: Expr = 0
    mask: Expr = 1


ALONE = Share()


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
            or any(stride <= 0 or stride * bits // 8 % _STRIDE_BYTES for _, stride in strided)
            or any(size >= _MAX_SIZE for size, _ in across + strided)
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
        tile: Tile,
        at: Sequence[Expr],
        barrier: Expr,
        share: Share = ALONE,
        trimmed: bool = False,
    ) -> None:
        """Start filling a tile from `at`, a batch index, line and element. Blocks that share the
        tile each fetch some of its lines for all. If `trimmed`, lines past the matrix are left as
        they were, as TMA is slower to fill one with zeros than to fetch one."""
        batch, line, element = at
        lines, total = tile.lines // share.count, self.lines[0]
        line, boxes = line + share.rank * lines, {lines: True}
        if trimmed:
            boxes = {lines: line + lines <= total} if total >= lines else {}
            boxes |= {total % lines: line == total // lines * lines} if total % lines else {}
        for height, condition in boxes.items():
            with when(condition):
                for panel in range(tile.panels):
                    start = batch, line, element + panel * LINE // self.itemsize
                    target = tile.address + tile.offset(share.rank * lines, panel * LINE)
                    fetch(grid, self.map(height), target, self._coordinates(start), barrier, share)

    def store(self, grid: Grid, address: Expr, lines: int, width: int, at: Sequence[Expr]) -> None:
        """Start writing one box."""
        coordinates = self._coordinates(at)
        rank = len(coordinates)
        text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
        operands = f"[%0, {ptx.group(2, rank)}], [%1]"
        ptx.run(
            f"{text} {operands}", grid.descriptor(self.map(lines, width)), address, *coordinates
        )
        ptx.run("cp.async.bulk.commit_group")

    def _coordinates(self, at: Sequence[Expr]) -> list[Expr]:
        batch, line, element = at
        return [element, line, *(batch // span % size for (size, _), span in self.batch)]


def fetch(
    grid: Grid,
    map: TensorMap,
    target: Expr,
    coordinates: Sequence[Expr],
    barrier: Expr,
    share: Share,
    taps: Sequence[Expr] = (),
) -> None:
    """Start loading one box. `taps` are the offsets within the window of an im2col map."""
    rank, map = len(coordinates), replace(map, rounds=map.place.spec.type is DType.F32)
    text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global"
    text += f"{'.im2col' if taps else ''}.mbarrier::complete_tx::bytes"
    operands = f"[%0], [%1, {ptx.group(3, rank)}], [%2]"
    values = [target, grid.descriptor(map), barrier, *coordinates]
    if taps:
        operands += f", {ptx.group(len(values), len(taps))}"
        values += [cast("uint16", tap) for tap in taps]
    if share.count > 1:
        text, operands = f"{text}.multicast::cluster", f"{operands}, %{len(values)}"
        values.append(cast("uint16", share.mask))
    ptx.run(f"{text} {operands}", *values)


def copy(target: Expr, source: Expr, size: int, barrier: Expr) -> None:
    """Start copying contiguous bytes from global to shared memory."""
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    ptx.run(f"{text} [%0], [%1], {size}, [%2]", target, source, barrier)


def _merged(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """As few dimensions as make the same flat index, outermost first."""
    merged: list[Dimension] = []
    for size, stride in dimensions:
        if size > 1 and merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    return merged
