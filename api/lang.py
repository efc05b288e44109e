"""The language in which users write operators, schedules and intrinsics. It imports TVM."""

from tilewright.dsl.expr.operators import (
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
from tilewright.schedules.space import knob
from tilewright.schedules.written import Schedule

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
