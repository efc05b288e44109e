"""What the tuner needs of the hardware that it runs kernels on. All of it runs in a worker."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from tilewright.problems.samples import Point
from tilewright.runtime.module import CompiledModule
from tilewright.targets.machine import Machine

if TYPE_CHECKING:  # The coordinator passes binaries along without importing TVM.
    from tilewright.tuner.check.case import Case


@dataclass(frozen=True)
class LinkedKernel:
    """A module, with whatever is left of compiling it already done."""

    module: CompiledModule
    linked: bytes = b""

    def near(self, point: Point) -> LinkedKernel:
        """The same code, to be checked and timed at these sizes."""
        return replace(self, module=replace(self.module, problem=self.module.problem.near(point)))


class Runner(Protocol):
    """A loaded kernel over the buffers of one case, with its constants packed."""

    def run(self) -> None:
        """Call it once, from and into the host memory of `case.buffers`."""

    def time(self, calls: int, cold: bool) -> float:
        """Seconds for one call, averaged over `calls`. `cold` starts each with empty caches."""


class Device(Protocol):
    def link(self, module: CompiledModule) -> LinkedKernel:
        """Finish compiling. Many workers do this at once, so it must not touch the hardware."""

    def load(self, binary: LinkedKernel, case: Case) -> Runner:
        """Several runners of one case are alive at once; each frees its memory when dropped."""

    def steady(self, runners: Sequence[Runner]) -> AbstractContextManager[None]:
        """Within this, kernels run at the clock that a long run of the first would have."""

    def peak(self, instructions: str) -> float:
        """Measured operations a second of a module's `instructions`; 0 if there is no probe."""

    def bandwidth(self, footprint: int) -> float:
        """Measured bytes a second when that many bytes are read over and over."""


def device_for(machine: Machine) -> Device:
    device: Device = machine.target.backend.device(machine)
    return device
