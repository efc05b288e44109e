"""Bounds inference: the box of a stage's elements that one step of some loop reads.

Every box has a constant size. One that would cross an end of its tensor is shifted inwards, so a
stage never computes an element that does not exist, and its loops are the same at every step.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import sym, tirx

from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.stages import InferredStage, Stages
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Var,
    constant_of,
    expect,
    index,
    is_binary,
    is_call,
    substitute,
    type_of,
)

Path = tuple[tuple[Var, Axis], ...]
"""Nested loops, outermost first."""


@dataclass(frozen=True)
class IndexRange:
    """The `extent` integers from `low`."""

    low: Expr
    extent: int = 1


class BoundsInference:
    """`sites` has the loops around each window that is placed. Ask for readers' boxes first.

    A `low` is written in variables of known range, for the start of a loop's step or for a clamped
    value. The latter is also its operand plus a bounded shift, which bounds how two lows differ.
    """

    def __init__(self, stages: Stages, sites: Mapping[InferredStage, Path]) -> None:
        self._stages, self._sites, self._analyzer = stages, sites, sym.Analyzer()
        self._owners = {dim: window for window in sites for dim in window.dims}
        self._boxes: dict[tuple[InferredStage, Path], list[IndexRange]] = {}
        self._starts: dict[Path, Var] = {}
        self._linear: dict[Var, Expr] = {}
        self._shifts: dict[Var, Expr] = {}
        self._values: dict[Var, Expr] = {}
        self._spans: dict[Var, Callable[[Path], IndexRange]] = {}
        for dim in {axis.dim for stage in stages.in_order for axis in stage.axes}:
            self._spans[dim.index] = partial(self._position, dim)
            if dim in self._owners:
                origin = expect(dim.origin, Var)
                self._spans[origin] = partial(self._origin, dim)
                self._bind(origin, 0, dim.bound - 1)

    def box(self, window: InferredStage, outer: Path) -> list[IndexRange]:
        """What is read of it while these loops stay at one step."""
        if (window, outer) not in self._boxes:
            reads = [at for _, read, at in self._stages.reads if read is window]
            self._boxes[window, outer] = [
                self._inside([self._span(at[d], outer) for at in reads], dim.bound, outer)
                for d, dim in enumerate(window.dims)
            ]
        return self._boxes[window, outer]

    def value(self, low: Expr) -> Expr:
        """A `low` in terms of the loops' own variables."""
        return substitute(low, self._values)

    def advance(self, low: Expr, outer: Path) -> int:
        """How far a `low` moves in a step of the last loop, away from the edges, rounded up."""
        start, far = self._starts.get(outer), 1 << 16
        if start is None:
            return 0
        linear = self._unclamped(low)
        moved = substitute(linear, {start: start + far * outer[-1][1].unit}) - linear
        return min(-(-self._limits(moved)[1] // far), far)

    def _position(self, dim: Dim, outer: Path) -> IndexRange:
        while any(axis.dim is dim for _, axis in outer):
            if outer[-1][1].dim is dim:
                return IndexRange(self._start(outer), min(outer[-1][1].unit, _length(dim)))
            outer = outer[:-1]
        origin = self._origin(dim, outer)
        return IndexRange(origin.low, origin.extent + _length(dim) - 1)

    def _origin(self, dim: Dim, outer: Path) -> IndexRange:
        if (window := self._owners.get(dim)) is None:
            return IndexRange(index(0))
        site = self._sites[window]
        if len(site) < len(outer):
            return IndexRange(dim.origin)
        own = self.box(window, site)[window.dims.index(dim)]
        lows = self._span(own.low, outer) or IndexRange(index(0), dim.bound - own.extent + 1)
        return IndexRange(lows.low, lows.extent + own.extent - _length(dim))

    def _start(self, loops: Path) -> Var:
        """The first element of the current step of the last of these loops."""
        if loops not in self._starts:
            axis = loops[-1][1]
            dim, own = axis.dim, {a: var for var, a in loops if a.dim is axis.dim}
            grid = 1 if dim in self._owners else axis.unit

            def relaxed(outer: Path) -> IndexRange:
                span = self._position(dim, outer)
                return IndexRange(span.low, (span.extent - 1) // grid * grid + 1)

            origin = dim.origin if dim in self._owners else index(0)
            value = sum((var * a.unit for a, var in own.items()), origin)
            self._starts[loops] = self._name(
                value, 0, (dim.bound - 1) // grid * grid, loops, relaxed
            )
        return self._starts[loops]

    def _clamped(self, low: Expr, least: int | None, most: int | None, outer: Path) -> Expr:
        ends = self._limits(low)
        first, last = (min(end, end if most is None else most) for end in ends)
        first, last = (max(end, end if least is None else least) for end in (first, last))
        if (first, last) == ends or first == last:
            return index(first) if first == last else low

        def relaxed(further: Path) -> IndexRange:
            span = self._span(low, further) or IndexRange(index(ends[0]), ends[1] - ends[0] + 1)
            return IndexRange(self._clamped(span.low, least, most, further), span.extent)

        value = tirx.max(tirx.min(self.value(low), index(last)), index(first))
        var, shift = self._name(value, first, last, outer, relaxed), tirx.Var("shift", INDEX)
        self._bind(shift, last - ends[1], first - ends[0])
        self._linear[var], self._shifts[shift] = substitute(low, self._linear) + shift, index(0)
        return var

    def _unclamped(self, low: Expr) -> Expr:
        return substitute(substitute(low, self._linear), self._shifts)

    def _name(
        self, value: Expr, least: int, most: int, loops: Path, relaxed: Callable[[Path], IndexRange]
    ) -> Var:
        """A variable for a value that stays the same within one step of these loops."""
        var = tirx.Var("bound", INDEX)
        self._bind(var, least, most)
        self._values[var] = value
        self._spans[var] = lambda outer: (
            IndexRange(var) if len(outer) >= len(loops) else relaxed(outer)
        )
        return var

    def _bind(self, var: Var, least: int, most: int) -> None:
        self._analyzer.update(var, sym.ConstIntBound(least, most))

    def _limits(self, value: Expr) -> tuple[int, int]:
        forms = value, substitute(value, self._linear)
        bounds = [self._analyzer.const_int_bound(self._analyzer.simplify(form)) for form in forms]
        return max(int(b.min_value) for b in bounds), min(int(b.max_value) for b in bounds)

    def _inside(self, spans: Sequence[IndexRange | None], size: int, outer: Path) -> IndexRange:
        hull = self._hull(spans)
        if hull is None or hull.extent >= size:
            return IndexRange(index(0), size)
        return IndexRange(self._clamped(hull.low, 0, size - hull.extent, outer), hull.extent)

    def _hull(self, given: Sequence[IndexRange | None]) -> IndexRange | None:
        spans = [span for span in given if span]
        if len(spans) < len(given):
            return None

        def around(base: Expr) -> IndexRange:
            ends = [(self._limits(span.low - base), span.extent) for span in spans]
            first, end = min(a for (a, _), _ in ends), max(b + n for (_, b), n in ends)
            return IndexRange(base + first, end - first)

        bases = self._unclamped(spans[0].low), spans[0].low
        return min(map(around, bases), key=lambda span: span.extent)

    def _span(self, at: Expr, outer: Path) -> IndexRange | None:
        """The values that an index takes within one step of these loops; None if unknown."""
        if type_of(at) != INDEX or isinstance(at, tirx.IntImm):
            return IndexRange(index(at)) if isinstance(at, tirx.IntImm) else None
        if isinstance(at, tirx.Var):
            return self._spans[at](outer) if at in self._spans else None
        if is_call(at, "if_then_else"):
            return self._hull([self._span(side, outer) for side in at.args[1:]])
        if not is_binary(at) or not (a := self._span(at.a, outer)):
            return None
        if not (b := self._span(at.b, outer)):
            return None
        if isinstance(at, tirx.Add | tirx.Sub):
            low = a.low + b.low if isinstance(at, tirx.Add) else a.low - b.low - (b.extent - 1)
            return IndexRange(low, a.extent + b.extent - 1)
        if isinstance(at, tirx.Mul | tirx.Min | tirx.Max) and constant_of(at.a) is not None:
            a, b = b, a
        if (c := constant_of(b.low)) is None or b.extent > 1:
            return None
        if isinstance(at, tirx.Mul):
            return IndexRange((a.low + (a.extent - 1) * (c < 0)) * c, (a.extent - 1) * abs(c) + 1)
        if isinstance(at, tirx.Min | tirx.Max):
            least, most = (None, c) if isinstance(at, tirx.Min) else (c, None)
            return IndexRange(self._clamped(a.low, least, most, outer), a.extent)
        if isinstance(at, tirx.FloorDiv) and c > 0:
            return IndexRange(a.low // c, (a.extent + c - 2) // c + 1)
        if isinstance(at, tirx.FloorMod) and c > 0:
            return IndexRange(a.low % c) if a.extent == 1 else IndexRange(index(0), c)
        return None


def _length(dim: Dim) -> int:
    """Its size once it is narrowed, or the most that a call can give."""
    return dim.size if isinstance(dim.size, int) else dim.bound
