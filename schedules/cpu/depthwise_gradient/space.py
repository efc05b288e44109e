"""The knobs of the gradient of depthwise weights."""

from collections.abc import Iterable
from math import prod

from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.gradient import Gradient
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.elementwise.space import StreamingSpace
from tilewright.schedules.cpu.weight_gradient.space import SHORTEST_RUN, Windows
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div, round_up

MOST_TAPS = 11
"""A longer row of the window is taken in several tiles."""


class DepthwiseGradientSpace(StreamingSpace):
    """The sum runs over `lines` of `length` pixels, for `taps` of a row at once."""

    name = "depthwise_gradient"
    drivers = ("backward.conv", "backward.deconv")
    version = 1
    spread = False
    """Whether a vector holds several groups of the windows' channels."""
    padded = False
    """Whether windows are read from a padded copy, and not tested for padding."""

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, Gradient)
        layer, self.lanes = problem.forward, machine.target.lanes
        assert isinstance(layer, Convolution)
        self.windows = Windows.of(layer, self.lanes)
        (image,) = (spec for name, spec in problem.inputs.items() if name != self.windows.name)
        batch, self.channels, *others, self.length = image.shape
        self.lines, self.work = batch * prod(others), problem.operations // 2
        self.taps = ceil_div(layer.kernel[-1], ceil_div(layer.kernel[-1], MOST_TAPS))
        if not problem.operations:
            raise UnsupportedError("an empty product has nothing to sum")
        self.require_fit(layer)

    def require_fit(self, layer: Convolution) -> None:
        size, others = self.windows.channels, self.channels // layer.groups
        self.spread = others <= size and size in (2, 4, 8) and size <= self.lanes
        if layer.groups == 1 or not (size == 1 or self.spread):
            raise UnsupportedError("the channels of a group share their products")
        self.channels = layer.groups * size if self.spread else self.channels

    @knob
    def vectors(self, c: Config) -> Iterable[int]:
        """The vectors of channels in a register tile. Each takes a register a tap, and one more."""
        fit = max(1, (self.machine.target.registers - 2) // (self.taps + 1))
        return range(1, min(fit, 6, ceil_div(self.channels, self.lanes)) + 1)

    @knob
    def splits(self, c: Config) -> Iterable[int]:
        """The runs of image lines that are summed apart, and added up in a last parallel region.
        The threads of one run share the channels."""
        return [n for n in range(1, min(c.threads, self.lines) + 1) if c.threads % n == 0]

    @knob
    def band(self, c: Config) -> Iterable[int]:
        """The image lines that are summed in registers before the sums go to memory."""
        return sorted({min(1 << power, ceil_div(self.lines, c.splits)) for power in range(5)})

    def leads(self) -> bool:
        """A group's own product would not fill a vector."""
        return self.windows.channels < self.lanes

    def tile_taps(self, c: Config) -> int:
        return self.taps

    def run(self, c: Config) -> int:
        return round_up(ceil_div(self.lines, c.splits), c.band)

    def block(self, c: Config) -> int:
        return round_up(ceil_div(self.channels, c.threads // c.splits), c.vectors * self.lanes)

    def default(self) -> Config:
        """Images from beyond the caches want a wide tile: only its channels are contiguous."""
        wanted = self.usual() | {
            "vectors": 6 if self.bytes > self.machine.l3 // 4 else 2,
            "splits": max(1, self.lines * self.length // SHORTEST_RUN),
            "band": ceil_div(56, self.length),
        }
        return self.nearest(wanted)
