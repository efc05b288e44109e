"""The spaces of the stock schedules that users' operators take."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

from tilewright.problems.custom import Custom
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.elementwise.space import StreamingSpace
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.cpu.rows.space import RowsSpace
from tilewright.schedules.gpu.general.space import GeneralSpace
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


@dataclass(frozen=True)
class CodedMatmul(Matmul):
    """What an operator is like whose weights have a format. Unless they keep a narrow type of
    their own, each is computed as f32 from a code of so many bits."""

    code_bits: int = 0


class _CodedSpace(GemmSpace):
    @property
    def _code_bits(self) -> int:
        return self.problem.code_bits if isinstance(self.problem, CodedMatmul) else 0

    def compression(self, c: Config) -> int:
        return 32 // self._code_bits if self._code_bits else super().compression(c)

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes * (self._code_bits or 32) // 32


class StockContractionSpace(_Like, delegate=_CodedSpace):
    name = "contraction"
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.version += isinstance(self.model(), CodedMatmul)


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


def following_intrinsics(space: Space, problem: Custom) -> Space:
    """The space, with a version that changes when an intrinsic of the operator is edited."""
    if problem.intrinsics:
        space.version = revised(space.version, problem.intrinsics)
    return space


def borrows(problem: Custom, machine: Machine) -> bool:
    """Whether it takes the very schedules of the problem that it is like."""
    return bool(
        problem.like and (machine.target.backend.on_device or problem.like.driver == "sdpa")
    )


def borrowed(
    problem: Custom, general: Space, spaces_for: Callable[[Problem], list[Space]]
) -> list[Space]:
    """The spaces of the problem that it is like, whose plans are given its own declaration."""
    like, (dst, *_) = problem.like, problem.outputs.values()
    assert like
    if isinstance(like, Matmul) and prod(dst.shape) == prod(like.dst.shape) and dst.type.bits <= 32:
        like = replace(like, dst=replace(like.dst, type=dst.type))
    spaces = spaces_for(like)
    for space in spaces:
        space.is_embedded = like.driver == "matmul"
        following_intrinsics(space, problem)
    return [general if isinstance(space, GeneralSpace) else space for space in spaces]


def kind_for(problem: Custom, machine: Machine) -> type[Space]:
    backend, written = machine.target.backend, problem.operator.written
    kind: type[Space] = StockGeneralSpace if backend.on_device else StockElementwiseSpace
    if backend.name in written:
        kind = written[backend.name]
    elif problem.like and not borrows(problem, machine):
        kind = StockContractionSpace if isinstance(problem.like, Matmul) else StockRowsSpace
    if backend.name not in problem.operator.schedules and (
        other := next(iter(written.values()), None)
    ):
        made_for = "CPUs" if other.backend == "cpu" else other.backend
        taken = "stock" if backend.on_device else kind.name
        warnings.warn(
            f"{other.__name__} is a schedule for {made_for}, so {problem.operator.name} takes the "
            f"{taken} schedule on {machine.target}",
            stacklevel=1,
        )
    return kind
