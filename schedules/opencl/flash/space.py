"""The knobs of attention on Intel's matrix units."""

from collections.abc import Iterable

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.gpu.online.space import HeadsSpace
from tilewright.schedules.gpu.shape import HALVES
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine
from tilewright.targets.opencl.hardware import Dpas, architecture
from tilewright.targets.sizes import ceil_div, round_up

_SPARE_REGISTERS = 64


class FlashSpace(HeadsSpace):
    """Each lane takes one query through the keys."""

    name = "flash"
    family = "opencl"
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self._device = architecture(machine.target)
        type, *others = {problem.inputs[name].type for name in ("query", "key", "value")}
        if others or type not in HALVES:
            raise UnsupportedError("DPAS needs a query, key and value that are all bf16 or all f16")
        self.mma = Dpas(type, type, self._device.dpas_lanes)

    @knob
    def registers(self, config: Config) -> Iterable[int]:
        """The register file of a sub-group. With 256, half as many sub-groups run at once."""
        return 128, 256

    @knob
    def columns(self, config: Config) -> Iterable[int]:
        """The columns of the result that a sub-group sums. Each such computes the scores anew."""
        even = {round_up(ceil_div(self.width, ceil_div(self.width, n)), 8) for n in (32, 64, 128)}
        return sorted(n for n in even if n + 16 + _SPARE_REGISTERS <= config.registers)

    @knob
    def step(self, config: Config) -> Iterable[int]:
        """The keys of one step, whose scores are held in registers."""
        room = config.registers - _SPARE_REGISTERS - config.columns
        return [n for n in (16, 32, 64) if n <= room]

    @knob
    def sub_groups(self, config: Config) -> Iterable[int]:
        """Those of a block. They read the same keys and values, which stay in their cache."""
        return [n for n in (1, 2, 4, 8, 16) if n == 1 or n * self.mma.n < 2 * self.rows]

    @knob
    def prefetch(self, config: Config) -> Iterable[int]:
        """How many steps ahead a block asks the cache for keys and values that block loads read."""
        return (0, 1, 2) if self._device.block_io else (0,)

    def default(self) -> Config:
        """The largest tile that does not spill."""
        tile = (
            {"columns": 128, "step": 32} if self._device.block_io else {"columns": 64, "step": 16}
        )
        return self.nearest({"registers": 256, **tile, "sub_groups": 8, "prefetch": 1})
