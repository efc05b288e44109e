"""Rough times by which algorithms are compared, before any of them has a config.

They are in cycles of one core that has two multiply-add units.
"""

from math import log2, prod

from tilewright.problems.errors import UnsupportedError
from tilewright.schedules.cpu.conv.image import ImageShape
from tilewright.schedules.cpu.gemm.shape import GemmShape
from tilewright.targets.instructions import Mma
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

SCATTER_CYCLES = 1.5
"""For each element of a vector that is stored lane by lane."""
SURELY_FASTER, WORTH_TRYING = 0.85, 1.5
"""An estimate over the usual schedule's, below which it is the default, and is searched."""


def product_cycles(shape: GemmShape, machine: Machine, b_is_near: bool = False) -> float:
    """In the best register tile. Unless B is in L1 or registers, it limits a tile of few rows."""
    reading = 0 if b_is_near else 2 if shape.problem.wei.nbytes <= machine.l2 else 4
    reading //= 1 + machine.halves_vectors  # Beside its multiplies, its caches are twice as fast.

    def on(mma: Mma) -> float:
        vectors = ceil_div(shape.n, mma.n)
        if mma.has_tile_registers:
            step = 16.0 * ceil_div(shape.m, mma.m) * vectors
        else:  # A broadcast that serves only one vector takes a cycle, unless a slow FMA hides it.
            broadcast = 0.6 if machine.halves_vectors and mma.k_pack == 1 else 1
            multiplies = shape.m * vectors * (mma.k_groups + mma.temporaries) / mma.m / 2
            step = max(multiplies, broadcast * shape.m, reading * vectors, mma.latency)
        return shape.taps * ceil_div(shape.k, mma.k) * step + 2 * shape.m * vectors

    return shape.batch * min(on(mma.on(machine.target)) for mma in shape.mmas(machine.target))


def tile_rows(shape: GemmShape) -> float:
    """The rows of 16 that tile registers sum. One without a pair loads its weights for itself."""
    count = ceil_div(shape.m, 16)
    return shape.batch * (count + count % 2 / 4)


def direct_cycles(image: ImageShape, machine: Machine) -> float:
    """Of a convolution that goes line by line, and skips the taps that are padding."""
    p, cycles = image.problem, product_cycles(image.shape(), machine)
    if p.driver == "deconv":
        return cycles * min(1, prod(p.src.shape[2:]) / prod(image.outputs))
    axes = p.src.shape[2:], image.outputs, image.taps, image.strides, image.dilations, p.padding
    for size, outputs, taps, stride, dilation, (left, _) in zip(*axes, strict=True):
        starts = (tap * dilation - left for tap in range(taps))
        spans = ((max(0, ceil_div(-at, stride)), ceil_div(size - at, stride)) for at in starts)
        cycles *= sum(max(0, min(end, outputs) - first) for first, end in spans) / (taps * outputs)
    return cycles


def lengthwise_cycles(shape: GemmShape, machine: Machine) -> float:
    """Of dot products whose lanes run along K, and are added up for each result."""
    mma = shape.mmas(machine.target)[-1].on(machine.target)
    return shape.batch * shape.m * shape.n * (ceil_div(shape.k, mma.n) * (1 + mma.temporaries) + 4)


def transpose_cycles(machine: Machine) -> float:
    """For each element of a square that is transposed in registers."""
    return 1.25 * log2(machine.target.lanes) / machine.target.lanes


def wins(cycles: float, usual: float, shape: GemmShape, machine: Machine) -> bool:
    """Whether an algorithm should be the default. One that has no chance is refused.

    Tile registers wait for memory more than for arithmetic, so they need a wider margin.
    """
    if cycles > WORTH_TRYING * usual:
        raise UnsupportedError("another algorithm is faster at this shape")
    return cycles < usual * (0.5 if shape.mmas(machine.target)[0].uses_tiles else SURELY_FASTER)
