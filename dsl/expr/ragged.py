"""Ragged batches: rows that offsets cut into segments, and writes to places that are data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, Var, cast, clamp, read, shape_of
from tilewright.dsl.expr.reductions import reduced


@dataclass(frozen=True)
class Scatter:
    """For each step of `rows` and of `columns`, `where` a condition holds: `name[at] = value`.

    Only the value and its index vary along a row. A reduction that it reads is the row's own.
    """

    name: str
    rows: Mapping[Var, int]
    columns: Mapping[Var, int]
    at: Sequence[Expr]
    value: Expr
    where: Expr | None = None


def boundaries(offsets: Tensor, total: int) -> Tensor:
    """Where each segment of `total` rows starts, and where the last ends.

    Each offset is kept within 0 and the total, and raised to those before it. The rows before the
    first offset and after the last are segments too, so offset s starts segment s + 1.
    """
    (count,), end = shape_of(offsets), cast(total, "int32")

    def term(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        earlier = tirx.Select(k[0] < at[0], clamp(read(offsets, *k), 0, end), 0)
        return tirx.Select(at[0] > count, end, earlier)

    return reduced([count + 2], [count], term, f"{offsets.name}_starts", tirx.Max)


def segments(starts: Tensor, total: int, step: int = 1, spare: int = 0) -> Tensor:
    """The segment of each row, given the `boundaries`.

    Or, with a `step` and one `spare`, that of each tile of so many rows: segment s has the tiles
    from `starts[s] // step + s` on, which are enough for its rows and at most one too many.
    """
    count = shape_of(starts)[0] - 1

    def term(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        following = k[0] + 1
        return cast(read(starts, following) // step + following * spare <= at[0], "int32")

    name = "tile_segments" if spare else "segments"
    return reduced([total // step + count * spare], [count - 1], term, name)
