"""A user's operator, on the general schedule. Its intrinsics are for CPUs, so it goes without."""

from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.expr.declaration import Declaration
from tilewright.kernels import custom
from tilewright.problems.custom import Custom
from tilewright.runtime.config import Config
from tilewright.schedules.cuda.general import schedule as general
from tilewright.schedules.space import Space


def schedule(_: Declaration, space: Space, c: Config) -> CudaProgram:
    assert isinstance(space.problem, Custom)
    return general.schedule(custom.declare(space.problem, plain=True), space, c)
