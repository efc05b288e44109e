"""Batch-reduce GEMM: keep a tile of sums in registers while a panel of B streams by.

for each block of M and N, shared among threads:
    for each block of K:
        for each panel of columns, and each tile of rows:        (or the tiles first)
            for each step:  acc += a x b
            result = epilogue(acc)                (after the last block, if there are several)
"""

from tilewright.dsl import lang
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.targets.instructions import MMAS


def plan(
    space: GemmSpace, loops: lang.Loops, c: lang.Config, pattern: lang.Contraction | None = None
) -> lang.Plan:
    """Another schedule may give the `pattern` that it has made of its own declaration."""
    op = loops.contraction(MMAS[c.dot], pattern, space.shape.taps > 1)
    mma = op.mma
    mo, mt, mi = op.m.split("mt", mo=c.m_block, mt=c.rows, mi=mma.m)
    no, nt, ni = op.n.split("nt", no=c.n_block, nt=c.vectors * mma.n, ni=mma.n)
    ko, kt, ki = op.k.split("kt", ko=c.k_block, kt=c.unroll * mma.k_pack, ki=mma.k)
    mo.even(mt)
    tasks = [op.batch, no, mo] if space.columns_first else [op.batch, mo, no]
    tasks = [mo, op.batch, no] if space.rows_first else tasks
    outer, inner = (nt, mt) if c.order == "columns" else (mt, nt)

    b: lang.Source = op.b
    if not space.variable_weights:
        b = op.pack(op.b, nt.unit, space.compression(c) > 1, space.pack_threads)
    elif c.wei == "packed":
        b = op.pack(op.b, nt.unit)
    elif space.transposes(c):
        b = op.transpose(op.b)
    # The operand that the outer loop moves is copied at each of its steps, the other once a block.
    b = op.cache_read(b, at=nt if outer is nt else ko) if c.wei == "panel" else b
    copies = c.src == "copy" or op.a_needs_copy
    a = op.cache_read(op.a, at=mt if outer is mt else ko) if copies else op.a

    acc = op.accumulate(a, b, [*tasks, ko, outer, inner, *op.taps, kt, ki, mi, ni])
    result = op.epilogue(acc, at=inner if ko.extent == 1 else tasks[-1])

    p = loops.plan()
    p.parallelize(result, tasks, c.threads)
    p.keep_in_registers(acc)
    p.unroll(acc, ki, mi, ni)
    p.tensorize(acc, acc.intrinsic(streaming={"src": acc.a, "wei": acc.b}.get(c.passing)))
    lang.prefetch_panel(p, acc, ahead=c.prefetch)
    if c.lookahead:
        lang.prefetch_next_panel(p, acc)
    if space.fetches_rows(c):
        lang.prefetch_next_strip(p, acc)
    lang.prefetch_result(p, acc, level=c.fetch_dst)
    return p
