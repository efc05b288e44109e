"""The spaces of the stock schedules that users' operators take."""

from tilewright.problems.custom import Custom
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.problem import Problem
from tilewright.spaces.cpu.elementwise import Streaming
from tilewright.spaces.cpu.gemm import Gemm
from tilewright.spaces.cpu.rows import Rows
from tilewright.spaces.cuda.general import General
from tilewright.spaces.machine import Machine
from tilewright.spaces.space import Borrowing, Config, Space


class _Like(Borrowing):
    def model(self) -> Problem:
        assert isinstance(self.problem, Custom) and self.problem.like
        return self.problem.like


class OwnContraction(_Like, lender=Gemm):
    name = "contraction"
    version = 1


class OwnRows(_Like, lender=Rows):
    name = "rows"
    version = 1


class OwnPasses(Streaming):
    name = "elementwise"
    version = 1

    def default(self) -> Config:
        return self.nearest(self.usual())


class OwnGeneral(General):
    name = "custom"


def space_for(problem: Custom, machine: Machine) -> Space:
    kind: type[Space] = OwnPasses
    if machine.target.is_gpu:
        kind = OwnGeneral
    elif problem.operator.written:
        kind = problem.operator.written
    elif problem.like:
        kind = OwnContraction if isinstance(problem.like, Matmul) else OwnRows
    return kind(problem, machine)
