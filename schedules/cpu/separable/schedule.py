"""The dw post-op: a pointwise convolution into scratch memory, then a depthwise one out of it."""

from tilewright.dsl import lang
from tilewright.kernels.conv import Pair
from tilewright.problems.drivers.conv import BETWEEN
from tilewright.schedules.cpu.depthwise import schedule as depthwise
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.separable.space import SeparableSpace


def plan(space: SeparableSpace, loops: lang.Loops, c: lang.Config) -> None:
    pair, parts = loops.declaration, space.conv.parts()
    assert isinstance(pair, Pair)
    between = parts[0].problem.dst
    loops.memory.allocate(BETWEEN, between.shape, between.type, layout=between.layout)
    first, second = (loops.part(d, part.names) for d, part in zip(pair.parts, parts, strict=True))
    gemm.plan(space.first, first, space.part(c, space.first))
    depthwise.plan(space.second, second, space.part(c, space.second))
