"""Declarations: what a kernel computes, as tensor expressions that know nothing of configs.

An argument appears as a placeholder of its logical shape and of its *value* type: float32 for
every float up to 32 bits, float64, or int32. Layouts, decoding and the final rounding are not
part of the expression; lowering takes them from the argument's spec.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tvm import te

from tilewright.problems.dtypes import DType
from tilewright.problems.problem import Problem

Expr: TypeAlias = Any
Tensor: TypeAlias = Any


def value_type(type: DType) -> str:
    if type.is_integer:
        return "int32"
    return "float64" if type is DType.F64 else "float32"


def placeholders(problem: Problem) -> dict[str, Tensor]:
    """A placeholder for each input, under the input's name."""
    return {
        name: te.placeholder(spec.shape, value_type(spec.type), name)
        for name, spec in problem.inputs.items()
    }


@dataclass(frozen=True)
class Declaration:
    """A tensor expression over `placeholders(problem)` for each of the problem's outputs."""

    problem: Problem
    outputs: Mapping[str, Tensor]
