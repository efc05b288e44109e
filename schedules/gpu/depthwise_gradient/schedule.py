"""The gradient of weights whose groups have few channels, with channels innermost.

    for each vector of channels and each line of taps, with a team of threads in `parts` blocks:
        for each of a thread's runs of `pixels`:
            load them once from both images;  for each pixel and tap:  acc += a * b
        add up the sums of the block's threads
    add up those of the blocks

A block has all the lines of taps and walks down the image, so it finds most of its pixels in L1.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, Var, gpu
from tilewright.schedules.gpu.columns.schedule import sum_bias
from tilewright.schedules.gpu.depthwise_gradient.space import GpuDepthwiseGradientSpace

Known = dict[Expr, Expr]


def plan(space: GpuDepthwiseGradientSpace, loops: gpu.Loops, c: lang.Config) -> None:
    op = loops.contraction()
    slide, (*lines, _, channel) = gpu.gradient_slide(op), op.n.extents
    outputs = {**op.batch.extents, **op.m.extents}
    lane = [var for var, extent in outputs.items() if extent > 1][-1]
    vectors = lang.Axes(outputs | {lane: outputs[lane] // c.lanes})
    strip, within = lang.variable("strip"), lang.variable("within")
    teams = lang.Axes(
        {strip: gpu.ceil_div(vectors.size, c.width)}
        | {tap: op.n.extents[tap] for tap in lines}
        | {within: c.width}
    )
    sample, *down, _ = op.k.extents
    runs = lang.Axes(
        {sample: op.k.extents[sample], slide.position: gpu.ceil_div(slide.outputs, c.pixels)}
        | {var: op.k.extents[var] for var in down}
    )
    (_, own), inputs = space.teams(c), op.n.extents[channel]
    members, share = c.threads // own, gpu.ceil_div(runs.size, c.parts)
    partials, blocks = gpu.PartialSums(loops, op, c.parts), gpu.ceil_div(teams.size, own)

    def team(number: Expr) -> tuple[Known, Expr]:
        """The channels and taps of one of the block's teams, and whether there is such a team."""
        number = grid.block % blocks * own + number
        at = teams.at(gpu.least(number, teams.size - 1))
        vector = gpu.bind(at.pop(strip) * c.width + at.pop(within))
        at |= vectors.at(gpu.least(vector, vectors.size - 1))
        known = {v: gpu.bind(i * c.lanes if v is lane else i) for v, i in at.items()}
        return known, lang.all_of([number < teams.size, vector < vectors.size])

    with loops.launch(blocks * c.parts, c.threads, resident=space.resident(c)) as grid:
        evaluate, part, member = grid.evaluate, grid.block // blocks, grid.thread // own
        sums = [gpu.Registers(inputs * c.lanes, fill=0) for _ in range(slide.taps)]
        known, exists = team(grid.thread % own)
        end = gpu.least((part + 1) * share, runs.size)
        with (
            gpu.when(lang.all_of([exists, member < members])),
            gpu.loop(part * share + member, end, members) as run,
        ):
            known |= {var: gpu.bind(i) for var, i in runs.at(run).items()}
            span = lang.Span(slide, gpu.bind(known[slide.position] * c.pixels), c.pixels)
            _accumulate(evaluate, op, known, span, lane, sums)

        exchange = grid.shared(4 * inputs * c.lanes * c.threads)
        for tap, held in enumerate(sums):
            for i, value in enumerate(held):
                grid.store("shared", exchange + 4 * (i * c.threads + grid.thread), [value])
            grid.sync()
            with gpu.loop(grid.thread, len(held) * own, c.threads) as entry:
                total, i = gpu.Registers(1, fill=0), entry // own
                with gpu.loop(0, members, unroll=8) as other:
                    address = exchange + 4 * (i * c.threads + other * own + entry % own)
                    total[0] += grid.load("shared", address, 1, "float32")[0]
                at, exists = team(entry % own)
                at |= {lane: at[lane] + i % c.lanes, channel: i // c.lanes, slide.tap: tap}
                batch, row, column = (evaluate(x.flat(), at) for x in (op.batch, op.m, op.n))
                with gpu.when(exists):
                    batch += part * op.batch.size
                    evaluate.store_output(partials.op, batch, row, column, total[0])
            grid.sync()
    partials.reduce()
    sum_bias(loops)


def _accumulate(
    evaluate: gpu.Evaluator,
    op: lang.Contraction,
    known: Known,
    span: lang.Span,
    lane: Var,
    sums: Sequence[gpu.Registers],
) -> None:
    """Add one run's products. A tap's `sums` are those of each input channel's lanes in turn."""
    slide, (*_, (channel, inputs)) = span.slide, op.n.extents.items()
    lanes = len(sums[0]) // inputs

    def load(factor: lang.Factor, at: Known, var: Var, count: int, exists: Expr) -> list[Expr]:
        each = [at | {var: at[var] + i} for i in range(count)]
        inside = None if factor.inside is None else evaluate(factor.inside, each[0])
        each = evaluate.preload([factor.quantized], each, var, lang.all_of([exists, inside]))
        return [evaluate(replace(factor, inside=None).value(), one) for one in each]

    def load_b(at: Known, exists: Expr) -> list[Expr]:
        """For each sum. Lanes that are in one group share their values."""
        if lane in lang.variables(op.b.quantized):
            each = (at | {channel: lang.index(i)} for i in range(inputs))
            return [y for one in each for y in load(op.b, one, lane, lanes, exists)]
        count = gcd(inputs, 8)
        starts = (at | {channel: lang.index(i)} for i in range(0, inputs, count))
        ys = [y for one in starts for y in load(op.b, one, channel, count, exists)]
        return [y for y in ys for _ in range(lanes)]

    a, b = [], {}
    for output in range(span.count):  # If a pixel's first reader is past the end, so are the rest.
        at = known | {slide.position: span.first + output}
        is_tail = output >= slide.outputs % span.count > 0
        exists = at[slide.position] < slide.outputs if is_tail else None
        a.append(load(op.a, at, lane, lanes, exists))
        for tap in range(slide.taps):
            if span.pixel(output, tap) not in b:
                b[span.pixel(output, tap)] = load_b(at | {slide.tap: lang.index(tap)}, exists)
    for output, xs in enumerate(a):
        for tap, held in enumerate(sums):
            for i, y in enumerate(b[span.pixel(output, tap)]):
                held[i] += xs[i % lanes] * y
