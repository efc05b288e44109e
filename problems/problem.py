"""The base of all problems."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Self

from tilewright.problems.attributes import Attributes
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
