"""Matmul, inner product and convolution on Intel's matrix units, straight from device memory.

for each tile of a block, and each of its sub-groups' `rows` x `columns`:
    for each step of `depth` instructions along K:
        prefetch the block's operands of a later step
        load fragments of A and B, decoding them as declared
        acc += a x b,  or with scales in groups:  acc += (a x b) * scales
    dst = epilogue(acc)
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, gpu, opencl
from tilewright.schedules.opencl.gemm.space import XeGemmSpace


def plan(space: XeGemmSpace, loops: opencl.Loops, c: lang.Config) -> None:
    mma, grouped = loops.dpas(space.mma.a, space.mma.b), bool(space.product.sizes)
    op, gate = loops.gated(grouped)
    zero = None if space.hoisted else op.b.zero
    op = replace(op, b=replace(op.b, zero=op.b.zero if space.hoisted else None))
    sum_type = "float32" if op.run_of(op.a.scale, op.b.scale) else mma.sum_type
    op = loops.hoist_scales(op, sum_type)
    op = replace(op, b=replace(op.b, zero=zero))
    a = loops.operand(op, "a", mma, copy=not space.product.slides)
    bs = [loops.operand(each, "b", mma) for each in filter(None, (op, gate))]

    high, wide, deep = c.rows * c.down, c.columns * c.across, c.depth * mma.k
    scheduler = gpu.GroupedTileScheduler if grouped else gpu.TileScheduler
    tiles = scheduler(op, high, wide, gpu.ceil_div(op.k.size, deep), band=4, parts=c.parts)
    partials = gpu.PartialSums(loops, op, c.parts) if c.parts > 1 else None

    with loops.launch_sub_groups(tiles.blocks, c.down * c.across, c.registers) as grid:
        tiles.start(grid)
        with tiles.each(grid) as block:
            at = block.moved(grid.warp // c.across * c.rows, grid.warp % c.across * c.columns)
            at = replace(at, row=gpu.bind(at.row), column=gpu.bind(at.column))
            accs = [_Tile(grid, mma, at, c, sum_type) for _ in bs]
            with gpu.loop(*tiles.k_range(grid)) as step:
                k = gpu.bind(step * deep)
                if c.prefetch:
                    a.prefetch(grid, at.batch, block.row, high, k + c.prefetch * deep, c.depth)
                    for b in bs:
                        b.prefetch(
                            grid, at.batch, block.column, wide, k + c.prefetch * deep, c.depth
                        )
                xs = a.load(grid, at.batch, at.row, c.rows, k, c.depth)
                for acc, b in zip(accs, bs, strict=True):
                    acc.add(op, xs, b.load(grid, at.batch, at.column, c.columns, k, c.depth), k)
            if partials:
                op, at = partials.op, partials.origin(at, tiles.part(grid))
            _store(grid, op, gate, at, accs)
    if partials:
        partials.reduce()


class _Tile:
    """A sub-group's `sums`, by the row and the column at which each instruction's begin."""

    def __init__(
        self, grid: gpu.Grid, mma: opencl.Dpas, at: gpu.TileOrigin, c: lang.Config, type: str
    ) -> None:
        self._grid, self._mma, self._at = grid, mma, at
        self._rows, self._columns = range(c.rows), range(0, c.columns, mma.n)
        self.sums = {at: mma.sums(type) for at in product(self._rows[:: mma.m], self._columns)}

    def add(
        self,
        op: lang.Contraction,
        xs: Sequence[Sequence[Expr]],
        ys: Sequence[Sequence[Expr]],
        k: Expr,
    ) -> None:
        mma, at, scaled = self._mma, self._at, op.a.scale is not None or op.b.scale is not None
        of_a = self._scales(op, op.a, op.m, [at.row + i for i in self._rows], k)
        columns = [at.column + self._grid.lane + j for j in self._columns]
        of_b = self._scales(op, op.b, op.n, columns, k)
        for (i, j), acc in self.sums.items():
            sums = mma.sums() if scaled else acc
            for x, y in zip(xs[i // mma.m], ys[j // mma.n], strict=True):
                mma.multiply(sums, x, y)
            if scaled:
                terms = (
                    gpu.scaled(x, s, of_b[j // mma.n]) for x, s in zip(sums, of_a[i:], strict=False)
                )
                acc.assign([total + term for total, term in zip(acc, terms, strict=True)])

    def _scales(
        self,
        op: lang.Contraction,
        factor: lang.Factor,
        axes: lang.Axes,
        lines: Sequence[Expr],
        k: Expr,
    ) -> list[Expr | None]:
        if factor.scale is None:
            return [None] * len(lines)
        known = op.batch.at(self._at.batch) | op.k.at(k)
        each = (known | axes.at(gpu.least(line, axes.size - 1)) for line in lines)
        return [gpu.bind(self._grid.evaluate(factor.scale, at)) for at in each]


def _store(
    grid: gpu.Grid,
    op: lang.Contraction,
    gate: lang.Contraction | None,
    at: gpu.TileOrigin,
    accs: Sequence[_Tile],
) -> None:
    op = replace(op, epilogue=grid.evaluate.with_scalars(op.epilogue))
    for i, j in accs[0].sums:
        column = gpu.bind(at.column + grid.lane + j)
        for row, (total, *other) in enumerate(
            zip(*(acc.sums[i, j] for acc in accs), strict=True), i
        ):
            epilogue = lang.substitute(op.epilogue, {gate.total: other[0]}) if gate else op.epilogue
            with gpu.when(None if at.end is None else at.row + row < at.end):
                own = replace(op, epilogue=epilogue)
                grid.evaluate.store_output(own, at.batch, at.row + row, column, total)
