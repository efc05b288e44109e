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
    host_object: Lazy | None = None
    """From C that includes its launcher.h or workspace.h, to object code."""
    require: Lazy | None = None
    """It refuses a problem whose types a machine can neither store nor compute in."""
    selector: str = ""
    """The environment variable that picks among a host's devices."""
    block_threads: int = 1024
    """The most threads that every one of its devices allows a block."""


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
    case=Lazy("tuner.check.gpu_case:case_for"),
    builder=Lazy("dsl.cuda.loops:Loops"),
    adapt=Lazy("schedules.cuda.problems:on_gpu"),
    host_object=Lazy("dsl.cuda.nvcc:host_object"),
    require=Lazy("targets.cuda.hardware:require_storable"),
    selector="CUDA_VISIBLE_DEVICES",
)
OPENCL = Backend(
    "opencl",
    on_device=True,
    resolve=Lazy("targets.opencl.host:resolve"),
    load=Lazy("runtime.opencl:OpenClKernel"),
    device=Lazy("tuner.measure.opencl_device:OpenClDevice"),
    case=Lazy("tuner.check.gpu_case:case_for"),
    builder=Lazy("dsl.opencl.loops:Loops"),
    host_object=Lazy("dsl.opencl.launcher:host_object"),
    require=Lazy("targets.opencl.hardware:require_storable"),
    selector="TILEWRIGHT_OPENCL_DEVICE",
    block_threads=256,
)
DEVICE_BACKENDS = {backend.name: backend for backend in (CUDA, OPENCL)}


def backend_of(target: object) -> Backend:
    """That of a target, or of a user's name for one."""
    return DEVICE_BACKENDS.get(str(target).lower().partition(":")[0], CPU)
