"""Calls of OpenCL C's built-in functions, and of the macros of prelude.h."""

from collections.abc import Sequence

from tvm import tirx
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.expr import Expr, type_of, vector_type
from tilewright.dsl.gpu.statements import as_operand

_SCALARS = {"8": "char", "16": "short", "32": "int", "64": "long"}
_FLOATS = {"float32": "float", "float64": "double"}


def value(type: str, name: str, *arguments: Expr) -> Expr:
    """What a function without side effects gives."""
    return tirx.call_pure_extern(type, name, *map(as_operand, arguments))


def result(type: str, name: str, *arguments: Expr) -> Expr:
    """What a function gives here and now, as one must that reads memory or other lanes."""
    return builder.Bind(tirx.call_extern(type, name, *map(as_operand, arguments)))


def run(name: str, *arguments: Expr) -> None:
    builder.evaluate(tirx.call_extern("void", name, *map(as_operand, arguments)))


def spelled(type: str) -> str:
    """A type's name in OpenCL C: `uint32x4` is `uint4`."""
    element, _, lanes = type.partition("x")
    return (
        _FLOATS.get(element) or "u" * (element[0] == "u") + _SCALARS[element.strip("uint")]
    ) + lanes


def vector(elements: Sequence[Expr]) -> Expr:
    type = vector_type(type_of(elements[0]), len(elements))
    return value(type, f"tw_{spelled(type)}", *elements)


def bits_as(type: str, x: Expr) -> Expr:
    """The same bits, as another type of the same width."""
    return x if type_of(x) == type else value(type, f"as_{spelled(type)}", x)
