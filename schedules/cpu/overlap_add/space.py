"""The knobs of a product and an overlap-add: those of the GEMM, for the pixels under one box."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from operator import itemgetter

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.conv.image import ImageShape
from tilewright.schedules.cpu.estimates import direct_cycles, product_cycles, wins
from tilewright.schedules.cpu.gemm.default import for_shape
from tilewright.schedules.cpu.gemm.shape import GemmShape
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.space import Space, knob
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import ceil_div, round_up

ADD_CYCLES = 4
"""For each vector of products, which is fetched from L2, tested for padding and added."""
SPILL_CYCLES = 10
"""More for each one, if a box of them does not stay in L2."""


class OverlapAddSpace(GemmSpace):
    """For few output channels. A `box` of outputs is one task, and its products stay in a cache."""

    name = "overlap_add"
    drivers = ("conv", "deconv")
    version = 2

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        assert isinstance(problem, Convolution)
        image = self.image = ImageShape.of(problem)
        machine, direct, taps = self.machine, image.shape(), prod(problem.kernel)
        lanes = machine.target.lanes
        if image.is_depthwise or taps == 1 or direct.n >= 2 * lanes or not problem.operations:
            raise UnsupportedError("only windows with few output channels are overlap-added")
        if direct.scale_group or direct.zero_group:
            raise UnsupportedError("an overlap-add takes no scales or zero points along its sum")
        s = replace(direct, batch=problem.groups, n=taps * direct.n, k=image.channels, taps=1)
        s = replace(s, evenly_spaced=True)
        self.box, products = min(
            ((box, self._product_cycles(s, box)) for box in self._boxes(s)), key=itemgetter(1)
        )
        self.boxes, s = self._count(self.box), replace(s, m=self._pixels(self.box))
        vectors = ceil_div(direct.n, lanes) if direct.n > 1 else 1 / 4
        sums = prod(self.box) * image.phases * prod(image.taps) * s.batch * vectors
        cycles = products + self.boxes * ADD_CYCLES * sums
        faster = wins(cycles, direct_cycles(image, machine), s, machine)
        # A convolution that fills its vectors would save only broadcasts, which the adding undoes.
        self._wins = faster and (direct.n % lanes > 0 or problem.driver == "deconv")
        return s

    admit = Space.admit

    def _count(self, box: list[int]) -> int:
        return self.image.problem.dst.shape[0] * prod(map(ceil_div, self.image.outputs, box))

    def _pixels(self, box: list[int]) -> int:
        image = self.image
        axes = zip(box, image.strides, image.taps, image.dilations, strict=True)
        sides = ((count - 1) * s + (taps - 1) * d + 1 for count, s, taps, d in axes)
        return prod(map(min, sides, image.problem.src.shape[2:]))

    def _held(self, s: GemmShape, box: list[int]) -> int:
        """The vectors of products under a box."""
        return self._pixels(box) * s.batch * ceil_div(s.n, self.machine.target.lanes)

    def _room(self) -> int:
        """The vectors that stay in L2 beside src and the weights."""
        return self.machine.l2 // 2 // (4 * self.machine.target.lanes)

    def _product_cycles(self, s: GemmShape, box: list[int]) -> float:
        """Of all boxes. Small ones repeat the pixels that they share, and large ones leave L2."""
        held = self._held(s, box)
        each = product_cycles(replace(s, m=self._pixels(box)), self.machine)
        return self._count(box) * (each + SPILL_CYCLES * held * (held > self._room()))

    def _boxes(self, s: GemmShape) -> Iterator[list[int]]:
        """Those that threads share evenly, from twice L2 down to one that stays in it. Each step
        halves the side whose overlap costs least."""
        box, threads = list(self.image.outputs), self.machine.threads
        threads = max(1, min(threads, self.problem.operations >> 18))
        while max(box) > 1:
            count, held = self._count(box), self._held(s, box)
            if held <= 4 * self._room() and round_up(count, threads) <= 1.1 * count:
                yield box
                if held <= self._room():
                    return
            halves = ([*box[:d], ceil_div(n, 2), *box[d + 1 :]] for d, n in enumerate(box) if n > 1)
            box = min(halves, key=lambda half: self._count(half) * self._pixels(half))
        yield box

    @knob
    def wei(self, c: Config) -> Iterable[str]:
        """How weights reach the inner loop: `packed` for each box if they vary, and otherwise as
        in the GEMM."""
        return ["packed"] if self.variable_weights else GemmSpace.wei.values(self, c)

    @knob
    def fetch_dst(self, c: Config) -> Iterable[int]:
        """It is always 0: products go to scratch memory that is in the cache."""
        return [0]

    def lacks_registers(self, c: Config) -> bool:
        """What the adding needs, such as the bias, stays in a few throughout the product."""
        free = self.machine.target.registers - (c.rows + 1) * c.vectors
        return not MMAS[c.dot].uses_tiles and free < 4

    def instructions(self, c: Config) -> float:
        return self.boxes * super().instructions(c)

    def balance(self, c: Config) -> float:
        """Threads share the boxes, and not the blocks within one."""
        return float(self.boxes / round_up(self.boxes, c.threads))

    def default(self) -> Config:
        return for_shape(self)

    def leads(self) -> bool:
        return self._wins
