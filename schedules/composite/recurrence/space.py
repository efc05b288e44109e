"""The knob of recurrent layers."""

from collections.abc import Iterable
from math import gcd

from tilewright.problems.drivers.rnn import Recurrent
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import Size
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gemm.space import WORK_PER_THREAD
from tilewright.schedules.space import Space, packing_knob
from tilewright.targets.machine import Machine


class RecurrenceSpace(Space):
    name = "recurrence"
    family = "composite"
    drivers = ("rnn",)
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, Recurrent)
        self.rnn, self.on_device = problem, machine.target.backend.on_device

    def admit(self, ranged: Problem) -> None:
        """The batch and the number of steps may vary."""

    @packing_knob
    def blocks(self, c: Config) -> Iterable[int]:
        """The number of equal blocks of columns in a time step. One thread takes a block through
        the product and its gates. With one block, all threads share the product and then the
        gates. Where the number of steps varies, one thread takes them all, as one block."""
        if self.on_device or isinstance(self.ranged.inputs["src_layer"].shape[0], Size):
            return [1]
        p, lanes = self.rnn, self.machine.target.lanes
        width = gcd(p.state, p.hidden, p.output)
        most = min(width // lanes, 16 * self.machine.threads)
        return [1, *(count for count in range(2, most + 1) if width % count == 0)]

    def default(self) -> Config:
        if self.on_device:
            return self.nearest({})
        p, lanes = self.rnn, self.machine.target.lanes
        work = p.src.shape[1] * p.state * p.gates * p.hidden / lanes
        threads = max(1, min(self.machine.threads, int(work / WORK_PER_THREAD)))
        configs = [
            self.nearest({"blocks": n}) for n in self.knobs["blocks"].values(self, Config({}))
        ]
        even = [c for c in configs if c.blocks % threads == 0 and self._waste(c) < 1.1]
        return (even or configs)[0]

    def _waste(self, c: Config) -> float:
        width, lanes = self.rnn.hidden // c.blocks, self.machine.target.lanes
        return float(-(-width // lanes) * lanes / width)
