"""Integers in a user's operator: casts, clamps, and reads at indices that are data."""

import numpy as np
from tvm import te, tirx

from tilewright.dsl import expr
from tilewright.dsl.expr import INDEX, Expr, Index, Tensor, index, read, shape_of, type_of
from tilewright.dsl.expr.operators import as_expr, current, real
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import least


def take(table: Tensor, *indices: Index) -> Expr:
    """The element of a table at indices that may be data. One out of range is clamped."""
    if not isinstance(table, te.Tensor):
        raise InputError("take() takes a whole tensor, then its indices: take(table, ids[i], j)")
    if len(indices) != table.ndim:
        raise InputError(f"{table.name} takes {table.ndim} indices, not {len(indices)}")
    at = []
    for given, size in zip(indices, shape_of(table), strict=True):
        position = _operand(given)
        if "float" in type_of(position):
            raise InputError('an index must be an integer; use // or lang.cast(x, "s32")')
        if least(size) < 1:
            raise InputError(f"{table.name} has nothing to take if {size} is 0; start it at 1")
        at.append(tirx.Min(tirx.Max(index(position), index(0)), index(size - 1)))
    return read(table, *at)


def clamp(value: Index, low: Index | None = None, high: Index | None = None) -> Expr:
    """A value, raised to `low` and then lowered to `high`. Either may be left out.

    It stays an integer if all three are. NaN stays NaN.
    """
    ends = (end if end is None or isinstance(end, int) else _operand(end) for end in (low, high))
    return expr.clamp(_operand(value), *ends)


def cast(value: Expr | float, element: str) -> Expr:
    """A value as `f32`, `bool`, or an integer type such as `s64`, `s32`, `u8` or `s4`.

    A float is truncated and saturates, and NaN gives 0. An integer wraps around. An output whose
    element is such a cast is stored in that type. A schedule may also name one of an expression's
    own types, such as `float32` or `int32`, for a plain conversion.
    """
    if element not in (*DType, "bool"):
        return expr.cast(value, element)
    x, type = _operand(value), DType("u8" if element == "bool" else element)
    if element == "bool":
        result = x if type_of(x) == "bool" else tirx.Not(as_expr(x == 0))
    elif type is DType.F32:
        result = real(x)
    elif not type.is_integer:
        raise InputError(f"floats are f32 in an expression, not {type}; --ddt stores an output so")
    elif type is DType.S64:  # The second cast tells it from an index.
        result = tirx.Cast(INDEX, _truncated(x, type) if "float" in type_of(x) else index(x))
    else:
        result = _truncated(x, type) if "float" in type_of(x) else _narrowed(x, type)
    return current().stated(as_expr(result), type)


def wrapped(type: DType, x: Expr) -> Expr:
    """The value of a narrower integer type that has the same last bits."""
    low, mask = (tirx.const(n, type_of(x)) for n in (type.limits[0], (1 << type.bits) - 1))
    return ((x - low) & mask) + low


def _narrowed(x: Expr, type: DType) -> Expr:
    x = expr.cast(x, "int32")
    return x if type is DType.S32 else wrapped(type, x)


def _truncated(x: Expr, type: DType) -> Expr:
    low, high = type.limits
    last = high if type.bits <= 8 else np.nextafter(np.float32(high), np.float32(0))
    within = tirx.Min(tirx.Max(x, real(low)), real(float(last)))
    whole = expr.cast(tirx.Select(tirx.isnan(x), real(0), within), f"int{max(type.bits, 32)}")
    # The integer clamp changes nothing, and lets the range be known.
    return expr.clamp(whole, low, high) if type.bits <= 8 else whole


def _operand(value: Index | float) -> Expr:
    return index(int(value)) if isinstance(value, int | np.integer) else as_expr(value)
