"""Direct convolution: the batch-reduce GEMM, with a tile's rows along a line of dst.

for each block of lines, pixels and columns, shared among threads:
    patch = the pixels that the block reads        (unless they are read in place)
    for each panel of columns:                     (or each tile first)
        for each line, and each tile of its pixels:
            for each tap that is not padding:
                for each step:  acc += patch x b
            result = epilogue(acc)
"""

from tilewright.dsl import lang
from tilewright.schedules.cpu.conv.patch import Patch
from tilewright.schedules.cpu.conv.space import ConvSpace
from tilewright.targets.instructions import MMAS


def plan(space: ConvSpace, loops: lang.Loops, c: lang.Config) -> lang.Plan:
    image = space.image
    op = loops.convolution(MMAS[c.dot], merged=image.merged, wrapped=image.wrapped)
    mma, transposed = op.mma, space.transposed_images(c)
    lo, line = op.lines.split(lo=c.line_block, line=1)
    mo, mt, mi = op.m.split("mt", mo=c.m_block, mt=c.rows, mi=mma.m)
    no, nt, ni = op.n.split("nt", no=c.n_block, nt=c.vectors * mma.n, ni=mma.n)
    ko, kt, ki = op.k.split("kt", ko=c.k_block, kt=c.unroll * mma.k_pack, ki=mma.k)
    if op.lines.varies:
        lo.even(line)
    else:
        mo.even(mt)
    tasks = [lo, mo, op.batch, no]  # Each thread gets a band of lines.
    tiles = [nt, line, mt] if c.order == "columns" else [line, mt, nt]

    b = op.pack(op.b, nt.unit, threads=space.pack_threads)
    copies = c.src == "patch" or op.a_needs_copy
    a = Patch(op, channels_first="src" in transposed) if copies else op.a
    acc = op.accumulate(a, b, [*tasks, ko, *tiles, *op.taps, kt, ki, mi, ni])
    finish = _channels_first if "dst" in transposed else lang.TiledContraction.epilogue
    result = finish(op, acc, tiles[-1] if ko.extent == 1 else no)

    p = loops.plan()
    p.parallelize(result, tasks, c.threads)
    if space.weighs_lines and not space.ranged.ranges:
        p.weigh(result, lo, space.line_work(c))
    p.keep_in_registers(acc)
    p.unroll(acc, ki, mi, ni)
    p.tensorize(acc, acc.intrinsic(streaming={"src": acc.a, "wei": acc.b}.get(c.passing)))
    op.skip_padding(p, acc, by_row=c.skip == "pixels")
    lang.prefetch_panel(p, acc, ahead=c.prefetch)
    if c.lookahead:
        lang.prefetch_next_panel(p, acc)
    lang.prefetch_result(p, acc, level=c.fetch_dst)
    return p


def _channels_first(op: lang.TiledContraction, acc: lang.Accumulator, at: lang.Axis) -> lang.Stage:
    """The epilogue for a channels-first dst: transpose a line's sums, and go along its pixels."""
    t, sums, lanes = acc.tile, op.sums(acc, at), op.mma.n
    pixel, (line,) = t.mo.within("pixel"), t.line

    def value(x: lang.Expr, column: lang.Expr) -> lang.Expr:
        moved = {axis: x // axis.unit % axis.extent for axis in (t.mt, t.mi, *t.row)}
        return sums(moved | {axis: column // axis.unit % axis.extent for axis in (t.ni, t.lane)})

    outer = [*t.lo, t.mo, op.batch, t.no, t.nt, line]
    transposed = lang.Transpose(op.loops, "dst", outer, (t.mo.unit, t.nt.unit), value, lanes)
    total = transposed(pixel.var, op.n.position([t.ni, t.lane]))
    result = op.store(acc, [*outer, t.ni, t.lane, pixel], total)

    def place(p: lang.Plan) -> None:
        transposed.place(p, result, line)
        p.compute_at(sums, result, line)
        p.vectorize(result, pixel, lanes)

    op.loops.place(place)
    return result
