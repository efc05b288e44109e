"""Convolutions whose groups have few input channels, without matrix units, with channels innermost.

    for each tile of `lines` x `pixels` outputs, and each vector of channels, with a thread:
        for each line of inputs that the tile reads:
            load its pixels once
            for each line of the tile, tap and pixel that uses them:  acc += a * b
        result = epilogue(acc)

Neighbouring threads take neighbouring channels, so they read whole cache lines, and the tiles of a
block share their borders and weights in L1. Weights are packed as values of the sum's type.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import gcd

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, Var, gpu
from tilewright.problems.sizes import Size
from tilewright.schedules.gpu.depthwise.space import GpuDepthwiseSpace

Known = dict[Expr, Expr]


def plan(space: GpuDepthwiseSpace, loops: gpu.Loops, c: lang.Config) -> None:
    op = loops.contraction()
    scales = op.a.scale, op.b.scale
    if op.a.is_integer and op.b.is_integer and not op.run_of(*scales):
        total = lang.variable("total", "int32")
        op = replace(op, total=total, epilogue=op.finish(gpu.scaled(total, *scales)))
        op = replace(op, a=replace(op.a, scale=None), b=replace(op.b, scale=None))
    conv = gpu.Stencil.of(op)
    packing = gpu.is_constant(op, op.b.value())
    table = loops.reserve(conv.table, constant=packing)
    loops.store_elements(conv.table, table, packing=packing)
    loops.places[conv.table] = table

    # The last slides are tiled and their taps unrolled. The taps of any others are a loop.
    counts = [c.lines, c.pixels] if space.unrolls_lines(c) else [c.pixels]
    looped, tiled = conv.slides[: -len(counts)], conv.slides[-len(counts) :]
    taps = lang.Axes({slide.tap: slide.taps for slide in looped})
    sizes = {slide.position: count for slide, count in zip(tiled, counts, strict=True)}
    *groups, channel = conv.channels.extents
    vectors = lang.Axes({**conv.channels.extents, channel: op.extents[channel] // c.lanes})
    lang.require(op.extents[channel] % c.lanes == 0, f"channels come in vectors of {c.lanes}")
    width, strip = gcd(c.width, vectors.size), lang.variable("strip", "int64")
    others = {v: n for v, n in op.extents.items() if v not in {*groups, channel, *sizes}}
    residues = {v: n for v, n in others.items() if v in set(conv.table_at)}
    tiles = lang.Axes(
        {v: n for v, n in others.items() if v not in residues}
        | {strip: vectors.size // width}
        | {v: gpu.ceil_div(op.extents[v], count) for v, count in sizes.items()}
        | residues
    )

    blocks = gpu.ceil_div(tiles.size * width, c.threads)
    with loops.launch(blocks, c.threads, resident=space.resident(c), early=True) as grid:
        evaluate = grid.evaluate
        number = gpu.bind(lang.cast(grid.block, evaluate.index_type) * c.threads + grid.thread)
        known = _bound(tiles.at(number // width), sizes)
        known |= _bound(vectors.at(known[strip] * width + number % width), {channel: c.lanes})
        spans = [lang.Span(s, known[s.position], sizes[s.position]) for s in tiled]
        tile = _Tile(grid, op, conv, spans, c.lanes)
        grid.admit_next()
        grid.await_inputs()
        with gpu.when(number < tiles.size * width):
            with gpu.loop(0, taps.size) as tap:
                tile.accumulate(known | _bound(taps.at(tap), {}))
            tile.store(known)


def _bound(at: Mapping[Var, Expr], units: Mapping[Var, int]) -> Known:
    return {var: gpu.bind(i * units.get(var, 1)) for var, i in at.items()}


class _Tile:
    """A thread's sums: a vector of channels for each output of the `spans`."""

    def __init__(
        self,
        grid: gpu.Grid,
        op: lang.Contraction,
        conv: gpu.Stencil,
        spans: Sequence[lang.Span],
        lanes: int,
    ) -> None:
        self._evaluate, self._op, self._conv, self._spans = grid.evaluate, op, conv, spans
        self._channel, self._lanes = list(conv.channels.extents)[-1], lanes
        self._inputs, self._type = op.k.extents[conv.channel], lang.type_of(op.total)
        outputs = product(*(range(span.count) for span in spans))
        self._acc = {output: gpu.Registers(lanes, self._type, 0) for output in outputs}
        self._weight = conv.table(*conv.table_at)
        self._a = replace(conv.a, inside=None).value()

    def accumulate(self, known: Known) -> None:
        """Add the products of all the unrolled taps, a line of inputs at a time."""
        lines: dict[tuple[int, ...], list[tuple[tuple[int, ...], ...]]] = {}
        for tap in product(*(range(span.slide.taps) for span in self._spans)):
            for output in self._acc:
                pixel = tuple(map(lang.Span.pixel, self._spans, output, tap))
                lines.setdefault(pixel[:-1], []).append((pixel, output, tap))
        a, b = {}, {}
        for _, uses in sorted(lines.items()):
            for pixel, output, tap in sorted(uses):  # If a pixel's first reader is past the end,
                if pixel not in a:  # so are the others.
                    a[pixel] = self._load_a(known | self._at(output, tap), self._exists(output))
            for pixel, output, tap in uses:
                if tap not in b:
                    b[tap] = self._load_b(known | self._at(output, tap))
                for xs, ys in zip(a[pixel], b[tap], strict=True):
                    for lane in range(self._lanes):
                        self._acc[output][lane] += xs[lane] * ys[lane]

    def store(self, known: Known) -> None:
        """Apply the epilogue. What it reads is loaded first, a line of outputs at a time."""
        evaluate, op, channel = self._evaluate, self._op, self._channel
        fixed = {var: known[var] for var in self._conv.channels.extents}
        shared = evaluate.preload([op.epilogue], self._vector(fixed, channel, self._lanes), channel)
        outputs, count = list(self._acc), self._spans[-1].count
        for first in range(0, len(outputs), count):
            loaded = []
            for output in outputs[first : first + count]:
                each = [known | lane | self._at(output) for lane in shared]
                inside = None if op.where is None else evaluate(op.where, each[0])
                exists = lang.all_of([self._exists(output), inside])
                each = evaluate.preload([op.epilogue], each, channel, exists)
                loaded.append((exists, zip(each, self._acc[output], strict=True)))
            for exists, sums in loaded:
                with gpu.when(exists):
                    each = [lane | {op.total: total} for lane, total in sums]
                    values = [gpu.bind(evaluate(op.epilogue, lane)) for lane in each]
                    evaluate.store_lanes(evaluate.place(op.output), op.at, each, channel, values)

    def _at(self, output: Sequence[int], tap: Sequence[int] = ()) -> Known:
        at = {s.slide.position: s.first + i for s, i in zip(self._spans, output, strict=True)}
        return at | {s.slide.tap: lang.index(i) for s, i in zip(self._spans, tap, strict=False)}

    def _exists(self, output: Sequence[int]) -> Expr | None:
        ends = ((s, i) for s, i in zip(self._spans, output, strict=True))
        rests = ((s, i, s.slide.outputs % s.count) for s, i in ends)
        ragged = (
            (s, i) for s, i, rest in rests if rest and i >= (1 if isinstance(rest, Size) else rest)
        )
        return lang.all_of(s.first + i < s.slide.outputs for s, i in ragged)

    def _vector(self, known: Known, var: Var, count: int) -> list[Known]:
        return [known | {var: known[var] + lane} for lane in range(count)]

    def _load_a(self, known: Known, exists: Expr | None) -> list[list[Expr]]:
        """For each input channel, the value of each lane. Lanes that are in one group share it."""
        evaluate, a, k = self._evaluate, self._conv.a, self._conv.channel
        is_bare = a.type is not None and a.zero is None  # A skipped load then gives the padding.
        shared = self._channel not in lang.variables(self._a)
        var, count = (k, gcd(self._inputs, 8)) if shared else (self._channel, self._lanes)
        values = []
        for i in range(0, self._inputs, count if shared else 1):
            each = self._vector(known | {k: lang.index(i)}, var, count)
            where = lang.all_of([exists, None if a.inside is None else evaluate(a.inside, each[0])])
            xs = [evaluate(self._a, x) for x in evaluate.preload([a.quantized], each, var, where)]
            xs = [x if is_bare else lang.guarded(where, x) for x in xs]
            xs = [gpu.bind(lang.cast(x, self._type)) for x in xs]
            values += [[x] * self._lanes for x in xs] if shared else [xs]
        return values

    def _load_b(self, known: Known) -> list[list[Expr]]:
        inputs = (known | {self._conv.channel: lang.index(i)} for i in range(self._inputs))
        vectors = (self._vector(each, self._channel, self._lanes) for each in inputs)
        loaded = (self._evaluate.preload([self._weight], each, self._channel) for each in vectors)
        return [[gpu.bind(lane[self._weight]) for lane in each] for each in loaded]
