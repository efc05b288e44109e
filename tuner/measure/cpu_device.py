"""Running and timing kernels on this host's CPU, through the runtime that they ship on."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from tilewright.runtime.executable import Executable, link
from tilewright.runtime.module import CompiledModule
from tilewright.targets.machine import Machine
from tilewright.tuner.check.case import Case
from tilewright.tuner.measure import probe
from tilewright.tuner.measure.device import LinkedKernel


class CpuRunner:
    def __init__(self, machine: Machine, binary: LinkedKernel, case: Case) -> None:
        self._machine, self._case = machine, case
        executable = Executable(replace(binary.module, code=binary.linked), linked=True)
        addresses = {name: buffer.address for name, buffer in case.buffers.items()}
        self._timer = executable.raw_timer(addresses, at=case.sizes)

    def run(self) -> None:
        self._timer(1)

    def time(self, calls: int, cold: bool) -> float:
        if not cold:
            return self._timer(calls) / calls
        total = 0.0
        for _ in range(calls):
            probe.empty_caches(self._machine)
            total += self._timer(1)
        return total / calls


class CpuDevice:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def link(self, module: CompiledModule) -> LinkedKernel:
        return LinkedKernel(module, link(module).code)

    def load(self, binary: LinkedKernel, case: Case) -> CpuRunner:
        return CpuRunner(self._machine, binary, case)

    def steady(self, runners: object) -> AbstractContextManager[None]:
        return nullcontext()

    def peak(self, instructions: str) -> float:
        return probe.peak(self._machine, instructions)

    def bandwidth(self, footprint: int) -> float:
        return probe.bandwidth(self._machine, footprint)
