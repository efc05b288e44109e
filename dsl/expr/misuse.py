"""Python constructs that have no meaning for expressions, and what to write instead."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tvm import ir, te
from tvm.ir._overload_prim_expr import EqualOp, NotEqualOp

from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.sizes import Size, greatest, least

_BRANCH = (
    "Python's if, and, or, not, in, min, max and a < b < c cannot look at an index or an element; "
    "use lang.where(), (a < b) & (b < c), |, ~, lang.minimum() or lang.maximum()"
)
_LOOKUP = "an index or an element cannot be looked up in a set or a dict; use lang.where()"
_ITERATION = "a tensor cannot be iterated over; use lang.reduce(), or lang.shape() for its sizes"
_SIZE = "Python cannot branch on a size that is known only at run time; use lang.where()"

# TVM answers these from the identity of Python objects, or never stops answering.
_SILENT: tuple[tuple[type, str, str], ...] = (
    (EqualOp, "__bool__", _BRANCH),
    (NotEqualOp, "__bool__", _BRANCH),
    (ir.expr.ExprWithOp, "__hash__", _LOOKUP),
    (te.Tensor, "__iter__", _ITERATION),
    (te.TensorSlice, "__iter__", _ITERATION),
    *((Size, method, _SIZE) for method in ("__eq__", "__ne__", "__bool__")),
)

_ADVICE = {
    "Cannot use and / or": _BRANCH,
    "multiple types of integer division": "/ does not take two integers; use //, or lang.real()",
    r"for \*\* or pow": "** does not take expressions; multiply, or use lang.exp() and lang.log()",
    r"for abs\(\)": "abs() does not take expressions; use lang.absolute()",
    r"must be real number|ufunc|(float|int)\(\) argument": (
        "an index or an element is no Python or NumPy number; use lang.exp(), lang.real() and so on"
    ),
    r"'(Var|Add|Sub|Mul|TensorSlice)' object cannot be interpreted|indices must be.*not Var": (
        "an index or an element is no Python integer; use lang.reduce() or lang.where()"
    ),
    r"Need to provide (\d+) index in tensor but (\d+)": r"the tensor takes \1 indices, not \2",
    r"(?i)TensorLoad.*(slice|opaque|ellipsis)": "read one element at a time; there are no slices",
    "if_then_else only accept the condition": "where() takes a comparison first, such as x[i] != 0",
    "Divide by zero": "it divides by zero",
    "exceeds range of bool": "a comparison is no number; use lang.real(), or ~ to negate it",
    r"MatchesCode\(DLDataTypeCode::kDLInt|integer arguments": (
        "//, %, <<, >>, & and | take integers or comparisons; write (a < b) & (c < d) in brackets"
    ),
}

_lock = threading.RLock()


@contextmanager
def refused() -> Iterator[None]:
    """Within this, the author's own code gets an error in place of a meaningless answer."""
    with _lock, ExitStack() as undo:
        for owner, method, message in _SILENT:
            if (usual := vars(owner).get(method)) is None:
                undo.callback(delattr, owner, method)
            else:
                undo.callback(setattr, owner, method, usual)
            if not hasattr(usual, "refuses"):
                setattr(owner, method, _refusing(usual, message))
        try:
            yield
        except (TypeError, ValueError, RuntimeError) as error:
            for pattern, advice in _ADVICE.items():
                if not isinstance(error, InputError) and (
                    m := re.search(pattern, str(error), re.S)
                ):
                    raise InputError(m.expand(advice)).with_traceback(error.__traceback__) from None
            raise


def _refusing(usual: Callable[..., object] | None, message: str) -> Callable[..., object]:
    thread = threading.get_ident()

    def method(self: object, *other: Any) -> object:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        ours = package in ("tvm", "tvm_ffi", "tilewright") or threading.get_ident() != thread
        if isinstance(self, Size):
            if ours or _is_settled(self, *other):
                return usual(self, *other) if usual else True
            raise UnsupportedError(message)
        if usual and ours:
            return usual(self)
        raise InputError(message)

    method.refuses = True  # type: ignore[attr-defined]
    return method


def _is_settled(size: Size, other: object = 0) -> bool:
    """Whether the two are equal at every call, or at none."""
    if not isinstance(other, int | Size):
        return True
    low, high = least(size - other), greatest(size - other)
    return low == high or not low <= 0 <= high
