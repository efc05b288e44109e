"""The language in which users write operators, schedules and intrinsics. It imports TVM."""

from tilewright.dsl.language import (
    Intrinsic,
    absolute,
    compute,
    constant,
    erf,
    exp,
    llvm,
    log,
    maximum,
    minimum,
    real,
    reduce,
    shape,
    sqrt,
    tanh,
    where,
)
from tilewright.frontends.custom.operator import operator
from tilewright.schedules.written import Schedule
from tilewright.spaces.space import knob

__all__ = [
    "Intrinsic",
    "Schedule",
    "absolute",
    "compute",
    "constant",
    "erf",
    "exp",
    "knob",
    "llvm",
    "log",
    "maximum",
    "minimum",
    "operator",
    "real",
    "reduce",
    "shape",
    "sqrt",
    "tanh",
    "where",
]
