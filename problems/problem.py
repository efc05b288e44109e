"""The base of all problems."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Self

from tilewright.problems import sizes
from tilewright.problems.attributes import Attributes
from tilewright.problems.errors import ConflictError, UnsupportedError
from tilewright.problems.tensor import TensorSpec


@dataclass(frozen=True)
class Problem(ABC):
    """What to compute: one primitive with its shapes, types, layouts and attributes.

    `inplace` says that the caller passes the first source as `dst`. `name` is only a label.
    """

    driver: ClassVar[str]
    attributes: Attributes = field(default=Attributes(), kw_only=True)
    inplace: bool = field(default=False, kw_only=True)
    name: str = field(default="", kw_only=True, compare=False)

    @property
    @abstractmethod
    def inputs(self) -> Mapping[str, TensorSpec]:
        """Every argument that is read, by name. `dst` is among them under a sum post-op.

        Scales, zero points and post-op operands have the rank of the tensor that they apply to:
        size 1 where they do not vary, and the number of groups where they vary by group.
        """

    @property
    @abstractmethod
    def outputs(self) -> Mapping[str, TensorSpec]:
        """Every argument that is written, by name."""

    @property
    def constants(self) -> tuple[str, ...]:
        """The inputs that a kernel may pack once, ahead of its calls."""
        return ()

    @property
    def revision(self) -> int:
        """Of its declaration. It adds to the version of every schedule, for this problem alone.

        Revision 1 is that of maxima and minima, which keep NaN.
        """
        parts = (self, *self.attributes.post_ops)
        return int(any(getattr(part, "alg", "") in ("max", "min") for part in parts))

    @property
    def operations(self) -> int:
        """Multiplies and adds of the contraction, if there is one."""
        return 0

    @property
    @abstractmethod
    def text(self) -> str:
        """benchdnn text that parses back to an equal problem."""

    @property
    @abstractmethod
    def key(self) -> str:
        """The canonical text: `text` less whatever cannot change the tuned kernel."""

    @property
    def identity(self) -> object:
        """All about it that decides a kernel's code."""
        return self.text

    @cached_property
    def ranges(self) -> Mapping[str, sizes.Range]:
        """The sizes that each call gives, by name. Native code takes a pointer to each."""
        specs = (*self.inputs.values(), *self.outputs.values())
        return sizes.ranges_in(n for spec in specs for n in (*spec.shape, *spec.layout.strides))

    def check_ranges(self) -> None:
        """Refuses sizes that no call could give."""
        if not self.ranges:
            return
        if clash := self.ranges.keys() & {*self.inputs, *self.outputs}:
            raise ConflictError(f"{min(clash)} names both a size and a tensor")
        if len({each.at is None for each in self.ranges.values()}) > 1:
            raise ConflictError("give a sample point, as in n=1:64@8, for every size or for none")
        for name in self.constants:
            if varying := sizes.ranges_in(self.inputs[name].shape):
                raise UnsupportedError(
                    f"{name} is a constant, which is packed once, so its shape cannot depend on "
                    f"{min(varying)}; fix that size, or make it an input (--weights=variable)"
                )

    @property
    def is_part(self) -> bool:
        """Whether it has ranges, and a sample point in them for which one config is to be made."""
        return any(each.at is not None for each in self.ranges.values())

    @property
    def measures(self) -> tuple[int, ...]:
        """What tells apart the calls that want different configs. The last is the work."""
        specs = (*self.inputs.values(), *self.outputs.values())
        return (self.operations or max((prod(s.shape) for s in specs), key=sizes.generic),)

    def at(self, values: Mapping[str, int]) -> Self:
        """The problem of one call: with these numbers, or other sizes, in place of named sizes."""
        problem: Self = _mapped(self, values) if self.ranges else self
        return problem

    def near(self, point: Mapping[str, int]) -> Self:
        """The part of this problem that has its sample point there."""
        return self.at({n: sizes.named(r._replace(at=point[n])) for n, r in self.ranges.items()})

    @property
    def sample_point(self) -> dict[str, int]:
        return {name: sizes.typical(sizes.named(each)) for name, each in self.ranges.items()}

    def in_place_weights(self) -> Self:
        """This problem under `--weights=variable`: no constants, and the weights keep their tag."""
        return self

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Listed(Problem):
    """One that is no primitive, and so lists its arguments. Those that are `fixed` are constant."""

    label: str
    arguments: tuple[tuple[str, TensorSpec], ...]
    results: tuple[tuple[str, TensorSpec], ...]
    fixed: tuple[str, ...]

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return dict(self.arguments)

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return dict(self.results)

    @property
    def constants(self) -> tuple[str, ...]:
        return self.fixed

    @property
    def text(self) -> str:
        return self.label

    @property
    def key(self) -> str:
        return self.text


def _mapped(value: Any, values: Mapping[str, int]) -> Any:
    """Frozen data, with each size in it evaluated."""
    if isinstance(value, sizes.Size):
        return sizes.evaluated(value, values)
    if type(value) is tuple:
        return tuple(_mapped(item, values) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        compared = (each.name for each in fields(value) if each.compare)
        return replace(value, **{name: _mapped(getattr(value, name), values) for name in compared})
    return value
