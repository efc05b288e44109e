"""The knobs of a convolution with a dw post-op: those of the GEMM, then the depthwise ones."""

from collections.abc import Iterable
from functools import wraps

from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu.depthwise.space import DepthwiseSpace
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.space import Knob, Space
from tilewright.targets.machine import Machine

_PREFIXES = {GemmSpace: "", DepthwiseSpace: "dw_"}


def _knob(kind: type[GemmSpace], name: str) -> Knob[Value]:
    """A part's knob. The second part packs its few weights on each call."""

    @wraps(kind.knobs[name].values, assigned=["__doc__"])
    def values(space: "SeparableSpace", c: Config) -> Iterable[Value]:
        part = space.first if kind is GemmSpace else space.second
        return kind.knobs[name].values(part, space.part(c, part))

    return Knob(values, kind is GemmSpace and kind.knobs[name].changes_packing)


class SeparableSpace(Space):
    name = "separable"
    drivers = ("conv",)
    version = 1
    knobs = {  # noqa: RUF012 - as in the base class
        prefix + name: _knob(kind, name)
        for kind, prefix in _PREFIXES.items()
        for name in kind.knobs
    }

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, Convolution)
        if not problem.depthwise:
            raise UnsupportedError("it has no dw post-op")
        self.conv, (first, second) = problem, problem.parts()
        self.first, self.second = (
            GemmSpace(first.problem, machine),
            DepthwiseSpace(second.problem, machine),
        )

    def admit(self, ranged: Problem) -> None:
        assert isinstance(ranged, Convolution)
        self.conv = ranged
        for space, part in zip((self.first, self.second), ranged.parts(), strict=True):
            space.ranged = part.problem
            space.admit(part.problem)

    def part(self, c: Config, space: GemmSpace) -> Config:
        """One part's knobs, under their own names."""
        prefix = _PREFIXES[type(space)]
        return Config({name: c[prefix + name] for name in space.knobs if prefix + name in c})

    def default(self) -> Config:
        second = {f"dw_{name}": value for name, value in self.second.default().items()}
        return self.nearest({**self.first.default(), **second})
