"""Winograd's convolution: both transforms and the matmuls between them, a task at a time in L2.

for each block of tiles and columns, shared among threads:
    for each tile:  transform its pixels into points
    for each point, panel of columns and register tile:
        for each step:  acc += a x b
    for each tile:  transform its sums back;  result = epilogue(them)

A row of the matmuls is a tile of the image, and their batch is the points.
"""

from tilewright.dsl import lang
from tilewright.kernels import winograd
from tilewright.problems.drivers.conv import Convolution
from tilewright.schedules.cpu.winograd.space import WinogradSpace
from tilewright.schedules.cpu.winograd.transforms import InputTransform, OutputTransform
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import round_up


def plan(space: WinogradSpace, loops: lang.Loops, c: lang.Config) -> lang.Plan:
    assert isinstance(space.ranged, Convolution)
    declaration = winograd.declare(loops.declaration, space.ranged, c.tile)
    op = loops.contraction(MMAS["fma"], _point_products(declaration))
    mo, mt, mi = op.m.split("mt", mo=c.m_block, mt=c.rows, mi=1)
    no, nt, ni = op.n.split("nt", no=c.n_block, nt=c.vectors * op.mma.n, ni=op.mma.n)
    ko, kt, ki = op.k.split("kt", ko=round_up(op.k.bound, c.unroll), kt=c.unroll, ki=1)
    mo.even(mt)

    b = op.pack(op.b, nt.unit, threads=space.pack_threads)
    a = InputTransform(op, declaration)
    acc = op.accumulate(a, b, [mo, no, op.batch, ko, nt, mt, kt, ki, mi, ni])
    result = OutputTransform(acc, declaration).result

    p = loops.plan()
    p.parallelize(result, [mo, no], c.threads)
    p.storage_align(acc.total, op.batch, lang.LINE // 4)
    p.keep_in_registers(acc)
    p.unroll(acc, ki, mi, ni)
    p.tensorize(acc, acc.intrinsic())
    lang.prefetch_panel(p, acc, ahead=c.prefetch)
    if c.lookahead:
        lang.prefetch_next_panel(p, acc)
    return p


def _point_products(declaration: lang.Declaration) -> lang.Contraction:
    """The sum in the middle. Its B is the transformed weights, ready to be packed."""
    (products,) = filter(lang.is_reduction, declaration.tensors())
    extents = lang.variables_for(lang.shape(products))
    axes, summed = list(extents.items()), lang.element(products, list(extents))
    batch, m, n = (lang.Axes(dict(role)) for role in (axes[4:], axes[:3], axes[3:4]))
    k = lang.Axes(lang.extents_of(summed))
    image, weights = lang.factors_in(summed)
    a, b = lang.Factor(image, None), lang.Factor(lang.inline(weights), None)
    at, total = list(extents), lang.variable("total", lang.type_of(summed))
    return lang.Contraction(declaration.problem, "dst", at, batch, m, n, k, a, b, total, total)
