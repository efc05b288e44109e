"""A declaration as a sliding window: an epilogue over one reduction, whose terms are taps."""

from functools import reduce
from math import prod

from tvm import ir, tirx

from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.passes import STORED_TYPES, Passes
from tilewright.dsl.cpu.stream.sweep import Job, VectorConfig, sweeps
from tilewright.dsl.cpu.stream.walk import (
    Extents,
    LoopNest,
    Walk,
    analyzer_for,
    shared_out,
    variables_for,
)
from tilewright.dsl.expr import (
    Expr,
    all_of,
    called,
    element,
    guarded,
    inline,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    substitute,
    type_of,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of, identity_of, reducer_of
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.places import PACKED
from tilewright.problems.tensor import TensorSpec

MOST_BORDER_TILES = 2
"""At each end of a dimension, so many tiles may get code of their own."""


def _conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return [*_conjuncts(condition.a), *_conjuncts(condition.b)]
    return [condition]


def _unguarded(term: Expr, nothing: Expr) -> tuple[Expr, list[Expr]]:
    """A tap's value, and the conditions without which it adds nothing."""
    if called(term) == "if_then_else" and ir.prim.expr_deep_equal(term.args[2], nothing):
        value, conditions = _unguarded(term.args[1], nothing)
        return value, [*_conjuncts(term.args[0]), *conditions]
    if getattr(nothing, "value", None) == 0 and isinstance(term, tirx.Mul):
        (a, first), (b, second) = (_unguarded(factor, nothing) for factor in (term.a, term.b))
        return tirx.Mul(a, b), first + second
    if getattr(nothing, "value", None) == 0 and isinstance(term, tirx.Cast):
        value, conditions = _unguarded(term.value, tirx.const(0, type_of(term.value)))
        return tirx.Cast(term.ty, value), conditions
    return term, []


class Taps:
    """The stages `total` and `result`, over tiles of `pixel`s by `lane`s.

    Lanes run along dst's innermost dimension, and pixels along the next. `before` are the phases
    that make tables for the epilogue, and `packing` those that decode and lay out the weights.
    """

    def __init__(
        self, declaration: Declaration, memory: Memory, pace: VectorConfig, pixels: int
    ) -> None:
        self.memory, self.pace = memory, pace
        self.packing: list[Plan] = []
        (self._name, output), *_ = declaration.outputs.items()
        extents, passes = variables_for(shape_of(output)), Passes(memory, pace)
        windows = list(filter(is_reduction, declaration.tensors()))
        value = passes.prepared(element(output, list(extents)), prod(extents.values()), windows)
        reads = [(tensor, at) for tensor, at in reads_in(value) if is_reduction(tensor)]
        if len({str(at) for _, at in reads}) != 1 or len(windows) != 1:
            raise UnsupportedError("a window's result reads one element of one reduction")
        self.before = passes.plans
        window, total = element(*reads[0]), tirx.Var("total", str(windows[0].dtype))
        reducer, taps = reducer_of(window), extents_of(window)
        nothing = identity_of(reducer, type_of(total))
        term, conditions = _unguarded(inline(window.source[0]), nothing)
        at = list(extents)
        term = self._packed(term, {**taps, **{at[d]: extents[at[d]] for d in self._dst_order()}})
        store = memory.store(
            self._name, at, map_reads(value, lambda t, _: total if t in windows else None)
        )
        nodes = memory.resolve([store, term, *conditions])
        walk = Walk.of(store.indices[0], nodes, extents, taps)
        store, term, *conditions = walk.nodes

        *outer, along = walk.outer
        tiles = {dim: min(pixels, dim.bound) for dim in outer[-1:]}
        tiles[along] = min(pace.width, 1 << (along.bound - 1).bit_length())
        self.loops = LoopNest(shared_out(walk.outer, pace.threads, tiles), tiles)
        self.taps = [dim.whole() for dim in walk.inner]
        self.pixel = [self.loops.steps[dim].within("pixel") for dim in outer[-1:]]
        self.lane = self.loops.steps[along].within("lane")
        tiled = {dim.index for dim in tiles}
        self._at_borders = [test for test in conditions if variables(test) & tiled]
        self._by_taps = [test for test in conditions if not variables(test) & tiled]
        if not self.taps:
            self._at_borders, self._by_taps = conditions, []

        self.nest, axes = Stages(memory), [*self.pixel, self.lane]
        term = guarded(all_of(self._at_borders), term, nothing)
        self.total = self.nest.reduction(
            "total", [*self.loops.axes, *self.taps, *axes], self.taps, term, reducer
        )
        store = substitute(store, {total: self.total()})
        self.result = self.nest.output("result", [*self.loops.axes, *axes], store)

    def skip_padded_taps(self, plan: Plan) -> None:
        """Taps that miss the image for the whole tile are left out by their own loop."""
        for position, tap in enumerate(self.taps):
            later = {axis.dim.index for axis in self.taps[position + 1 :]}
            settled = [test for test in self._by_taps if not variables(test) & later]
            if settled:
                plan.skip_unless(self.total, tap, reduce(tirx.And, settled))

    def peel_borders(self, plan: Plan) -> None:
        """Tiles that touch padding get their own code, so that no tap is tested at run time."""
        for axis in (*self.pixel, self.lane):
            assert axis.parent is not None
            count = axis.dim.bound // axis.parent.unit
            if self.loops.blocks[axis.dim].extent == 1:
                first, end = 0, count
                while first < min(end, MOST_BORDER_TILES) and not self._is_clear(axis, first):
                    first += 1
                while end > max(first, count - MOST_BORDER_TILES) and not self._is_clear(
                    axis, end - 1
                ):
                    end -= 1
                plan.peel(self.result, axis.parent, range(first, end))

    def _is_clear(self, axis: Axis, tile: int) -> bool:
        analyzer = analyzer_for(
            {axis.var: axis.extent, **{t.dim.index: t.extent for t in self.taps}}
        )
        here = {axis.dim.index: axis.var + tile * axis.extent}
        tests = (test for test in self._at_borders if axis.dim.index in variables(test))
        return all(analyzer.can_prove(substitute(test, here)) for test in tests)

    def _dst_order(self) -> list[int]:
        spec = self.memory.specs[self._name]
        innermost = spec.layout.blocks[-1][0] if spec.layout.blocks else None
        return sorted(spec.order, key=lambda dim: dim == innermost)

    def _packed(self, term: Expr, extents: Extents) -> Expr:
        """A factor that reads only constants comes from a table of values, taps outermost."""
        if isinstance(term, tirx.Mul) and not self._is_constant(term):
            return tirx.Mul(self._packed(term.a, extents), self._packed(term.b, extents))
        if not self._is_constant(term):
            return term
        own = {var: size for var, size in extents.items() if var in variables(term)}
        name = f"weights{len(self.packing)}"
        self.memory.keep(
            name, TensorSpec.plain(tuple(own.values()), STORED_TYPES[type_of(term)]), PACKED
        )
        self.packing += sweeps(
            self.memory, [Job(name, list(own), term, own)], VectorConfig(1, self.pace.lanes)
        )
        return self.memory.bits(name, list(own))

    def _is_constant(self, value: Expr) -> bool:
        names = {tensor.name for tensor, _ in reads_in(value)}
        return bool(names) and names <= set(self.memory.problem.constants)
