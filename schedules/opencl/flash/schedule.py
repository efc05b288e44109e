"""Attention in one pass over the keys, on Intel's matrix units.

    for each tile of queries and of `columns` results, with a sub-group:
        for each `step` of keys:
            scores = keys x queries;  p = online softmax(scores)
            acc = acc * rescale + values x p
        dst = epilogue(acc / row sum)

Both products are transposed, so a lane has all the scores of its query. The softmax then needs no
other lane, and the probabilities already lie as the second product's B.
"""

from dataclasses import replace
from functools import reduce

from tilewright.dsl import lang
from tilewright.dsl.lang import gpu, opencl
from tilewright.schedules.gpu.online.softmax import Logits, Softmax
from tilewright.schedules.opencl.flash.space import FlashSpace

_MOST_ROWS = 32  # of one load of values


def plan(space: FlashSpace, loops: opencl.Loops, c: lang.Config) -> None:
    heads, mma = loops.attention(space.packed), loops.dpas(space.mma.a, space.mma.b)
    scores, output, copy = heads.scores.transposed(), heads.output.transposed(), not space.packed
    if heads.length is not None:
        (key,) = output.k.extents
        output = replace(output, a=replace(output.a, inside=key < heads.length))
    k, q = loops.operand(scores, "a", mma, copy), loops.operand(scores, "b", mma)
    v, depth = loops.operand(output, "a", mma, copy), c.step // mma.k
    head_steps = gpu.ceil_div(scores.k.size, mma.k)
    tiles = gpu.TileScheduler(heads.output, c.sub_groups * mma.n, c.columns, 1)

    with (
        loops.launch_sub_groups(tiles.blocks, c.sub_groups, c.registers) as grid,
        tiles.each(grid) as at,
    ):
        top = gpu.bind(at.row + grid.warp * mma.n)
        row, logits, softmax = (
            gpu.bind(top + grid.lane),
            Logits(grid, heads, at.batch),
            Softmax(grid),
        )
        acc = [mma.sums() for _ in range(0, c.columns, mma.m)]
        with gpu.loop(0, logits.steps(top, mma.n, c.step)) as turn:
            first = gpu.bind(turn * c.step)
            if c.prefetch:
                k.prefetch(grid, at.batch, first + c.prefetch * c.step, c.step, 0, head_steps)
                v.prefetch(grid, at.batch, at.column, c.columns, first + c.prefetch * c.step, depth)
            sums = [mma.sums() for _ in range(0, c.step, mma.m)]
            with gpu.loop(0, head_steps) as d:
                ((y,),) = q.load(grid, at.batch, top, mma.n, d * mma.k, 1)
                xs = k.load(grid, at.batch, first, c.step, d * mma.k, 1)
                for each, (x,) in zip(sums, xs, strict=True):
                    mma.multiply(each, x, y)

            own = [logits.of(x, row, first + j) for j, x in enumerate(x for s in sums for x in s)]
            powers, rescale = softmax.absorb(own, reduce(gpu.greatest, own))
            words = grid.pack(mma.b, [logits.kept(p, row, first + j) for j, p in enumerate(powers)])
            ys = [mma.fragment(words[i : i + 8]) for i in range(0, len(words), 8)]
            for start in range(0, c.columns, _MOST_ROWS):
                size = min(_MOST_ROWS, c.columns - start)
                values = v.load(grid, at.batch, at.column + start, size, first, depth)
                for each, xs in zip(acc[start // mma.m :], values, strict=False):
                    each.assign([x * rescale for x in each])
                    for x, y in zip(xs, ys, strict=True):
                        mma.multiply(each, x, y)

        share = softmax.share(softmax.total[0])
        for j, x in enumerate(x for each in acc for x in each):
            grid.evaluate.store_output(heads.output, at.batch, row, at.column + j, x * share)
