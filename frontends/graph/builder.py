"""The graph interface: primitives joined by tensors, with shapes as in PyTorch."""

import keyword
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilewright.frontends.graph.choices import with_choices
from tilewright.frontends.graph.idioms import recognised
from tilewright.frontends.graph.integer_layers import on_integers
from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.narrowing import narrowed
from tilewright.frontends.graph.projections import merged
from tilewright.frontends.graph.tensor import Tensor, checked, ranked, stored_type
from tilewright.problems import tags, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.network import Network
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.problems.typed import shape_from

RESERVED = ("packed", "rows", "stream", "status", "self")
Pass = Callable[[Layers, Sequence[Tensor]], list[Tensor]]
"""From a graph's results to others, which take their places."""


class Graph(Layers):
    """Declare inputs and constants, join them by operations, and `partition` the result.

    With `winograd`, convolutions use that algorithm where it is faster, with its wider error.
    `tf32` names the layers, of `conv` and `matmul`, that may round f32 operands to tf32.
    """

    def __init__(
        self, name: str = "model", *, winograd: bool = False, tf32: Collection[str] = ()
    ) -> None:
        self._tf32 = {values.word(str(layer), ("conv", "matmul")) for layer in tf32}
        self.name, self._conv_alg = _checked_name(name), "auto" if winograd else "direct"
        self._inputs: dict[str, Tensor] = {}
        self.passes: list[Pass] = [on_integers, recognised, narrowed, merged]

    def input(
        self, name: str, shape: Sequence[int], dtype: object = "f32", tag: str = "abx"
    ) -> Tensor:
        """An argument of each call, laid out as a format tag says: `axb` is channels-last."""
        return self._argument(name, shape, dtype, tag, constant=False)

    def constant(
        self, name: str, shape: Sequence[int], dtype: object = "f32", tag: str = "abx"
    ) -> Tensor:
        """An argument to `bind`. What depends on constants alone is then computed once."""
        return self._argument(name, shape, dtype, tag, constant=True)

    def apply(self, operator: Any, *inputs: Tensor, **options: float) -> Any:
        """The output of a `lang.operator`, or a dict by name if it has several."""
        from tilewright.frontends.custom import fusion, nodes  # They import TVM.

        if fusion.fused not in self.passes:
            self.passes.append(fusion.fused)
        outputs = nodes.applied(operator, list(map(checked, inputs)), options)
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def partition(self, **outputs: Tensor | tuple[Tensor, str]) -> Network:
        """The problem with these outputs, each in the layout that arises or in that of a tag."""
        if not outputs:
            raise InputError("name at least one output, as in graph.partition(dst=tensor)")
        tensors, specs = [], []
        for name, given in outputs.items():
            if _checked_name(name) in self._inputs:
                raise InputError(f"{name} is already the name of an input")
            tensor, tag = given if isinstance(given, tuple) else (given, None)
            tensors.append(tensor := ranked(checked(tensor), 1))
            specs.append(_spec(tensor.shape, tensor.type, tag) if tag else None)
        for rewrite in self.passes:
            tensors = rewrite(self, tensors)
        wanted = dict(zip(outputs, zip(tensors, specs, strict=True), strict=True))
        return with_choices(self.name, self._inputs, wanted)

    def _argument(
        self, name: str, shape: Sequence[int], dtype: object, tag: str, constant: bool
    ) -> Tensor:
        if _checked_name(name) in self._inputs:
            raise InputError(f"the graph already has an input called {name}")
        spec = _spec(shape_from(name, shape), stored_type(dtype), tag)
        if 0 in spec.shape or (spec.type.bits < 8 and not constant):
            raise InputError(
                f"{name} must have elements, of 8 bits or more unless they are weights"
            )
        options = {"name": name, "spec": spec}
        self._inputs[name] = Tensor("input", spec.shape, spec.type, {}, options, constant)
        return self._inputs[name]


def _checked_name(name: str) -> str:
    usable = isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)
    if not usable or keyword.iskeyword(name) or name in RESERVED:
        raise InputError(f"{name!r} cannot be a name; use an identifier other than {RESERVED}")
    return name


def _spec(shape: Shape, type: DType, tag: str) -> TensorSpec:
    if (layout := tags.layout(tag, shape)).blocks:
        raise InputError(f"a graph's arguments have plain layouts, not {tag}")
    return TensorSpec(shape, type, layout)
