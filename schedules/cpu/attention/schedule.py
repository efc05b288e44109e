"""Attention: two batch-reduce GEMMs around an online softmax, a strip of queries at a time.

for each block of rows, shared among threads:
    for each block of keys that it can see:
        pack the keys and values                       (unless a single strip reads them)
        for each strip of rows:
            logits = queries x keys
            raise row_max;  rescale = exp(the old row_max - row_max)
            probabilities = exp(logits - row_max)
            row_sum = row_sum * rescale + the probabilities, added up
            sums    = sums * rescale + probabilities x values
    result = sums / row_sum

New keys are first appended to their cache. In a packed batch over a cache, the sequences that are
only decoding then run as single strips, and the others after them. Under an author's mask, a task
skips the blocks that it cannot see, and a strip the keys at either end of a block.
"""

from dataclasses import replace
from math import inf

from tilewright.dsl import lang
from tilewright.dsl.lang import Axes
from tilewright.problems.dtypes import DType
from tilewright.schedules.cpu.attention.masks import AllKeys, MaskedKeys
from tilewright.schedules.cpu.attention.softmax import OnlineSoftmax
from tilewright.schedules.cpu.attention.space import AttentionSpace
from tilewright.schedules.cpu.attention.tasks import EvenTasks, PackedTasks, Tasks
from tilewright.targets.instructions import HALF_TYPES, MMAS, Mma, mmas_for
from tilewright.targets.sizes import round_up


def plan(space: AttentionSpace, loops: lang.Loops, c: lang.Config) -> None:
    op, mask = lang.Attention.of(loops.declaration, by_sequence=True).sparse(mixes_heads=True)
    op = op.unscaled() if MMAS[c.dot].a in HALF_TYPES or space.hoists_scales else op
    for table in op.tables:
        loops.store_table(table)
    loops.scatter(space.append_threads(c))
    if op.starts is None:
        kind = EvenTasks if space.varies else Tasks
        softmax = _attend(space, loops, kind(op, space.lanes, c, merged=False), mask)
        if c.splits > 1:
            whole = kind(op, space.lanes, c, merged=True)
            with loops.repeat(whole.task, whole.count, whole.values, whole.where):
                softmax.finish(whole)
        return
    if short := space.decoding(c):
        _attend(space, loops, PackedTasks(op, space.lanes, short, 0, short.rows), mask, "short_")
    tasks = PackedTasks(op, space.lanes, c, short.rows if short else 0, None)
    assert tasks.owners is not None
    loops.store_table(tasks.owners)
    _attend(space, loops, tasks, mask)


def _attend(
    space: AttentionSpace,
    loops: lang.Loops,
    t: Tasks,
    mask: lang.BlockMask | None,
    prefix: str = "",
) -> OnlineSoftmax:
    op, c, mma = t.op, t.c, MMAS[t.c.dot]
    first = _scores_mma(space, c)
    softmax = OnlineSoftmax(loops, t, prefix, first)
    scores = loops.contraction(first, _queries_by_keys(space, t, softmax, c))
    weighted = loops.contraction(mma, _probabilities_by_values(op, t, softmax, c))
    seen = AllKeys(loops, t) if mask is None else MaskedKeys(loops, t, mask)
    scores.n.limit(t.span, t.grain, seen.first_panel)
    weighted.k.limit(*((t.used, 1) if t.streams else (t.span, t.grain)), seen.start)

    with loops.repeat(t.task, t.count, t.values, t.where, c.threads):
        softmax.start()
        seen.begin_task()
        with seen.each_block():
            keys, values = _b(scores, c, c.key_vectors), _b(weighted, c, c.value_vectors)
            with loops.repeat(t.strip, t.strips(), seen.of_strip(), where=t.span > 0):
                _multiply(scores, keys, t, c.key_vectors)
                seen.hide(softmax.logits)
                softmax.update(seen.start)
                _multiply(weighted, values, t, c.value_vectors)
        if c.splits == 1:
            softmax.finish(t)
    return softmax


def _scores_mma(space: AttentionSpace, c: lang.Config) -> Mma:
    """Queries and keys of s8 are multiplied as bytes, where the keys are packed."""
    if not space.has_bytes or c.m_block == c.rows:
        return MMAS[c.dot]
    mmas = mmas_for(space.machine.target, DType.S8, DType.S8, "strict")
    return next((mma for mma in mmas if (mma.m, mma.k) == (1, 4)), MMAS[c.dot])


def _queries_by_keys(
    space: AttentionSpace, t: Tasks, s: OnlineSoftmax, c: lang.Config
) -> lang.Contraction:
    """logits = the strip's queries x the block's keys, masked."""
    op, m, n = t.op, lang.variable("m"), lang.variable("n")
    a = s.query(t.row(m))
    b = op.factor(lang.substitute(op.key, t.key_at(n)), t.has_key(n))
    if t.streams and space.ranged.inputs["key"].order[-1] == 2:
        b = replace(op.factor(lang.substitute(op.key, t.key_at(t.readable(n))), None), inside=None)
    score = op.score if op.key_scale is None else op.score * op.key_scale
    logit = lang.substitute(
        lang.substitute(op.logit, {op.score: score}), t.key_at(n) | t.query_at(t.row(m))
    )
    logit = lang.guarded(t.has_key(n), logit, lang.constant(-inf, "float32"))
    axes = Axes({m: c.rows}), Axes({n: c.k_block}), Axes({op.d: op.extents[op.d]})
    return lang.Contraction(
        op.problem, s.logits.name, [m, n], Axes({}), *axes, a, b, op.score, logit
    )


def _probabilities_by_values(
    op: lang.Attention, t: Tasks, s: OnlineSoftmax, c: lang.Config
) -> lang.Contraction:
    """sums = sums * rescale + the strip's probabilities x the block's values."""
    m, n, k = lang.variable("m"), op.at[3], lang.variable("k")
    a = lang.Factor(s.probabilities(m, k), s.type)
    b = op.factor(lang.substitute(op.value, t.key_at(k)), t.has_key(k))
    b = replace(b, inside=None) if t.streams else b
    at = [s.slot, t.row(m), n]
    updated = s.sums(*at) * s.rescale(m) + op.sum
    axes = Axes({m: c.rows}), Axes({n: op.extents[n]}), Axes({k: c.k_block})
    return lang.Contraction(op.problem, s.sums.name, at, Axes({}), *axes, a, b, op.sum, updated)


def _b(op: lang.TiledContraction, c: lang.Config, vectors: int) -> lang.Source:
    """A block's keys or values, which are packed if several strips read them."""
    if c.m_block > c.rows or op.mma.uses_tiles:
        return op.pack(op.b, vectors * op.mma.n)
    return op.transpose(op.b) if op.b.lies_along(op.k) else op.b


def _multiply(op: lang.TiledContraction, b: lang.Source, t: Tasks, vectors: int) -> None:
    """One strip, a register tile at a time."""
    c, mma, width = t.c, op.mma, vectors * op.mma.n
    transposed = isinstance(b, lang.ReadB) and b.transposed
    step = (mma.n if transposed else max(2, mma.k_groups)) * mma.k_pack
    step = max(step, 4) if t.streams else step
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
    lang.prefetch_rows(p, acc, ahead=c.prefetch, evenly=t.streams)
    if t.streams and "block_table" in t.op.problem.inputs:
        lang.prefetch_pages(p, acc, ahead=2 * c.prefetch)
