"""From an ONNX file to a model: each node is folded, or goes to its operator's rule."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from tilewright.frontends.graph.requantization import requantized
from tilewright.frontends.graph.tensor import Tensor
from tilewright.frontends.model.assembly import Array, Assembly
from tilewright.frontends.model.dimensions import GivenSizes, require_all
from tilewright.frontends.onnx import elements, fused, layers, moves, quantized  # noqa: F401
from tilewright.frontends.onnx.files import OnnxFile, dtype_of
from tilewright.frontends.onnx.folding import GROWING, SMALL, folded
from tilewright.frontends.onnx.nodes import RULES, Node, Value
from tilewright.problems import sizes, values
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model

_HARMLESS = {
    *("stash_type", "saturate", "round_mode", "momentum", "seed", "ratio", "storage_order"),
    *("kernel_shape", "cubic_coeff_a", "nearest_mode", "extrapolation_value", "keepdims", "beta"),
    *("coordinate_transformation_mode", "noop_with_empty_axes", "mask_index_type", "num_heads"),
    *("mask_filter_value", "rotary_embedding_dim"),
}
"""Attributes that mean nothing, or nothing new, wherever a rule does not read them."""


def imported(path: Path, given: GivenSizes, assembly: Assembly) -> Model:
    file = OnnxFile(path)
    graph, walk = file.model.graph, _Walk(file, assembly)
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    shapes = {each.name: list(_dimensions(each)) for each in inputs}
    dynamic: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        for position, dim in enumerate(shape):
            if isinstance(dim, str):
                dynamic.setdefault(dim, []).append(f"{name}.{position}")
    found = _with_sums(list(dynamic), assembly.matched(dynamic, given))
    require_all(dynamic, found)
    for each in inputs:
        with values.context(f"the input {each.name!r}"):
            whole = [found[dim] if isinstance(dim, str) else dim for dim in shapes[each.name]]
            walk.values[each.name] = assembly.input(each.name, whole, _type(each))
    walk.run(graph)
    assembly.check()
    return assembly.model(
        {each.name: (walk.tensor(each.name), _type(each)) for each in graph.output}
    )


def _dimensions(value: onnx.ValueInfoProto) -> Iterator[int | str]:
    if not value.type.tensor_type.HasField("shape"):
        raise UnsupportedError(f"the input {value.name!r} is no tensor of a known rank")
    for position, dim in enumerate(value.type.tensor_type.shape.dim):
        is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
        yield dim.dim_value if is_fixed else dim.dim_param or f"{value.name}.{position}"


def _type(value: onnx.ValueInfoProto) -> str:
    return dtype_of(value.type.tensor_type.elem_type).name


def _with_sums(names: Sequence[str], found: dict[str, int]) -> dict[str, int]:
    """Exporters name some dimensions by arithmetic on others, as in `past + length`."""
    simple = {name: sizes.Range(name, 0, sizes.MOST) for name in found if name.isidentifier()}
    for name in (name for name in names if name not in found):
        with suppress(InputError):
            found[name] = sizes.evaluated(sizes.read(name, simple), found)
    return found


class _Walk:
    """A value is None if it comes after a node that could not be imported."""

    def __init__(self, file: OnnxFile, assembly: Assembly) -> None:
        self._file, self._assembly = file, assembly
        self.values: dict[str, Value | None] = {}
        self._constants: dict[str, Tensor] = {}
        self._numbers: dict[object, Tensor] = {}
        self._read: set[str] = set()
        assembly.graph.passes.insert(0, requantized)

    def run(self, graph: onnx.GraphProto) -> None:
        self.values |= {tensor.name: self._file.array(tensor) for tensor in graph.initializer}
        self._read |= {each.name for each in graph.output}
        self._read |= {name for node in graph.node for name in node.input if name}
        for position, node in enumerate(graph.node):
            operator = f"{node.domain.removesuffix('ai.onnx')}.{node.op_type}".removeprefix(".")
            label, results = node.name or f"node {position}", list[Value | None]()
            with values.context(label):
                inputs = [self._value(name) if name else None for name in node.input]
            try:
                if all(self.values[name] is not None for name in node.input if name):
                    results = self._results(operator, node, inputs)
                elif operator not in (*RULES, "If"):
                    self._assembly.lacks(operator, label)
            except InputError as error:
                self._assembly.lacks(f"{operator}, as {error}" if str(error) else operator, label)
            self.values |= dict(zip(node.output, results + [None] * len(node.output), strict=False))

    def tensor(self, name: str) -> Tensor:
        if isinstance(value := self._value(name), Tensor):
            return value
        assert value is not None
        if name not in self._constants:
            self._constants[name] = self._assembly.constant(name, value)
        return self._constants[name]

    def _weight(self, array: Array) -> Tensor:
        """Equal numbers are one tensor."""
        if array.size > 1:
            return self._assembly.weight("weights", array)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._numbers:
            self._numbers[key] = self._assembly.weight("number", array)
        return self._numbers[key]

    def _value(self, name: str) -> Value | None:
        if name not in self.values:
            raise InputError(f"nothing before it makes {name!r}")
        return self.values[name]

    def _results(
        self, operator: str, node: onnx.NodeProto, inputs: list[Value | None]
    ) -> list[Value | None]:
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        opsets, g = self._file.opsets, self._assembly.graph
        call = Node(
            *(opsets[""], inputs, attributes, node.output),
            lambda i: self.tensor(node.input[i]),
            self._weight,
        )
        if operator == "If":
            self.run(branch := call.get("then_branch" if all(call.known(0)) else "else_branch"))
            return [self._value(each.name) for each in branch.output]
        arrays = [each for each in inputs if not isinstance(each, Tensor)]
        is_known = len(arrays) == len(inputs) and any(node.input) and "Random" not in operator
        is_known = is_known and all(each is None or each.size <= SMALL for each in arrays)
        is_known = is_known and "quantize" not in operator.lower()  # Weights stay integers.
        if is_known and operator in GROWING:
            is_known = _is_small(operator, call)
        if is_known and (known := folded(node, arrays, opsets)):
            return list(known)
        if operator not in RULES:
            raise UnsupportedError
        made = RULES[operator](g, call)
        if ignored := attributes.keys() - call.asked - _HARMLESS:
            raise UnsupportedError(f"its attribute {min(ignored)} is not supported")
        results = [made] if isinstance(made, Tensor | np.ndarray) else list(made)
        given = {position for position, result in enumerate(results) if result is not None}
        if absent := [
            name for i, name in enumerate(node.output) if i not in given and name in self._read
        ]:
            raise UnsupportedError(f"its result {list(node.output).index(absent[0])} is used")
        return list(results)

    def _attribute(self, attribute: onnx.AttributeProto) -> object:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self._file.array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _is_small(operator: str, call: Node) -> bool:
    if operator == "Range":
        start, end, step = (call.known(i)[0] for i in range(3))
        return not sizes.ranges_in([start, end, step]) and abs(end - start) <= SMALL * abs(step)
    counts = call.known(len(call.inputs) - 1)
    return not sizes.ranges_in(counts) and prod(counts) <= SMALL
