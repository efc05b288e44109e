"""Tensors in a composite kernel's memory, sliced and transposed as NumPy's are, without a copy."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.problems.mirrors import view
from tilewright.problems.places import At, Count
from tilewright.problems.tensor import Layout, Shape, TensorSpec


class Slice(NamedTuple):
    """A slice whose start may be known only during a call."""

    start: Count
    size: int
    step: int = 1


Index = Count | slice | Slice


@dataclass(frozen=True)
class View:
    """A tensor with this `spec` that starts `at` a place. Index it by numbers and slices."""

    at: At
    spec: TensorSpec

    @property
    def shape(self) -> Shape:
        """The size of each dimension."""
        return self.spec.shape

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "View":
        cuts: list[Any] = list(index) if type(index) is tuple else [index]
        cuts += [slice(None)] * (len(self.shape) - len(cuts))
        starts, kept = [], []
        for cut, size, stride in zip(cuts, self.shape, self.spec.layout.strides, strict=True):
            if cut == slice(None):
                cut = Slice(0, size)
            elif isinstance(cut, slice):
                steps = range(size)[cut]
                cut = Slice(steps.start, len(steps))
            starts.append(cut.start if isinstance(cut, Slice) else cut)
            kept += [(cut.size, stride * cut.step)] if isinstance(cut, Slice) else []
        return self._over(self.at.element(self.spec, *starts), kept)

    def transposed(self, *dims: int | None) -> "View":
        """With its dimensions in this order, or the last two exchanged. None adds one of size 1."""
        rank = len(self.shape)
        return View(self.at, view(self.spec, dims or [*range(rank - 2), rank - 1, rank - 2]))

    def merged(self, dim: int) -> "View":
        """With this dimension and the next as one."""
        dims = list(zip(self.shape, self.spec.layout.strides, strict=True))
        (outer, step), (inner, stride) = dims[dim : dim + 2]
        assert 1 in (outer, inner) or step == inner * stride, "there are gaps between them"
        dims[dim : dim + 2] = [(outer * inner, stride if inner != 1 else step)]
        return self._over(self.at, dims)

    def _over(self, at: At, dims: list[tuple[int, int]]) -> "View":
        shape, strides = tuple(size for size, _ in dims), tuple(stride for _, stride in dims)
        return View(at, TensorSpec(shape, self.spec.type, Layout(strides)))
