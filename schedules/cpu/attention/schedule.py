"""Attention: two batch-reduce GEMMs around an online softmax, a strip of queries at a time.

for each block of rows, shared among threads:
    for each block of keys that it can see:
        pack the keys and values                       (unless a single strip reads them)
        for each strip of rows:
            logits = queries x keys
            powers = exp(logits - peaks)
            sums   = sums * losses + powers x values
    result = sums / totals
"""

from tilewright.dsl import lang
from tilewright.schedules.cpu.attention.online import Blocks, Online
from tilewright.schedules.cpu.attention.space import AttentionSpace
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import round_up


def plan(space: AttentionSpace, loops: lang.Loops, c: lang.Config) -> None:
    a = Online(loops, MMAS[c.dot], Blocks(c.rows, c.m_block, c.k_block, c.splits))
    scores, weighted = a.scores(), a.weighted()
    with loops.repeat(a.task, a.tasks, threads=c.threads):
        loops.add(a.start())
        with loops.repeat(a.block, a.blocks(), a.span_of(c.m_block - 1)):
            keys, values = _b(scores, c, c.key_vectors), _b(weighted, c, c.value_vectors)
            span = a.span_of((a.strip + 1) * c.rows - 1)
            with loops.repeat(a.strip, a.strips(), span, where=a.span > 0):
                _multiply(scores, keys, c, c.key_vectors)
                loops.add(a.softmax())
                _multiply(weighted, values, c, c.value_vectors)
        if c.splits == 1:
            loops.add(a.finish(a.task))
    if c.splits > 1:
        with loops.repeat(a.task, a.tasks // c.splits):
            loops.add(a.finish(a.task))


def _b(op: lang.TiledContraction, c: lang.Config, vectors: int) -> lang.Source:
    """A block's keys or values, which are packed if several strips read them."""
    if c.m_block > c.rows or op.mma.uses_tiles:
        return op.pack(op.b, vectors * op.mma.n)
    return op.transpose(op.b) if op.b.lies_along(op.k) else op.b


def _multiply(op: lang.TiledContraction, b: lang.Source, c: lang.Config, vectors: int) -> None:
    """One strip, a register tile at a time."""
    mma, width = op.mma, vectors * op.mma.n
    transposed = isinstance(b, lang.ReadB) and b.transposed
    step = (mma.n if transposed else max(2, mma.k_groups)) * mma.k_pack
    mo, mt, mi = op.m.split("mt", mo=c.rows, mt=c.rows, mi=mma.m)
    no, nt, ni = op.n.split("nt", no=round_up(op.n.bound, width), nt=width, ni=mma.n)
    ko, kt, ki = op.k.split("kt", ko=round_up(op.k.bound, step), kt=step, ki=mma.k)
    a = op.cache_read(op.a, at=mt) if mma.uses_tiles or op.k.bound % mma.k_pack else op.a
    acc = op.accumulate(a, b, [op.batch, mo, no, ko, mt, nt, kt, ki, mi, ni])
    op.epilogue(acc, at=nt)

    p = op.loops.plan()
    p.keep_in_registers(acc)
    p.unroll(acc, ki, mi, ni)
    p.tensorize(acc, acc.intrinsic())
    lang.prefetch_rows(p, acc, ahead=c.prefetch)
