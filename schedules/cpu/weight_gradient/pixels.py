"""The gradient of a layer's weights, rewritten as a plain product.

M    the channels of one image
N    the taps and channels of the other, whose windows are gathered into panels
K    every pixel of every sample
"""

from dataclasses import replace
from math import prod

from tilewright.dsl import lang
from tilewright.dsl.lang import Axes, Contraction
from tilewright.schedules.cpu.weight_gradient.space import Windows
from tilewright.targets.sizes import ceil_div


def as_product(op: Contraction, memory: lang.Memory, windows: Windows) -> Contraction:
    """The same sum, whose B reads the windows, with the axes in these roles and one axis for K."""
    op, k = _in_whole_vectors(_in_roles(op, memory), windows), lang.variable("k")
    return replace(op.moved(op.k.at(k)), k=Axes({k: op.k.size}))


def _in_roles(op: Contraction, memory: lang.Memory) -> Contraction:
    """Every axis that only the windows depend on is part of N, in the order of their memory."""
    in_a, in_b = lang.variables(op.a.quantized), lang.variables(op.b.quantized)
    (image, at), extents = op.b.source(), op.extents
    m = [var for var in extents if var not in in_b]
    n = [var for var in extents if var in in_b and var not in in_a]
    if len(op.k.extents) > 1:  # An image's taps go outside its channels.
        n.sort(key=lambda var: (op.at.index(var) - len(op.at) + len(at) - 2) % len(op.at))
    else:
        stores_more = prod(extents[var] for var in m) > op.k.size
        offset = memory.offset(op.output, op.at) if stores_more else memory.offset(image.name, at)
        n.sort(key=lambda var: -lang.step_of(offset, var))
    batch = [var for var in extents if var not in {*m, *n}]
    roles = [Axes({var: extents[var] for var in role}) for role in (batch, m, n)]
    return replace(op, batch=roles[0], m=roles[1], n=roles[2])


def _in_whole_vectors(op: Contraction, windows: Windows) -> Contraction:
    """N in whole vectors of one tap, with the taps of a run of channels side by side."""
    if op.n.size == windows.columns and windows.run == windows.channels:
        return op
    *taps, channel = op.n.extents
    block, run = lang.variable("block"), lang.variable("run")
    n = {tap: op.n.extents[tap] for tap in taps}
    if windows.merged:
        op = replace(op, where=run < n.pop(taps[-1]) * windows.channels)
        op = op.moved({taps[-1]: run // windows.channels, channel: run % windows.channels})
    else:
        n = {block: ceil_div(windows.channels, windows.run), **n}
        exists = channel < windows.channels if windows.channels % windows.run else None
        b = replace(op.b, inside=lang.all_of([op.b.inside, exists]))
        op = replace(op, b=b, where=exists).moved({channel: block * windows.run + run})
    return replace(op, n=Axes(n | {run: windows.run}))
