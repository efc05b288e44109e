"""Computing at import what follows from shapes and small constants."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tilewright.frontends.model.assembly import Array
from tilewright.problems import sizes
from tilewright.problems.errors import InputError, UnsupportedError

SMALL = 1024
"""The most elements that are computed here. Larger constants are computed when they are bound."""
GROWING = ("ConstantOfShape", "Expand", "Range", "Tile")
"""Operators whose result may be large, though their inputs are small."""

_MOVED = {
    **dict.fromkeys(("Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape"), slice(1)),
    **dict.fromkeys(("Identity", "Flatten", "Transpose", "Expand", "Tile"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}
"""The inputs whose elements each only moves."""


def _quotient(a: int, b: int) -> int:
    if sizes.least(a) < 0 or sizes.greatest(b) <= 0 or sizes.least(b) < 0:
        raise UnsupportedError("it rounds towards zero")
    return a // b


def _equal(a: int, b: int) -> bool:
    return a == b or not (a < b or a > b)


_ARITHMETIC: dict[str, Callable[..., object]] = {
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "Neg")},
    "Div": _quotient,
    "Mod": lambda a, b: a - _quotient(a, b) * b,
    "Abs": lambda a: a if a >= 0 else -a,
    "Max": lambda *each: reduce(sizes.larger, each),
    "Min": lambda *each: reduce(sizes.smaller, each),
}
_TESTS: dict[str, Callable[..., object]] = {
    "Equal": _equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def integers(values: object) -> Array:
    """Of s64, or of objects if some are sizes."""
    array = np.array(values, object)
    return array if sizes.ranges_in(array.flat) else array.astype(np.int64)


def folded(
    node: onnx.NodeProto, inputs: Sequence[Array | None], opsets: Mapping[str, int]
) -> list[Array] | None:
    """The node's results, or None if they are known only at run time."""
    op, given = node.op_type, [each for each in inputs if each is not None]
    if all(each.dtype != object for each in given):
        return _evaluated(node, inputs, opsets)
    if op == "Cast":
        wholes = onnx.TensorProto.INT64, onnx.TensorProto.INT32
        return given if any(a.name == "to" and a.i in wholes for a in node.attribute) else None
    if op == "ReduceProd" and given[0].ndim == 1:
        keeps = all(each.i for each in node.attribute if each.name == "keepdims")
        return [integers(given[0].prod(keepdims=keeps))]
    if function := _ARITHMETIC.get(op) or _TESTS.get(op):
        try:
            result = np.frompyfunc(function, len(given), 1)(*(x.astype(object) for x in given))
        except UnsupportedError:
            return None
        return [np.asarray(result, bool) if op in _TESTS else integers(result)]
    return _moved(node, inputs, opsets) if op in _MOVED else None


def _moved(
    node: onnx.NodeProto, inputs: Sequence[Array | None], opsets: Mapping[str, int]
) -> list[Array] | None:
    """Move the positions of the elements in a pool, in place of the sizes themselves."""
    pool: list[int] = []
    stand_ins = list(inputs)
    for position in range(len(inputs))[_MOVED[node.op_type]]:
        if (array := inputs[position]) is not None:
            stand_ins[position] = len(pool) + np.arange(array.size).reshape(array.shape)
            pool += array.ravel().tolist()
    if any(each is not None and each.dtype == object for each in stand_ins):
        return None
    results = _evaluated(node, stand_ins, opsets)
    return results and [integers(np.array(pool, object)[each]) for each in results]


def _evaluated(
    node: onnx.NodeProto, inputs: Sequence[Array | None], opsets: Mapping[str, int]
) -> list[Array] | None:
    feeds = {name: each for name, each in zip(node.input, inputs, strict=True) if name}
    graph = onnx.GraphProto(
        node=[node],
        input=[onnx.ValueInfoProto(name=name) for name in feeds],
        output=[onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    try:
        with np.errstate(all="ignore"):
            return list(map(np.asarray, ReferenceEvaluator(graph, dict(opsets)).run(None, feeds)))
    except NotImplementedError:
        return None
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"it does not take its inputs: {error}") from None
