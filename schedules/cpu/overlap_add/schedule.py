"""Convolution or deconvolution as a product and an overlap-add, which is also called col2im.

for each box of outputs, shared among threads:
    products[pixel, tap, column] = src[pixel, :] x wei[:, tap, column]        (the GEMM schedule)
    for each output:  result = epilogue(the products of its taps, added up)

N has every tap of every output channel, so it fills vectors where the channels alone would not.
"""

from dataclasses import replace
from itertools import product
from math import prod

from tilewright.dsl import lang
from tilewright.dsl.lang import Axes, Contraction, Expr, Var, substitute, variables
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.overlap_add.space import OverlapAddSpace
from tilewright.targets.sizes import ceil_div, round_up

MOST_UNROLLED = 32
"""The taps and residues along the last axis that get code of their own."""


def plan(space: OverlapAddSpace, loops: lang.Loops, c: lang.Config) -> None:
    op, task = Contraction.of(loops.declaration), lang.variable("task")
    slides = lang.slides_of(op)
    boxes = {s.position: ceil_div(s.outputs, n) for s, n in zip(slides, space.box, strict=True)}
    tasks = Axes({**_along(op, op.at[0]), **boxes})
    start = tasks.at(task)
    start |= {s.position: start[s.position] * n for s, n in zip(slides, space.box, strict=True)}
    with loops.repeat(task, tasks.size, threads=c.threads):
        each, term = _products(loops, op, slides, space.box, start)
        gemm.plan(space, loops, c, each)
        _add(loops, op, term, dict(zip(boxes, space.box, strict=True)), start)


def _along(op: Contraction, index: Expr) -> dict[Var, int]:
    return {var: extent for var, extent in op.extents.items() if var in variables(index)}


def _products(
    loops: lang.Loops,
    op: Contraction,
    slides: list[lang.Slide],
    box: list[int],
    start: dict[Var, Expr],
) -> tuple[Contraction, Expr]:
    """The sums over channels for the pixels under a box, and the term that one tap adds of them.

    A box of pixels that would cross a border of src is shifted inwards, so none is padding.
    """
    (image, at), (weights, by), rank = op.a.source(), op.b.source(), len(slides)
    lang.require(not op.run_of(op.a.zero, op.a.scale, op.b.zero, op.b.scale), "no scale is summed")
    origins, sides = [], []
    for slide, count, index, size in zip(slides, box, at[2:], lang.shape(image)[2:], strict=True):
        low, high = _reach(op, slide, index)
        sides.append(side := min(size, (count - 1) * slide.stride + high - low + 1))
        origins.append(lang.clamp(start[slide.position] * slide.stride + low, 0, size - side))

    channels, (*_, summed) = _along(op, op.at[1]), op.k.extents.items()
    groups = Axes({v: n for v, n in channels.items() if v in variables(at)})
    outputs = {v: n for v, n in channels.items() if v not in groups.extents}
    pixels, taps = lang.variables_for(sides), lang.variables_for(lang.shape(weights)[-rank:])
    rows, columns = Axes(pixels), Axes(taps | outputs)
    m, n = lang.variable("m"), lang.variable("n")
    moved = {var: start[var] for var in _along(op, op.at[0])} | rows.at(m) | columns.at(n)
    pixel = image(*at[:2], *(origin + x for origin, x in zip(origins, pixels, strict=True)))
    a, b = (
        replace(factor, quantized=value, scale=None, inside=None).moved(moved)
        for factor, value in ((op.a, pixel), (op.b, weights(*by[:-rank], *taps)))
    )
    exact, wide = a.is_integer and b.is_integer, lang.type_of(op.total) == "float64"
    total = lang.variable("total", "int32" if exact else "float64" if wide else "float32")
    shape = rows.size, groups.size, round_up(columns.size, loops.target.lanes)
    held = loops.memory.allocate("products", shape, lang.type_of(total), lang.PER_THREAD)
    roles = groups, Axes({m: rows.size}), Axes({n: columns.size}), Axes(dict([summed]))
    each = Contraction(op.problem, held.name, [m, groups.flat(), n], *roles, a, b, total, total)

    read = {x: i - origin for x, i, origin in zip(pixels, at[2:], origins, strict=True)}
    read |= dict(zip(taps, by[-rank:], strict=True))
    return each, substitute(held(rows.flat(), groups.flat(), columns.flat()), read)


def _reach(op: Contraction, slide: lang.Slide, index: Expr) -> tuple[int, int]:
    """The first and last pixel that an axis's first output reads, with any residue of a stride."""
    steps = {var: range(extent) for var, extent in _along(op, index).items()}
    steps |= {slide.position: range(1), slide.tap: range(0, slide.taps, max(1, slide.taps - 1))}
    corners = (
        dict(zip(steps, map(lang.index, at), strict=True)) for at in product(*steps.values())
    )
    pixels = [int(lang.simplify(substitute(index, corner))) for corner in corners]
    return min(pixels), max(pixels)


def _add(
    loops: lang.Loops, op: Contraction, term: Expr, box: dict[Var, int], start: dict[Var, Expr]
) -> None:
    """Add up the taps of each output of the box. Lanes run along the last axis longer than 1."""
    *spatial, channel = (op.at[d] for d in (*range(2, len(op.at)), 1))
    extents = {var: n for i in (*spatial, channel) for var, n in _along(op, i).items()} | box
    dims = {var: lang.Dim(var.name, n) for var, n in (extents | dict(op.k.extents)).items()}
    at = start | {var: dim.index + start.get(var, 0) for var, dim in dims.items()}
    last = [var for var in extents if extents[var] > 1 or var is next(iter(extents))][-1]
    lanes = min(loops.target.lanes, max(2, 1 << (extents[last] - 1).bit_length()))
    (vector,) = dims[last].split("vector", vector=lanes)
    outer = [*(dims[var].whole() for var in extents if var is not last), vector]
    taps, lane = [dims[var].whole() for var in list(op.k.extents)[:-1]], vector.lanes()

    ends = (var < op.extents[var] for var, count in box.items() if op.extents[var] % count)
    exists = lang.all_of([*ends, op.where, lane.inside()])
    term = lang.guarded(lang.all_of([exists, op.a.inside, op.b.inside]), term)
    total = loops.reduction("added", [*outer, *taps, lane], taps, substitute(term, at))
    value = lang.cast(total(), lang.type_of(op.total))
    value = prod((f.scale for f in (op.a, op.b) if f.scale is not None), start=value)
    store = substitute(loops.memory.store(op.output, op.at, op.finish(value)), at)
    (exists,) = substitute([exists], at)
    result = loops.output("result", [*outer, lane], store, exists)

    p = loops.plan()
    p.compute_at(total, result, vector)
    p.keep_in_registers(total)
    across = {dims[var] for var in variables(spatial[-1]) - box.keys()}
    residues = [axis for axis in outer if axis.dim in across]
    if prod(axis.extent for axis in (taps[-1], *residues)) <= MOST_UNROLLED:
        p.unroll(total, taps[-1])
        p.unroll(result, *residues)
    for stage in (total, result):
        p.vectorize(stage, lane, lane.extent)
