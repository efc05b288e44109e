"""The gradient of depthwise weights: keep a row of taps in registers while lines stream by.

copy the images that are not channels last
for each run of lines and block of channels, shared among threads:
    for each band of lines, tile of channels and row of the window:
        for each pixel of the band, and each tap:  acc[tap] += diff_dst * src
        total += acc
add up the runs in order;  add up the bias

The channels of diff_dst lie in the lanes, and a row of taps has the channels of src that they read.
In small groups, src's channels do, and each of diff_dst's in turn is spread over its group's lanes.
"""

from dataclasses import replace

from tilewright.dsl import lang
from tilewright.schedules.cpu.depthwise_gradient.space import DepthwiseGradientSpace
from tilewright.schedules.cpu.weight_gradient import copies


def plan(space: DepthwiseGradientSpace, loops: lang.Loops, c: lang.Config) -> None:
    weights, *bias = loops.declaration.outputs
    op = copies.windows_as_b(lang.Contraction.of(loops.declaration.only(weights)), space.windows)
    loops.vectors = c.vectors
    a = copies.channels_last(loops, op.a)
    b = copies.padded(loops, op) if space.padded else copies.channels_last(loops, op.b)

    # The sum runs over lines of pixels. The weights have channels, and rows of taps.
    summed, kept = list(op.k.extents.items()), list(op.output_axes.items())
    head, (*window, last) = kept[: 1 - len(summed)], kept[1 - len(summed) :]
    own, other = (lang.variables(f.quantized) for f in ((a, b) if space.spread else (b, a)))
    apart = [axis for axis in head if axis[0] in own - other]
    across = [axis for axis in head if axis[0] not in own - other]
    inner = ([*window, *apart], [last]) if space.spread else (window, [last, *apart])
    parts = summed[:-1], summed[-1:], across, *inner
    roles = [lang.Axes(dict(part)) for part in parts]
    dims = [lang.Dim(name, role.size) for name, role in zip("lxcrk", roles, strict=True)]
    at = {v: i for role, d in zip(roles, dims, strict=True) for v, i in role.at(d.index).items()}
    (lines, pixels, channels, rows, taps), lanes = dims, space.lanes
    run, band, line = lines.split(run=space.run(c), band=c.band, line=1)
    co, ct, v = channels.split("ct", co=space.block(c), ct=c.vectors * lanes, v=lanes)
    kt, tap = taps.split("kt", kt=space.tile_taps(c), tap=1)
    row, x, lane = rows.whole(), pixels.whole(), v.lanes()
    outer = [run, co, band, ct, row, kt, line, x]

    def load(factor: lang.Factor) -> lang.Expr:
        """Padding is skipped below, so only the last channels need a guard."""
        return lang.guarded(lane.inside(), replace(factor, inside=None).moved(at).value())

    value, loaded = load(a), []
    if space.spread:
        (group, _), ((turn, count),), size = head[0], apart, space.windows.channels
        first = lang.substitute(at[group], {channels.index: channels.position([co, ct, v])})
        read = a.moved(at | {group: first, turn: at[turn] + lane.var}).value()
        reader = (lane.var + count - 1) // count * size
        (wanted,) = lang.substitute([lane.inside()], {lane.var: reader})
        read = lang.guarded(lang.all_of([lane.var <= (lanes // size - 1) * count, wanted]), read)
        loaded = [loops.stage("groups", [*outer, v, lane], read)]
        value = loaded[0]({lane: lane.var // size * count})
    pixel = loops.stage("pixel", [*outer, v, lane], value)
    acc = loops.reduction("acc", [*outer, tap, v, lane], [line, x], pixel() * load(b))
    total = loops.reduction("total", acc.held, [band], acc())
    layout = rows, taps, channels
    partial = lang.PartialSums(loops, run.extent, [d.bound for d in layout], lang.type_of(total()))
    store = partial.store(run.var, [d.index for d in layout], total())
    result = loops.output("result", total.held, store, lane.inside())

    p = loops.plan()
    p.compute_at(total, result, co)
    p.compute_at(acc, total, kt)
    for stage in (pixel, *loaded):
        p.compute_at(stage, acc, x)
    for stage in loaded:  # Only some lanes are read, but they need a whole register.
        p.storage_align(stage, v, lanes)
    p.parallelize(result, [run, co], c.threads)
    p.keep_in_registers(*loaded, pixel, acc)
    inside, sideways = lang.conjuncts(b.moved(at).inside), {pixels.index, taps.index}
    for axis in (line, tap):
        if tests := [t for t in inside if bool(lang.variables(t) & sideways) == (axis is tap)]:
            p.skip_unless(acc, axis, lang.all_of(tests))
    p.unroll(acc, tap)
    p.unroll(total, tap)
    for stage in (*loaded, pixel, acc, total, result):
        p.unroll(stage, v)
        p.vectorize(stage, lane, lanes)

    added = partial.total(*(roles[dims.index(d)].flat() for d in layout))
    loops.assign(lang.Assignment(op.output, op.at, op.finish(added), dict(kept)))
    loops.vectors = 4
    loops.passes(bias)
