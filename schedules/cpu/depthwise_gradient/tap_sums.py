"""The gradient of depthwise weights as stages. Channels lie in the lanes, and share nothing.

pixel     one pixel of the image that has no taps, in registers
part      a row of taps, summed over a band of lines                 the inner loop
total     the parts of a run of lines
result    the totals, which a last phase adds up over the runs
"""

from dataclasses import replace

from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.partials import Partials
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.sweep import Job, VectorConfig, sweeps
from tilewright.dsl.expr import Expr, all_of, guarded, substitute, variables
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.window import conjuncts
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.depthwise_gradient.space import DepthwiseGradientSpace
from tilewright.schedules.cpu.weight_gradient.copies import ImageCopies, windows_last


class TapSums:
    """The axes: a `run` of lines, its `band`s and each `line`; blocks co of channels, their tiles
    ct, and vectors v of `lane`s; a `row` of the window, its tiles kt, and each `tap`; x in a line.

    `line_exists` and `tap_exists` are the two parts of the test for padding; None if there is none.
    """

    def __init__(
        self, declaration: Declaration, memory: Memory, space: DepthwiseGradientSpace, c: Config
    ) -> None:
        op = self._op = Contraction.of(declaration)
        self._pace = pace = VectorConfig(c.threads, space.lanes, c.vectors)
        extents = {**op.batch.extents, **op.m.extents, **op.n.extents}
        self._extents = {var: extents[var] for var in op.at}
        *lines, (along, length) = op.k.extents.items()
        *weights, (tap, taps) = self._extents.items()
        roles = {"l": lines, "c": weights[:3], "t": weights[3:], "k": [(tap, taps)]}
        axes = {name: Axes(dict(role)) for name, role in roles.items()}
        dims = {name: Dim(name, role.size) for name, role in axes.items()}
        self.run, self.band, self.line = dims["l"].split(run=space.run(c), band=c.band, line=1)
        self.co, self.ct, self.v = dims["c"].split(
            "ct", co=space.block(c), ct=pace.width, v=pace.lanes
        )
        self.kt, self.tap = dims["k"].split("kt", kt=space.taps, tap=1)
        self.row, self.x, self.lane = dims["t"].whole(), Dim("x", length).whole(), self.v.lanes()
        self._at = {along: self.x.dim.index}
        for name, role in axes.items():
            self._at |= role.at(dims[name].index)

        copies = ImageCopies(memory, pace)
        plain, windows = map(copies.channels_last, windows_last(op, space.windows.name))
        self.before, self.nest = copies.plans, Stages(memory)
        tests = [substitute(test, self._at) for test in conjuncts(windows.inside)]
        sideways = {self.x.dim.index, self.tap.dim.index}
        self.line_exists = all_of(test for test in tests if not variables(test) & sideways)
        self.tap_exists = all_of(test for test in tests if variables(test) & sideways)

        task, tile = [self.run, self.co], [self.ct, self.row, self.kt]
        summed, vectors = [self.line, self.x], [self.v, self.lane]
        outer = [*task, self.band, *tile, *summed]
        self.pixel = self.nest.stage("pixel", [*outer, *vectors], self._lanes(plain))
        term = self.pixel() * self._lanes(windows)
        self.part = self.nest.reduction("part", [*outer, self.tap, *vectors], summed, term)
        self.total = self.nest.reduction("total", self.part.held, [self.band], self.part())

        shape = self.run.extent, *(dims[name].bound for name in "tkc")
        self._partials = Partials(memory, shape, term)
        self._places = [axes[name] for name in "tkc"]
        at = [self.run.var, *(dims[name].index for name in "tkc")]
        store = memory.store(Partials.name, at, self.total())
        self.result = self.nest.output("result", self.total.held, store, self.lane.inside())

    def _lanes(self, factor: Factor) -> Expr:
        value = substitute(replace(factor, inside=None).value(), self._at)
        return guarded(self.lane.inside(), value)

    def added_up(self) -> list[Plan]:
        """The phase that adds the runs in order, and stores them in the weights' own layout."""
        op, total = self._op, self._partials.added(*(role.flat() for role in self._places))
        job = Job(op.output, op.at, op.finish(total), self._extents)
        return sweeps(self.nest.memory, [job], self._pace)
