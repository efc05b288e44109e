"""The knobs of the schedule for contractions without matrix units."""

from collections.abc import Iterable

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.rivals import yield_to
from tilewright.schedules.gpu.shape import GRADIENTS, LAYERS, MmaShape
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.backend import OPENCL
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

_LEAST_SIDE, _LEAST_PART = 8, 128
_LARGE = {"rows": 128, "columns": 128}


class TiledSpace(GpuSpace):
    """A block of 16 x 16 threads sums `rows` by `columns`, `depth` products at a time."""

    name = "tiled"
    drivers = ("matmul", *LAYERS, *GRADIENTS)
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        yield_to(self, "gemm", "mixed", "multistage")
        self.product = p = MmaShape.of(problem)
        if DType.F64 in (p.a, p.b) or min(p.rows, p.columns) < _LEAST_SIDE:
            raise UnsupportedError(f"tiles need 32-bit sums and {_LEAST_SIDE} rows and columns")
        if p.sums > 1:
            raise UnsupportedError("tiles take no gate")
        self.version += p.of_weights
        if machine.target.backend is not OPENCL and not p.of_weights:
            self.version += self.parts(self.nearest(_LARGE)) > 1

    def admit(self, ranged: Problem) -> None:
        """Any size may be known only at run time."""

    @knob
    def rows(self, config: Config) -> Iterable[Value]:
        """The height (M) of a block's tile. Each thread sums a sixteenth of these rows."""
        return (64, 128) if self.product.rows > 64 else (64,)

    @knob
    def columns(self, config: Config) -> Iterable[Value]:
        """The width (N) of a block's tile. Each thread sums a sixteenth of these columns."""
        return (64, 128) if self.product.columns > 64 else (64,)

    @knob
    def depth(self, config: Config) -> Iterable[Value]:
        """The elements of K that are staged in shared memory between two barriers."""
        line = 4 * (config.rows + config.columns + 8)
        return [n for n in (8, 16) if 2 * n * line <= self.machine.l1]

    def parts(self, config: Config) -> int:
        """Where tiles are few and K is long, as in the gradient of weights, blocks share K."""
        fitting = 2 * self.machine.threads // self._tiles(config)
        return max(1, min(fitting, self.product.k // _LEAST_PART))

    def default(self) -> Config:
        """Large tiles, if there are enough of them, or of their parts, for every processor."""
        p, large = self.product, self.nearest(_LARGE)
        tiles, parts, processors = self._tiles(large), self.parts(large), self.machine.threads
        enough = tiles >= processors or (p.of_weights and p.k >= 32 * _LEAST_PART)
        enough |= tiles * parts >= 1.75 * processors and p.k >= 2 * _LEAST_PART * parts
        side = 128 if enough else 64
        return self.nearest({"rows": side, "columns": side, "depth": 8 if enough else 16})

    def _tiles(self, config: Config) -> int:
        p = self.product
        return int(p.row_tiles(config.rows) * ceil_div(p.columns, config.columns))
