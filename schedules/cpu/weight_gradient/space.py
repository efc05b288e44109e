"""The knobs of the gradient of a layer's weights: those of a GEMM whose K is the pixels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

from tilewright.problems.drivers.conv import Convolution, Deconvolution
from tilewright.problems.drivers.layer import Layer
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.gradient import Gradient
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.cpu.split_gemm.space import RunsSpace, gemm_knobs
from tilewright.schedules.space import knob
from tilewright.targets.instructions import MMAS
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div, round_up

SHORTEST_RUN = 128
"""Terms of the sum that are worth a thread's partial result."""
MOST_PARTIAL_BYTES = 1 << 26
ROW_RUN = 8
"""What a line of taps is padded to, as rows. A tile must lie within one line to be copied fast."""


@dataclass(frozen=True)
class Windows:
    """The columns of the product: each tap of each of `channels` of the image called `name`.

    They go `run` at a time, which fills whole vectors. If `merged`, a run is a line of taps with
    all their channels, which lie side by side in a padded copy of the image.
    """

    name: str
    channels: int
    run: int
    columns: int
    merged: bool = False

    @classmethod
    def of(cls, layer: Layer, lanes: int) -> "Windows":
        if not isinstance(layer, Convolution):
            features = prod(layer.src.shape[1:])
            return cls("src", layer.src.shape[1], layer.src.shape[1], features)
        name, image = ("src", layer.src)
        if isinstance(layer, Deconvolution):
            name, image = "diff_dst", layer.dst
        channels, (*lines, taps) = image.shape[1] // layer.groups, layer.kernel
        if prod(layer.kernel) == 1:
            return cls(name, channels, channels, channels)
        if channels % lanes and channels < 4 * lanes and layer.groups == layer.dilations[-1] == 1:
            run = round_up(taps * channels, lanes)
            return cls(name, channels, run, prod(lines) * run, merged=True)
        run = 2 * lanes if channels % (2 * lanes) == 0 else lanes
        return cls(name, channels, run, prod(layer.kernel) * round_up(channels, run))


class WeightGradientSpace(RunsSpace):
    """The knobs after `splits` are the GEMM's, with the pixels of one run for K."""

    name = "weight_gradient"
    drivers = ("backward.conv", "backward.deconv", "backward.ip")
    version = 1

    @knob
    def splits(self, c: Config) -> Iterable[int]:
        """The equal runs that the sum over pixels is cut into, so that threads can share it. A last
        parallel region adds up their partial sums in order."""
        return self.runs

    knobs = {"splits": splits} | gemm_knobs(packs=False)

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, Gradient)
        if not problem.operations:
            raise UnsupportedError("an empty product has nothing to sum")
        self.windows = Windows.of(problem.forward, machine.target.lanes)
        self.groups: int = getattr(problem.forward, "groups", 1)
        if self.groups > 1 == self.windows.channels:
            raise UnsupportedError("a depthwise convolution has no products to share")
        specs = dict(problem.inputs)
        self._b, (self._a,) = specs.pop(self.windows.name), specs.values()
        batch, channels, *size = self._a.shape
        self.m, self.k = channels // self.groups, batch * prod(size)
        self._gemms: dict[int, GemmSpace] = {}
        self.swapped = False
        if self.windows.merged:
            self._swap_if_fuller(problem.forward.wei.shape[-1] * self.windows.channels)
        self._results = self.groups * self.m * self.windows.columns
        most = min(self.k // SHORTEST_RUN, MOST_PARTIAL_BYTES // 4 // self._results)
        counts = range(2, min(machine.threads, most) + 1)
        self.runs = [1, *(count for count in counts if self.k % count == 0)]

    def _swap_if_fuller(self, line: int) -> None:
        """Take the windows as rows, where a `line` of taps is padded far less than to vectors."""
        windows, run = self.windows, round_up(line, ROW_RUN)
        if round_up(self.m, self.machine.target.lanes) * run >= 0.8 * self.m * windows.run:
            return
        mma = MMAS[str(self.gemm(Config({"splits": 1})).usual_mma())]
        if mma.k_pack > 1 and not mma.uses_tiles:  # f32 has `direct_gradient`.
            self.windows = replace(windows, run=run, columns=windows.columns // windows.run * run)
            self.swapped, self._gemms = True, {}
            self.version += 1

    def gemm(self, c: Config) -> GemmSpace:
        """The space of a matmul with the same sizes, whose src lies along its rows."""
        if c.splits not in self._gemms:
            batch, k, columns = (
                self.groups * c.splits,
                self.k // c.splits,
                self.windows.columns,
            )
            m, a, b = self.m, self._a.type, self._b.type
            if self.swapped:
                m, columns, a, b = columns, m, b, a
            src = TensorSpec((batch, m, k), a, Layout.dense((batch, m, k), (0, 2, 1)))
            wei = TensorSpec.plain((batch, k, columns), b)
            dst = TensorSpec.plain((batch, m, columns), DType.F32)
            product = Matmul(src, dst, wei, None, True, attributes=self.problem.attributes)
            self._gemms[c.splits] = GemmSpace(product, self.machine)
        return self._gemms[c.splits]

    def default(self) -> Config:
        """Threads share the pixels where that moves less memory than sharing the results."""
        threads, operands = self.machine.threads, self.k * min(self.m, self.windows.channels)

        def traffic(splits: int) -> float:
            sharers = ceil_div(threads, splits * self.groups)
            return self.groups * operands * (sharers - 1) + 2 * self._results * splits * (
                splits > 1
            )

        wanted = Config({"splits": min(self.runs, key=traffic)})
        # Tests for padding in the inner loop would push the sums out of the registers.
        gathered = {"wei": "panel"} if self.windows.columns > self.windows.channels else {}
        gemm = self.gemm(wanted)
        usual = {**gemm.default(), **wanted, **gathered}
        if not self.swapped:
            return self.nearest(usual)
        tiles = ({"rows": rows, "vectors": n} for rows in (12, ROW_RUN) for n in (1, 2, 3))
        configs = (self.nearest(usual | tile) for tile in tiles)
        return min(configs, key=lambda c: (self.windows.run % c.rows > 0, gemm.tile_cost(c)))
