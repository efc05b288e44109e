"""The knobs of convolution as one product, and whether that beats going line by line."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import ranges_in
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.conv.image import ImageShape
from tilewright.schedules.cpu.estimates import SCATTER_CYCLES, direct_cycles, product_cycles, wins
from tilewright.schedules.cpu.gemm.shape import GemmShape
from tilewright.schedules.cpu.gemm.space import MOST_ROWS, GemmSpace
from tilewright.schedules.space import knob
from tilewright.targets.sizes import ceil_div


class Im2colSpace(GemmSpace):
    """For lines too short to fill a tile, as when a window covers its image from side to side."""

    name = "im2col"
    drivers = ("conv",)
    version = 1

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        assert isinstance(problem, Convolution)
        image, target = ImageShape.of(problem), self.machine.target
        if image.is_depthwise or prod(image.taps) == 1 or image.outputs[-1] > MOST_ROWS:
            raise UnsupportedError("only windows in short lines are taken as one product")
        self.run, self.padded = _run(image), max(map(max, problem.padding)) > 0
        extents, flat = [*image.taps, image.channels], image.shape(flat=True)
        k, mma = prod(extents[axis] for axis in self.run), flat.mmas(target)[0]
        if not self.run or (mma.uses_tiles and image.can_be_flat and k == image.channels):
            raise UnsupportedError("no taps of its windows lie side by side")
        shifted = problem.src.type == "s8" and not mma.uses_tiles
        if self.padded and (shifted or "src_zero_points" in problem.inputs):
            raise UnsupportedError("a copied window has no zero point in its padding")
        s = replace(flat, k=k, taps=prod(extents) // k, a_along_k=True, is_flat=False)
        copies = 3 * s.taps * ceil_div(k, target.lanes * mma.k_pack) * self.padded
        stores = SCATTER_CYCLES * s.n * (problem.dst.layout.strides[1] != 1)
        cycles = product_cycles(s, self.machine) + s.batch * s.m * (copies + stores)
        self._wins = wins(cycles, direct_cycles(image, self.machine), s, self.machine)
        return s

    def admit(self, ranged: Problem) -> None:
        if ranges_in(ranged.inputs["src"].shape[1:]):
            raise UnsupportedError("of sizes, im2col takes only a batch")

    @knob
    def src(self, c: Config) -> Iterable[str]:
        """Whether windows are read in `place`, which needs them to have no padding, or those of a
        block are first gathered into a `copy`."""
        return ["copy"] if self.padded else GemmSpace.src.values(self, c)

    @knob
    def wei(self, c: Config) -> Iterable[str]:
        """How weights reach the inner loop: `packed` on each call if they vary, and otherwise as
        in the GEMM."""
        return ["packed"] if self.variable_weights else GemmSpace.wei.values(self, c)

    def leads(self) -> bool:
        return self._wins


def _run(image: ImageShape) -> list[int]:
    """The summed axes that step through one unbroken run of src, outermost first.

    They are numbered as they are declared: the taps along each axis, and then the channels.
    """
    p = image.problem
    _, channel, *pixel = p.src.layout.strides
    steps = [*(s * d for s, d in zip(pixel, image.dilations, strict=True)), channel]
    extents, whole = [*image.taps, image.channels], [*(max(w) <= 0 for w in p.padding), True]
    run: list[int] = []
    for axis in sorted(range(len(steps)), key=steps.__getitem__):
        follows = steps[axis] == prod(extents[inner] for inner in run)
        if follows and whole[axis] and extents[axis] > 1 and not p.src.layout.blocks:
            run.insert(0, axis)
    return run
