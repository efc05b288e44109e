"""Back ends: all that differs between the families of targets, as one entry for each."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


class Lazy(str):
    """A function or class of a higher layer, as `module:name`. The first call imports it."""

    def __call__(self, *arguments: object) -> Any:
        return resolve_name(f"tilewright.{self}")(*arguments)


@dataclass(frozen=True)
class Backend:
    name: str
    """It names its folder of schedules, and begins the names of a device's targets."""
    on_device: bool
    """Whether kernels take device pointers and a stream, and their threads are not the host's."""
    resolve: Lazy
    """From a target's name, a thread count and whether it must run here, to a `Machine`."""
    load: Lazy
    """From a linked module, its machine and its match, to a kernel that Python can call."""
    device: Lazy
    """From a machine to the `Device` on which the tuner checks and times."""
    case: Lazy
    """From a problem to the `Case` that the tuner checks against."""
    builder: Lazy
    """From a declaration, a machine and a config to the `loops` that a schedule is given."""
    adapt: Lazy | None = None
    """From a user's problem to the one that kernels and records are for, if they differ."""
    selector: str = ""
    """The environment variable that picks among a host's devices."""


CPU = Backend(
    "cpu",
    on_device=False,
    resolve=Lazy("targets.host:resolve_cpu"),
    load=Lazy("runtime.executable:load"),
    device=Lazy("tuner.measure.cpu_device:CpuDevice"),
    case=Lazy("tuner.check.case:Case"),
    builder=Lazy("dsl.cpu.loops:Loops"),
)
CUDA = Backend(
    "cuda",
    on_device=True,
    resolve=Lazy("targets.cuda.host:resolve"),
    load=Lazy("deploy.loader_gpu:load_cuda"),
    device=Lazy("tuner.measure.cuda_device:CudaDevice"),
    case=Lazy("tuner.check.cuda_case:case_for"),
    builder=Lazy("dsl.cuda.loops:Loops"),
    adapt=Lazy("schedules.cuda.problems:on_gpu"),
    selector="CUDA_VISIBLE_DEVICES",
)
DEVICE_BACKENDS = {backend.name: backend for backend in (CUDA,)}


def backend_of(target: object) -> Backend:
    """That of a target, or of a user's name for one."""
    return DEVICE_BACKENDS.get(str(target).lower().partition(":")[0], CPU)
