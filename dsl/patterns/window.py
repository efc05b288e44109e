"""Sliding windows: any reduction over taps, and a contraction whose A slides along the output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import gcd, prod

from tvm import ir, sym, tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    analyzer_for,
    as_read,
    called,
    cast,
    compute,
    constant_of,
    element,
    find,
    index,
    inline,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    simplify,
    size_in,
    size_variables,
    stride_of,
    substitute,
    type_of,
    unflatten,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.indices import variables_for
from tilewright.dsl.expr.reductions import extents_of, identity_of, reducer_of
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor, Prepare
from tilewright.dsl.patterns.matching import refusal, require
from tilewright.problems import sizes
from tilewright.problems.errors import UnsupportedError


class Window:
    """A declaration whose one `output` is an epilogue over one reduction, the terms being taps.

    At the variables of `extents`, the output is `result`, which reads the reduction as the variable
    `total`. That combines `term` by `reducer` over the variables `taps`. A tap for which any of the
    `conditions` fails, as in the padding, adds the `identity` instead. `prepare` may store the
    tables that the epilogue reads, as `Loops.precompute` does.
    """

    def __init__(
        self, declaration: Declaration, prepare: Prepare = lambda value, *_: inline(value)
    ) -> None:
        (self.output, dst), *others = declaration.outputs.items()
        self.extents = variables_for(shape_of(dst))
        windows = list(filter(is_reduction, declaration.tensors()))
        value = dst(*self.extents) if dst in windows else element(dst, list(self.extents))
        value = prepare(value, prod(shape_of(dst)), windows)
        reads = [(tensor, at) for tensor, at in reads_in(value) if is_reduction(tensor)]
        if len({str(at) for _, at in reads}) != 1 or len(windows) != 1 or others:
            raise UnsupportedError("a window's result reads one element of one reduction")
        reduction, self.total = element(*reads[0]), tirx.Var("total", str(windows[0].dtype))
        self.reducer, self.taps = reducer_of(reduction), extents_of(reduction)
        self.identity = identity_of(self.reducer, type_of(self.total))
        self.term, self.conditions = _unguarded(inline(reduction.source[0]), self.identity)
        self.result = map_reads(value, lambda t, _: self.total if t in windows else None)


@dataclass(frozen=True)
class Slide:
    """A spatial axis: A depends only on `position * stride + tap * dilation`."""

    position: Var
    outputs: int
    stride: int
    tap: Var
    taps: int
    dilation: int


@dataclass(frozen=True)
class Span:
    """The pixels along a slide that `count` outputs read, from the output `first` on.

    They are numbered from 0, leaving out those that stride and dilation both step over.
    """

    slide: Slide
    first: Expr
    count: int

    @property
    def steps(self) -> tuple[int, int]:
        """How many pixels further the next output reads, and the next tap."""
        slide = self.slide
        stride, dilation = slide.stride * (self.count > 1), slide.dilation * (slide.taps > 1)
        unit = gcd(stride, dilation) or 1
        return stride // unit, dilation // unit

    @property
    def length(self) -> int:
        return int(self.pixel(self.count - 1, self.slide.taps - 1)) + 1

    def pixel(self, output: Expr, tap: Expr) -> Expr:
        return output * self.steps[0] + tap * self.steps[1]

    def reader(self, pixel: Expr) -> dict[Var, Expr]:
        """A position and a tap, perhaps out of range, at which A is that pixel."""
        stride, dilation = self.steps
        outputs = pow(stride, -1, dilation) if dilation else 1
        taps = (1 - outputs * stride) // (dilation or 1)
        return {self.slide.position: self.first + pixel * outputs, self.slide.tap: pixel * taps}

    def exists(self, pixel: Expr, pixels: int) -> Expr | None:
        """Whether one of so many pixels lies before the end of the last window; None if all do."""
        outputs = self.slide.outputs
        if isinstance(outputs, int) and outputs % self.count == 0 and pixels <= self.length:
            return None
        return pixel <= self.pixel(outputs - 1 - self.first, self.slide.taps - 1)


@dataclass(frozen=True)
class Borders:
    """The outputs from `first` to `last` have all their taps, and count as one kind."""

    slide: Slide
    first: int
    last: int

    @classmethod
    def of(cls, op: Contraction, slide: Slide) -> "Borders":
        analyzer = analyzer_for({**op.batch.extents, **op.k.extents})
        bounds = [c for c in conjuncts(op.a.inside) if slide.position in variables(c)]
        if size_variables([index(slide.outputs), *bounds]):
            return VaryingBorders.at_ends(slide, bounds, analyzer)

        def is_whole(x: int) -> bool:
            return all(
                analyzer.can_prove(substitute(c, {slide.position: index(x)})) for c in bounds
            )

        outputs = range(slide.outputs)
        return cls(slide, *(next(filter(is_whole, xs), 0) for xs in (outputs, outputs[::-1])))

    @property
    def kinds(self) -> int:
        return self.slide.outputs - (self.last - self.first)

    def kind(self, position: Expr) -> Expr:
        return tirx.min(position, self.first) + tirx.max(position - self.last, 0)

    def inside(self, condition: Expr, kind: Expr) -> Expr:
        """A test for padding along this axis, at the outputs of one kind."""
        position = tirx.Select(kind > self.first, kind + (self.last - self.first), kind)
        return substitute(condition, {self.slide.position: position})


@dataclass(frozen=True)
class Margin:
    """A test for padding, which holds where `size + stride * position + rest` is not negative.

    `size` is a number or a size, and `rest` has neither the position nor any size in it.
    """

    size: int
    stride: int
    rest: Expr

    @classmethod
    def of(cls, test: Expr, position: Var) -> "Margin | None":
        """None unless the test compares an index that moves evenly with the position."""
        if not isinstance(test, tirx.LT | tirx.GE):
            return None
        margin = test.b - test.a - 1 if isinstance(test, tirx.LT) else test.a - test.b
        origin = dict.fromkeys(variables(margin), 0)
        stride, size = stride_of(margin, position), size_in(simplify(substitute(margin, origin)))
        if not stride or size is None:
            return None
        rest = substitute(margin, {position: 0, **dict.fromkeys(size_variables(margin), 0)})
        return cls(size, stride, simplify(rest - substitute(rest, origin)))

    def least(self, outputs: int) -> int:
        """The least that it can be without its `rest`, at any of so many outputs."""
        return sizes.least(self.size + min(self.stride, 0) * (outputs - 1))


@dataclass(frozen=True)
class VaryingBorders(Borders):
    """Along an axis whose length varies, an output may be near both ends at once.

    Its kind has a digit for each end: its margin there, up to that at which every tap is inside.
    """

    digits: Sequence[tuple[Margin, range]]

    @classmethod
    def at_ends(cls, slide: Slide, tests: list[Expr], analyzer: sym.Analyzer) -> "VaryingBorders":
        digits = []
        for margin in (Margin.of(test, slide.position) for test in tests):
            if margin is None:
                raise refusal("padding begins and ends at the image's borders")
            low, clear = (
                margin.least(slide.outputs),
                -analyzer.const_int_bound(margin.rest).min_value,
            )
            digits.append((margin, range(low, max(low, int(clear)) + 1)))
        return cls(slide, 0, 0, digits)

    @property
    def kinds(self) -> int:
        return prod(len(values) for _, values in self.digits)

    def kind(self, position: Expr) -> Expr:
        kind = index(0)
        for margin, values in self.digits:
            here = tirx.min(position * margin.stride + margin.size, values[-1])
            kind = kind * len(values) + here - values[0]
        return kind

    def inside(self, condition: Expr, kind: Expr) -> Expr:
        digits = unflatten(kind, [len(values) for _, values in self.digits])
        pairs = zip(self.digits, digits, strict=True)
        return reduce(tirx.And, (d + values[0] + m.rest >= 0 for (m, values), d in pairs))


@dataclass(frozen=True)
class Stencil:
    """A convolution, channel by channel. The factor `a` moves along the `slides`.

    The output's channel is made of the axes `channels`, such as a group and a channel in it, and
    the last summed axis is the input `channel`. B is `table` at the indices `table_at`. The table
    holds B as values of the sum's type, with the output's channels innermost, for a step to store.
    """

    slides: list[Slide]
    channels: Axes
    channel: Var
    a: Factor
    table: Tensor
    table_at: list[Var]

    @classmethod
    def of(cls, op: Contraction) -> "Stencil":
        """Recognise a contraction as a convolution, or refuse it."""
        slides, own, b = slides_of(op), variables(op.at[1]), op.b.value()
        arithmetic = map_reads(op.a.quantized, lambda t, _: tirx.const(0, str(t.dtype)))
        unmoved = variables([arithmetic, op.a.zero, op.a.scale])
        for s in slides:
            along = {s.position: s.position + s.dilation, s.tap: s.tap - s.stride}
            margins = (c.a - c.b for c in conjuncts(op.a.inside))
            still = all(constant_of(simplify(substitute(m, along) - m)) == 0 for m in margins)
            require(still and not unmoved & along.keys(), "A is the same for all that read a pixel")
        channels = {var: n for var, n in op.extents.items() if var in own}
        channels = dict(sorted(channels.items(), key=lambda c: -(stride_of(op.at[1], c[0]) or 0)))
        others = {var: n for var, n in op.extents.items() if var in variables(b) - own}
        axes = others | dict(op.k.extents) | channels

        def weight(*at: Expr) -> Expr:
            return substitute(cast(b, type_of(op.total)), dict(zip(axes, at, strict=True)))

        table, channel = compute(list(axes.values()), weight, "weights"), list(op.k.extents)[-1]
        a = op.a.moved({channel: index(0)}) if op.k.extents[channel] == 1 else op.a
        return cls(slides, Axes(channels), channel, a, table, list(axes))


def slides_of(op: Contraction) -> list[Slide]:
    """One for each summed axis but the last, which is the channel."""
    reads = filter(None, map(as_read, find(op.a.quantized, ir.Call)))
    indices = [i for _, at in reads for i in at]
    outputs = {**op.batch.extents, **op.m.extents}
    positions = outputs.keys() - variables(op.b.value())

    def slide(tap: Var, taps: int) -> Slide:
        moved = [i for i in indices if tap in variables(i)]
        for at in moved:
            for position in positions & variables(at):
                stride, dilation = stride_of(at, position), stride_of(at, tap)
                if stride and dilation and min(stride, dilation) > 0:
                    along = {position: position + dilation, tap: tap - stride}
                    if all(constant_of(simplify(substitute(i, along) - i)) == 0 for i in indices):
                        return Slide(position, outputs[position], stride, tap, taps, dilation)
        raise UnsupportedError(
            f"{tap} is not a tap: src must be read at x * stride + tap * dilation"
        )

    return [slide(*axis) for axis in list(op.k.extents.items())[:-1]]


def conjuncts(condition: Expr | None) -> list[Expr]:
    """The conditions that must all hold for this one to. None has none."""
    if isinstance(condition, tirx.And):
        return [*conjuncts(condition.a), *conjuncts(condition.b)]
    return [] if condition is None else [condition]


def _unguarded(term: Expr, identity: Expr) -> tuple[Expr, list[Expr]]:
    """A tap's value, and the conditions without which it adds nothing."""
    if called(term) == "if_then_else" and ir.prim.expr_deep_equal(term.args[2], identity):
        value, conditions = _unguarded(term.args[1], identity)
        return value, [*conjuncts(term.args[0]), *conditions]
    if getattr(identity, "value", None) == 0 and isinstance(term, tirx.Mul):
        (a, first), (b, second) = (_unguarded(factor, identity) for factor in (term.a, term.b))
        return tirx.Mul(a, b), first + second
    if getattr(identity, "value", None) == 0 and isinstance(term, tirx.Cast):
        value, conditions = _unguarded(term.value, tirx.const(0, type_of(term.value)))
        return tirx.Cast(term.ty, value), conditions
    return term, []
