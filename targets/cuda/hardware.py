"""What the schedules need to know of a GPU."""

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.targets.machine import Machine

HOPPER = "sm_90a"

LINE = 128
"""Bytes in one row of a swizzled tile in shared memory."""

SLAB = 64
"""Rows of one wgmma instruction, which a warpgroup of four warps issues together."""

BOX_BYTES = 16 * LINE
"""One buffer in which a warp stages its 16 rows of the output."""

BARRIER_BYTES = 1024
"""Shared memory set aside for barriers and alignment."""


def architecture(machine: Machine) -> str:
    return machine.target.name.removeprefix("cuda:")


def capability(machine: Machine) -> int:
    """The compute capability, such as 90."""
    return int(architecture(machine).removeprefix("sm_").rstrip("a"))


def require_hopper(problem: Problem, machine: Machine) -> None:
    require_storable(problem, machine)
    if architecture(machine) != HOPPER:
        raise UnsupportedError(f"wgmma needs Hopper ({HOPPER}), not {architecture(machine)}")


def usable_processors(machine: Machine, cluster: int) -> int:
    """How many clusters can fill at once. Each lies within one of some unequal groups of them."""
    share = 1 if cluster <= 2 else 0.91 if cluster <= 4 else 0.78
    return max(cluster, int(machine.threads * share) // cluster * cluster)


def owners(columns: int, split: int) -> int:
    """Among how many of the blocks that split a sum its columns are dealt, in eights."""
    return max(count for count in range(1, split + 1) if columns // 8 % count == 0)


def require_storable(problem: Problem, machine: Machine) -> None:
    """Refuse what no GPU schedule takes."""
    for name, spec in problem.outputs.items():
        if spec.type.bits == 4 or spec.type is DType.E8M0:
            raise UnsupportedError(f"a {name} of {spec.type} is not supported on cuda")
        if spec.type.startswith("f8") and capability(machine) < 89:
            raise UnsupportedError(f"an fp8 {name} needs sm_89 or later, not {machine.target}")
