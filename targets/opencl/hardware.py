"""What the schedules need to know of an OpenCL device."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.targets.machine import KIB, Machine
from tilewright.targets.target import Target


class Architecture(NamedTuple):
    dpas_lanes: int
    """The sub-group that its matrix units take, or 0 if it has none."""
    block_io: bool
    """Whether it has 2-D block loads and prefetch."""
    has_f64: bool
    local_bytes: int
    """The shared memory that its code may take. Every OpenCL device has 32 KiB."""
    units_per_core: int
    """Intel's driver counts vector engines, of which an Xe core has so many."""
    cores: int
    """Of the generic device: for the Xe, one stack of a Max 1550, and an Arc A770."""


ARCHITECTURES = {
    "portable": Architecture(0, False, True, 32 * KIB, 1, 32),
    "pvc": Architecture(16, True, True, 64 * KIB, 8, 64),
    "dg2": Architecture(8, False, False, 64 * KIB, 16, 32),
}


@dataclass(frozen=True)
class Dpas:
    """`sums[m, n] += a[m, k] . b[k, n]`, by a sub-group of `n` lanes.

    A lane has one column of B and of the sums, and `k / n` neighbours in each row of A.
    """

    a: DType
    b: DType
    n: int
    m: ClassVar[int] = 8
    TYPES: ClassVar = {DType.BF16: "bf16", DType.F16: "f16", DType.S8: "i8", DType.U8: "u8"}

    def __post_init__(self) -> None:
        known = {self.a, self.b} <= self.TYPES.keys()
        if not (known and (self.a is self.b or self.a.bits == self.b.bits == 8)):
            raise UnsupportedError(f"DPAS does not multiply {self.a} by {self.b}")
        if not self.n:
            raise UnsupportedError("DPAS needs the target opencl:pvc or opencl:dg2")

    @property
    def k(self) -> int:
        return 256 // self.a.bits


def architecture(target: Target) -> Architecture:
    return ARCHITECTURES[target.name.removeprefix("opencl:")]


def require_storable(problem: Problem, machine: Machine) -> None:
    """Refuse what no OpenCL schedule takes."""
    for name, spec in problem.outputs.items():
        if spec.type.bits == 4 or spec.type is DType.E8M0:
            raise UnsupportedError(f"a {name} of {spec.type} is not supported on opencl")
    specs = *problem.inputs.values(), *problem.outputs.values()
    if not architecture(machine.target).has_f64 and any(spec.type is DType.F64 for spec in specs):
        raise UnsupportedError(f"{machine.target} has no f64")
