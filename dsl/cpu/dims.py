"""Tile space: each dimension of a problem, cut into nested axes.

    rows = Dim("m", 197)
    block, tile, row = rows.split(mo=96, mt=6, r=1, edge="mt")

Stages are declared and scheduled over whole tiles, as if 197 were 288, so every loop is
rectangular and every access between stages is affine. Lowering then takes the excess away again
(`edges.py`): loops stop where the dimension does, and the last, partial step of the `edge` axis
gets its own copy of the code, in which the remainder is a constant.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import gcd

from tvm import tirx

from tilewright.dsl.expr import INDEX, Expr, Var, index

UNBOUNDED = 1 << 40
"""What scheduling takes for the size of a dimension that is known only at run time."""


class Dim:
    """`index` stands for the position along it, in whichever of its axes a stage has."""

    def __init__(self, name: str, size: int | Var) -> None:
        self.size, self.multiple = size, 1
        self.bound: int = size if isinstance(size, int) else UNBOUNDED
        self.index = tirx.Var(name, INDEX)
        self.rest = tirx.Var(f"{name}_rest", INDEX)

    def limit(self, size: Expr, multiple: int) -> None:
        """Use only its first `size` elements: some multiple of `multiple`, known at run time."""
        self.size, self.multiple = size, multiple

    def remainders(self, unit: int) -> Sequence[int]:
        """What may be left after the whole steps of `unit` elements."""
        if isinstance(self.size, int):
            return [self.size % unit] if self.size % unit else []
        step = gcd(self.multiple, unit)
        return range(step, unit, step)

    def whole(self, grain: int = 1) -> "Axis":
        """One axis over all of it."""
        return Axis(self.index.name, self, None, 1, -(-self.bound // grain) * grain, grain=grain)

    def split(self, edge: str | None = None, **units: int) -> tuple["Axis", ...]:
        """Axes, outermost first, that each step by a number of elements dividing the one before."""
        axes: list[Axis] = []
        for name, unit in units.items():
            parent = axes[-1] if axes else None
            extent = parent.unit // unit if parent else -(-self.bound // unit)
            axes.append(Axis(name, self, parent, unit, extent, is_edge=name == edge))
        return tuple(axes)

    def position(self, axes: Iterable["Axis"]) -> Expr:
        return sum((axis.var * axis.unit for axis in axes if axis.dim is self), index(0))


@dataclass(eq=False)
class Axis:
    """A loop of `extent` steps of `unit` elements, within one step of `parent`.

    Where the dimension ends, the loop still runs to a multiple of `grain` steps.
    """

    name: str
    dim: Dim
    parent: "Axis | None"
    unit: int
    extent: int
    is_edge: bool = False
    grain: int = 1
    var: Var = field(init=False)

    def __post_init__(self) -> None:
        self.var = tirx.Var(self.name, INDEX)

    def within(self, name: str, unit: int = 1, grain: int = 1) -> "Axis":
        """Another way to walk through one step of this axis."""
        return Axis(name, self.dim, self, unit, self.unit // unit, grain=grain)

    def enclose(self, name: str, unit: int) -> "Axis":
        """Put a new axis between this one and its parent, before any stage has either."""
        assert self.parent is not None
        self.parent, self.extent = self.parent.within(name, unit), unit // self.unit
        return self.parent

    def lanes(self, name: str = "lane") -> "Axis":
        """The elements of one step, all of them even past the end: guard them with `inside`."""
        return self.within(name, grain=self.unit)

    def inside(self, offset: int = 0) -> Expr | None:
        """Whether this position under an edge axis lies within the dimension; None if all do."""
        edge, position = self, index(offset)
        while not edge.is_edge:
            assert edge.parent is not None, f"{self.name} does not lie under an edge axis"
            edge, position = edge.parent, position + edge.var * edge.unit
        return position < self.dim.rest if self.dim.remainders(edge.unit) else None
