"""The spaces of the stock schedules that users' operators take."""

import warnings

from tilewright.problems.custom import Custom
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.elementwise.space import StreamingSpace
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.cpu.rows.space import RowsSpace
from tilewright.schedules.cuda.general.space import GeneralSpace
from tilewright.schedules.space import DelegatingSpace, Space, revised
from tilewright.targets.machine import Machine


class _Stock(Space):
    def version_of(self, config: Config) -> int:
        assert isinstance(self.problem, Custom)
        forms = self.problem.intrinsics
        return revised(self.version, forms) if forms else self.version


class _Like(DelegatingSpace, _Stock):
    def model(self) -> Problem:
        assert isinstance(self.problem, Custom) and self.problem.like
        return self.problem.like


class StockContractionSpace(_Like, lender=GemmSpace):
    name = "contraction"
    version = 1


class StockRowsSpace(_Like, lender=RowsSpace):
    name = "rows"
    version = 1


class StockElementwiseSpace(StreamingSpace, _Stock):
    name = "elementwise"
    version = 1

    def default(self) -> Config:
        return self.nearest(self.usual())


class StockGeneralSpace(GeneralSpace, _Stock):
    name = "custom"


def space_for(problem: Custom, machine: Machine) -> Space:
    kind: type[Space] = StockElementwiseSpace
    if machine.target.is_gpu:
        kind = StockGeneralSpace
        if written := problem.operator.written:
            warnings.warn(
                f"{written.__name__} is a schedule for CPUs, so {problem.operator.name} takes the "
                f"general schedule on {machine.target}",
                stacklevel=1,
            )
    elif problem.operator.written:
        kind = problem.operator.written
    elif problem.like:
        kind = StockContractionSpace if isinstance(problem.like, Matmul) else StockRowsSpace
    return kind(problem, machine)
