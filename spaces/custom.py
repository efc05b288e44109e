"""The spaces of the stock schedules that users' operators take."""

import warnings

from tilewright.problems.custom import Custom
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.problem import Problem
from tilewright.spaces.cpu.elementwise import Streaming
from tilewright.spaces.cpu.gemm import Gemm
from tilewright.spaces.cpu.rows import Rows
from tilewright.spaces.cuda.general import General
from tilewright.spaces.machine import Machine
from tilewright.spaces.space import Borrowing, Config, Space, revised


class _Stock(Space):
    def version_of(self, config: Config) -> int:
        assert isinstance(self.problem, Custom)
        forms = self.problem.intrinsics
        return revised(self.version, forms) if forms else self.version


class _Like(Borrowing, _Stock):
    def model(self) -> Problem:
        assert isinstance(self.problem, Custom) and self.problem.like
        return self.problem.like


class OwnContraction(_Like, lender=Gemm):
    name = "contraction"
    version = 1


class OwnRows(_Like, lender=Rows):
    name = "rows"
    version = 1


class OwnPasses(Streaming, _Stock):
    name = "elementwise"
    version = 1

    def default(self) -> Config:
        return self.nearest(self.usual())


class OwnGeneral(General, _Stock):
    name = "custom"


def space_for(problem: Custom, machine: Machine) -> Space:
    kind: type[Space] = OwnPasses
    if machine.target.is_gpu:
        kind = OwnGeneral
        if written := problem.operator.written:
            warnings.warn(
                f"{written.__name__} is a schedule for CPUs, so {problem.operator.name} takes the "
                f"general schedule on {machine.target}",
                stacklevel=1,
            )
    elif problem.operator.written:
        kind = problem.operator.written
    elif problem.like:
        kind = OwnContraction if isinstance(problem.like, Matmul) else OwnRows
    return kind(problem, machine)
