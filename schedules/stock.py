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

    def admit(self, ranged: Problem) -> None:
        assert isinstance(ranged, Custom) and ranged.like
        self.inner.ranged = ranged.like
        self.inner.admit(ranged.like)


class StockContractionSpace(_Like, delegate=GemmSpace):
    name = "contraction"
    version = 1


class StockRowsSpace(_Like, delegate=RowsSpace):
    name = "rows"
    version = 1


class StockElementwiseSpace(StreamingSpace, _Stock):
    name = "elementwise"
    version = 1

    def admit(self, ranged: Problem) -> None:
        """Passes over memory take any size."""

    def default(self) -> Config:
        return self.nearest(self.usual())


class StockGeneralSpace(GeneralSpace, _Stock):
    name = "custom"


def kind_for(problem: Custom, machine: Machine) -> type[Space]:
    backend, written = machine.target.backend, problem.operator.written
    kind: type[Space] = StockGeneralSpace if backend.on_device else StockElementwiseSpace
    if backend.name in written:
        kind = written[backend.name]
    elif problem.like and not backend.on_device:
        kind = StockContractionSpace if isinstance(problem.like, Matmul) else StockRowsSpace
    if backend.name not in problem.operator.schedules and (
        other := next(iter(written.values()), None)
    ):
        made_for = "CPUs" if other.backend == "cpu" else other.backend
        taken = "general" if backend.on_device else kind.name
        warnings.warn(
            f"{other.__name__} is a schedule for {made_for}, so {problem.operator.name} takes the "
            f"{taken} schedule on {machine.target}",
            stacklevel=1,
        )
    return kind
