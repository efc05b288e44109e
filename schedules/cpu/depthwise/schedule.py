"""Depthwise convolution, and small groups: a tile of pixels by vectors of channels, read in place.

for each block of lines and channels, shared among threads:
    for each line, each tile of its pixels, and each panel of channels:
        for each tap that is not padding:  acc += a * b
        result = epilogue(acc)

A vector's lanes lie in several groups, so each has an A of its own, where a dense tile broadcasts
one. A line's taps are innermost, so that neighbouring pixels share their loads.
"""

from dataclasses import replace

from tilewright.dsl import lang
from tilewright.dsl.lang import Axes, Contraction, Expr, Factor, guarded, substitute
from tilewright.schedules.cpu.depthwise.space import DepthwiseSpace
from tilewright.targets.instructions import MMAS, Mma


def plan(space: DepthwiseSpace, loops: lang.Loops, c: lang.Config) -> lang.Plan:
    mma = MMAS[c.dot].on(loops.target)
    op = loops.convolution(mma, _across_groups(Contraction.of(loops.declaration), mma))
    lo, line = op.lines.split(lo=c.line_block, line=1)
    mo, mt, mi = op.m.split("mt", mo=c.m_block, mt=c.rows, mi=1)
    no, nt, ni = op.n.split("nt", no=c.n_block, nt=c.vectors * mma.n, ni=mma.n)
    ko, kt, ki = op.k.split("kt", ko=c.k_block, kt=mma.k, ki=mma.k)
    if op.lines.varies:
        lo.even(line)
    else:
        mo.even(mt)
    tasks = [lo, mo, op.batch, no]
    tiles = [nt, line, mt] if c.order == "columns" else [line, mt, nt]
    *window, tap = op.taps

    b = op.pack(op.b, nt.unit, threads=space.pack_threads)
    acc = op.accumulate(_Lanes(op), b, [*tasks, ko, *tiles, *window, kt, ki, tap, mi, ni])
    result = op.epilogue(acc, at=tiles[-1] if ko.extent == 1 else no)

    p = loops.plan()
    p.parallelize(result, tasks, c.threads)
    if space.weighs_lines and not space.ranged.ranges:
        p.weigh(result, lo, space.line_work(c))
    p.keep_in_registers(acc)
    p.unroll(acc, mi, ni)
    p.tensorize(acc, lang.lanewise_mma(mma, mma.n))
    op.skip_padding(p, acc, by_row=True)
    return p


def _across_groups(op: Contraction, mma: Mma) -> Contraction:
    """The same sum with every channel of dst along N. Wide operands take in their zero points."""

    def centred(factor: Factor) -> Factor:
        if factor.zero is None or mma.k_pack > 1:
            return factor
        return replace(factor, quantized=factor.quantized - factor.zero, zero=None, type=None)

    extents = {**op.batch.extents, **op.n.extents}
    n = Axes({var: size for var, size in extents.items() if var in lang.variables(op.at[1])})
    batch = Axes({var: size for var, size in extents.items() if var not in n.extents})
    return replace(op, batch=batch, n=n, a=centred(op.a), b=centred(op.b))


class _Lanes(lang.Read):
    """A as vectors. The loads are not guarded, so every tap that is padding must be skipped.

    If a group has several channels, a vector's groups are loaded as they lie in memory, and each
    is then spread over the lanes of its outputs.
    """

    def __init__(self, op: lang.TiledConvolution) -> None:
        self._op, self._a = op, replace(op.a, factor=replace(op.a.factor, inside=None))
        self._stages: list[lang.Stage] = []

    def load(self, t: lang.Tile) -> Expr:
        op, lane, k_pack = self._op, t.lane, self._op.mma.k_pack
        axes = [*t.outer, *t.steps, t.mi, t.ni, lane]
        if op.channels == 1:
            fields = [self._a.value(), *[lang.constant(0, "int32")] * (k_pack - 1)]
            value = guarded(lane.inside(), lang.word_of(fields, op.mma.a.bits))
        else:
            outputs, apart = list(op.pattern.n.extents.values())[-1], op.channels // k_pack
            first = {op.n.index: op.n.position([t.no, t.nt, t.ni])}
            value = substitute(self._a.k_group(op.k, lane.var, k_pack), first)
            if (inside := lane.inside()) is not None:
                reader = (lane.var + apart - 1) // apart * outputs
                value = guarded(substitute(inside, {lane.var: reader}), value)
            self._stages.append(op.loops.stage("groups", axes, value))
            value = self._stages[0]({lane: lane.var // outputs * apart})
        self._stages.insert(0, op.loops.stage("a", axes, value))
        return self._stages[0]()

    def place(self, p: lang.Plan, t: lang.Tile, acc: lang.Stage) -> None:
        for stage in self._stages:
            p.compute_at(stage, acc, t.mi)
            p.keep_in_registers(stage)
            p.unroll(stage, t.ni)
            p.vectorize(stage, t.lane, t.lane.extent)
        for groups in self._stages[1:]:  # Only some lanes are read, but they need a whole register.
            p.storage_align(groups, t.ni, t.lane.extent)
