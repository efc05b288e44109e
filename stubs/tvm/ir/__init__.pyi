from collections.abc import Sequence
from typing import Any, Self

from tvm import DataType
from tvm.tirx import Buffer
from tvm_ffi import Object

class PrimType(Object):
    dtype: DataType
    def __init__(self, dtype: str) -> None: ...

class PointerType(Object):
    def __init__(self, element_type: PrimType, storage_scope: str = ...) -> None: ...

class Expr(Object):
    ty: PrimType
    def astype(self, dtype: str) -> Expr: ...
    def __add__(self, other: Expr | float) -> Expr: ...
    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __add__
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __add__
    def __eq__(self, other: object) -> Expr: ...  # type: ignore[override]
    def __ne__(self, other: object) -> Expr: ...  # type: ignore[override]
    def __hash__(self) -> int: ...
    def equal(self, other: Expr | float) -> Expr: ...
    def __neg__(self) -> Expr: ...
    def __invert__(self) -> Expr: ...
    def __int__(self) -> int: ...

class Op(Object):
    name: str

class Call(Expr):
    op: Op
    args: Sequence[Expr]
    def __init__(
        self, op: Op | str, args: Sequence[Expr], attrs: object = ..., ret_ty: Object | str = ...
    ) -> None: ...

class TensorLoad(Expr):
    source: Buffer
    indices: Sequence[Expr]

class StringImm(Expr):
    value: str
    def __init__(self, value: str) -> None: ...

class Range(Object):
    min: Expr
    extent: Expr
    def __init__(self, begin: Expr | int, end: Expr | int) -> None: ...
    @classmethod
    def from_min_extent(cls, min: Expr | int, extent: Expr | int) -> Self: ...

def __getattr__(name: str) -> Any: ...
