"""Tile space: each dimension of a problem, cut into nested axes.

    rows = Dim("m", 197)
    block, tile, row = rows.split(mo=96, mt=6, r=1, specialize="mt")

Stages are declared and scheduled over whole tiles, as if 197 were 288, so every loop is
rectangular and every access between stages is affine. Lowering then takes the excess away again
(`edges.py`): loops stop where the dimension does, and the last, partial step of an axis that is
specialized gets its own copy of the code, in which the remainder is a constant.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import gcd
from numbers import Integral

from tvm import tirx

from tilewright.dsl.expr import INDEX, Expr, Index, Var, index
from tilewright.problems import sizes
from tilewright.problems.errors import UnsupportedError

UNBOUNDED = sizes.MOST
"""What scheduling takes for the size of a dimension that nothing limits."""


def check(condition: object, reason: str) -> None:
    """Refuse a step of a schedule, with a reason in its author's terms."""
    if not condition:
        raise UnsupportedError(reason)


class Dim:
    """A dimension of `size` elements, which `whole` or `split` makes into loops.

    In an expression, `index` stands for the position along it, in whichever axes a stage has.
    One that `varies` from call to call is at most `bound`, and `typical` at the sample point.
    Memory for it is reserved by its `length`, which is a number or a size.
    """

    def __init__(self, name: str, size: int) -> None:
        self.length, self.varies = size, isinstance(size, sizes.Size)
        self.size: Index = index(size) if self.varies else size
        self.multiple = sizes.factor(size) if self.varies else 1
        self.bound, self.typical = min(sizes.greatest(size), UNBOUNDED), sizes.typical(size)
        self.least = sizes.least(size)
        self.index = tirx.Var(name, INDEX)
        self.rest = tirx.Var(f"{name}_rest", INDEX)
        self.origin: Expr = index(0)
        self._skipped: Index = 0

    def limit(self, end: Expr, multiple: int, start: Index = 0) -> None:
        """Use only its elements from `start` to `end`, which are known at run time. Their number
        is some multiple of `multiple`. Loops count from the `start`, and `index` does not."""
        self.size, self.multiple, self._skipped, self.least = end - start, multiple, start, 0

    def remainders(self, unit: int) -> Sequence[int]:
        """Not public. What may be left after the whole steps of `unit` elements."""
        if isinstance(self.size, int):
            return [self.size % unit] if self.size % unit else []
        step = gcd(self.multiple, unit)
        return range(step, min(unit, self.bound + 1), step)

    def whole(self, grain: int = 1) -> "Axis":
        """One loop over all of the dimension, an element at a time."""
        return Axis(self.index.name, self, None, 1, -(-self.bound // grain) * grain, grain=grain)

    def split(self, specialize: str | None = None, **units: int) -> tuple["Axis", ...]:
        """Nested loops, outermost first. Each keyword names one, and gives its step in elements.

        for i in range(197):     split(mt=6, r=1)     for mt in range(0, 197, 6):
                                       ->                 for r in range(min(6, 197 - mt)):

        Each step must divide the one before, but need not divide the dimension. By default the
        tail is clamped, as above: loops stop where the dimension does. The axis named by
        `specialize` instead has its last, partial step peeled into a copy of the body. The loops
        inside it then have constant extents in both copies, so they can be unrolled.
        """
        check(
            units and all(isinstance(unit, Integral) and unit > 0 for unit in units.values()),
            "split takes a positive integer for each axis, as in split(mo=48, mt=6, r=1)",
        )
        names = ", ".join(units)
        check(specialize in (None, *units), f"split has no axis {specialize!r}; use {names}")
        for (outer, large), (inner, small) in pairwise(units.items()):
            check(large % small == 0, f"{inner}={small} must divide {outer}={large}")
        axes: list[Axis] = []
        for name, unit in zip(units, map(int, units.values()), strict=True):
            parent = axes[-1] if axes else None
            extent = parent.unit // unit if parent else -(-self.bound // unit)
            axes.append(Axis(name, self, parent, unit, extent, is_specialized=name == specialize))
        return tuple(axes)

    def position(self, axes: Iterable["Axis"]) -> Expr:
        own = [axis for axis in axes if axis.dim is self]
        skipped = self._skipped if any(axis.parent is None for axis in own) else 0
        return sum((axis.start for axis in own), self.origin + skipped)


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
    is_specialized: bool = False
    grain: int = 1
    var: Var = field(init=False)
    evened: tuple[Var, int] | None = None
    """Not public. After `even`: where the current step starts, and what that is a multiple of."""

    def __post_init__(self) -> None:
        self.var = tirx.Var(self.name, INDEX)

    @property
    def steps(self) -> int:
        """The most steps that it takes, which is below `extent` if the dimension was narrowed."""
        size = self.dim.size
        return min(self.extent, -(-size // self.unit)) if isinstance(size, int) else self.extent

    @property
    def start(self) -> Expr:
        """How many elements its current step lies from the start of its parent's."""
        return self.evened[0] if self.evened else self.var * self.unit

    def even(self, tile: "Axis") -> None:
        """Let the steps of this outermost axis differ by at most a step of `tile`, its child.

        That matters for a dimension whose size is known only at run time, and changes no other.
        No step grows beyond its `unit`, and there are as many as share out evenly among threads.
        Use it before any stage has the axis, and take positions from `start` or `Dim.index`.

        for mo in range(0, m, 96):    ->    for mo in range(count):     # 100 rows: 54 and 46
        """
        check(self.parent is None and tile.parent is self, "even takes an outermost axis's child")
        if not isinstance(self.dim.size, int):
            self.evened = tirx.Var(f"{self.name}_start", INDEX), tile.unit

    def within(self, name: str, unit: int = 1, grain: int = 1) -> "Axis":
        """Another way to walk through one step of this axis."""
        return Axis(name, self.dim, self, unit, self.unit // unit, grain=grain)

    def enclose(self, name: str, unit: int) -> "Axis":
        """Not public. Put a new axis between this one and its parent, before a stage has them."""
        assert self.parent is not None
        self.parent, self.extent = self.parent.within(name, unit), unit // self.unit
        return self.parent

    def lanes(self, name: str = "lane") -> "Axis":
        """The elements of one step, all of them even past the end: guard them with `inside`."""
        return self.within(name, grain=self.unit)

    def inside(self, offset: Index = 0) -> Expr | None:
        """Whether this position under a specialized axis is in the dimension; None if all are."""
        axis, position = self, index(offset)
        while not axis.is_specialized:
            assert axis.parent is not None, f"{self.name} does not lie under a specialized axis"
            axis, position = axis.parent, position + axis.var * axis.unit
        return position < self.dim.rest if self.dim.remainders(axis.unit) else None
