from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, ClassVar, Self, TypeAlias, type_check_only

from tvm import DataType, ir
from tvm.ir import Expr
from tvm.tirx import op as op
from tvm_ffi import Object

_Like: TypeAlias = Expr | float
_Index: TypeAlias = Expr | int

class Var(Expr):
    name: str
    def __init__(self, name: str, ty: str | Object) -> None: ...

class Buffer(Var):
    dtype: DataType
    shape: Sequence[Expr]
    strides: Sequence[Expr]
    elem_offset: Expr
    data: Var
    def __getitem__(self, at: _Index | Sequence[_Index]) -> ir.TensorLoad: ...
    def scope(self) -> str: ...
    def access_ptr(self, access: str, offset: _Index = ...) -> Expr: ...

class IterVar(Expr):
    DataPar: ClassVar[int]
    CommReduce: ClassVar[int]
    dom: ir.Range
    var: Var
    iter_type: int
    def __init__(self, dom: ir.Range, var: Var | str, iter_type: int) -> None: ...

class IntImm(Expr):
    value: int
    def __init__(self, dtype: str, value: int) -> None: ...

class FloatImm(Expr):
    value: float
    def __init__(self, dtype: str, value: float) -> None: ...

@type_check_only
class Binary(Expr):
    a: Expr
    b: Expr
    def __init__(self, a: _Like, b: _Like) -> None: ...

class Add(Binary): ...
class Sub(Binary): ...
class Mul(Binary): ...
class Div(Binary): ...
class FloorDiv(Binary): ...
class FloorMod(Binary): ...
class Min(Binary): ...
class Max(Binary): ...
class EQ(Binary): ...
class NE(Binary): ...
class LT(Binary): ...
class LE(Binary): ...
class GT(Binary): ...
class GE(Binary): ...
class LShift(Binary): ...
class RShift(Binary): ...
class BitwiseAnd(Binary): ...
class BitwiseOr(Binary): ...
class BitwiseXor(Binary): ...
class And(Binary): ...
class Or(Binary): ...

class Not(Expr):
    a: Expr
    def __init__(self, a: Expr) -> None: ...

class BitwiseNot(Not): ...

class Cast(Expr):
    value: Expr
    def __init__(self, dtype: str | ir.PrimType, value: _Like) -> None: ...

class Let(Expr):
    var: Var
    value: Expr
    body: Expr
    def __init__(self, var: Var, value: Expr, body: Expr) -> None: ...

class Select(Expr):
    condition: Expr
    true_value: Expr
    false_value: Expr
    def __init__(self, condition: _Like, true_value: _Like, false_value: _Like) -> None: ...

class Ramp(Expr):
    base: Expr
    stride: Expr
    lanes: Expr
    def __init__(self, base: _Index, stride: _Index, lanes: _Index) -> None: ...

class Broadcast(Expr):
    value: Expr
    lanes: Expr
    def __init__(self, value: _Like, lanes: _Index) -> None: ...

class Shuffle(Expr):
    vectors: Sequence[Expr]
    indices: Sequence[Expr]
    def __init__(self, vectors: Sequence[Expr], indices: Sequence[_Index]) -> None: ...

class CommReducer(Object):
    lhs: Sequence[Var]
    rhs: Sequence[Var]
    result: Sequence[Expr]
    identity_element: Sequence[Expr]
    def __init__(
        self, lhs: Sequence[Var], rhs: Sequence[Var], result: list[Expr], identity: list[Expr]
    ) -> None: ...

class Reduce(Expr):
    combiner: CommReducer
    source: Sequence[Expr]
    init: Sequence[Expr]
    axis: Sequence[IterVar]
    condition: Expr
    value_index: int
    def __init__(
        self,
        how: CommReducer,
        source: list[Expr],
        axis: list[IterVar],
        where: Expr,
        index: int,
        init: list[Expr],
    ) -> None: ...

class Stmt(Object): ...

class BufferStore(Stmt):
    buffer: Buffer
    value: Expr
    indices: Sequence[Expr]
    def __init__(self, buffer: Buffer, value: _Like, indices: Sequence[_Index]) -> None: ...

class ForKind(IntEnum):
    SERIAL = 0
    PARALLEL = 1
    VECTORIZED = 2
    UNROLLED = 3

class For(Stmt):
    loop_var: Var
    min: Expr
    extent: Expr
    kind: ForKind
    body: Stmt
    annotations: Mapping[str, int]
    def __init__(
        self,
        loop_var: Var,
        min: _Index,
        extent: _Index,
        kind: ForKind,
        body: Stmt,
        thread_binding: IterVar | None = ...,
        annotations: Mapping[str, object] | None = ...,
    ) -> None: ...

class Bind(Stmt):
    var: Var
    value: Expr
    def __init__(self, var: Var, value: Expr) -> None: ...

class AllocBuffer(Stmt):
    buffer: Buffer
    annotations: Mapping[str, object]
    def __init__(self, buffer: Buffer, annotations: Mapping[str, object] = ...) -> None: ...

class DeclBuffer(Stmt):
    buffer: Buffer
    def __init__(self, buffer: Buffer, data: Expr = ...) -> None: ...

class AttrStmt(Stmt):
    body: Stmt
    def __init__(self, node: object, attr_key: str, value: _Like, body: Stmt) -> None: ...

class IfThenElse(Stmt):
    condition: Expr
    then_case: Stmt
    else_case: Stmt | None
    def __init__(self, condition: Expr, then_case: Stmt, else_case: Stmt | None) -> None: ...

class SeqStmt(Stmt):
    seq: Sequence[Stmt]
    def __init__(self, seq: Sequence[Stmt]) -> None: ...

class Evaluate(Stmt):
    value: Expr
    def __init__(self, value: _Like) -> None: ...

class PrimFunc(Object):
    params: Sequence[Var]
    body: Stmt
    def __init__(
        self, params: Sequence[Var], body: Stmt, ret_type: Object | None = ...
    ) -> None: ...
    def with_attr(self, key: str | Mapping[str, object], value: object = ...) -> Self: ...
    def script(self) -> str: ...
    def with_body(self, body: Stmt) -> Self: ...

@type_check_only
class Region(Object):
    source: Buffer
    region: Sequence[ir.Range]

def BufferLoad(buffer: Buffer, indices: Sequence[_Index]) -> ir.TensorLoad: ...
def BufferRegion(buffer: Buffer, region: Sequence[ir.Range]) -> Region: ...
def decl_buffer(shape: Sequence[_Index], dtype: str, name: str, **options: object) -> Buffer: ...
def buffer_data_pointer_type(buffer: Buffer) -> ir.PointerType: ...
def stmt_seq(*statements: Stmt) -> Stmt: ...
def const(value: float, dtype: str = ...) -> Expr: ...
def min_value(dtype: str) -> IntImm | FloatImm: ...
def max_value(dtype: str) -> IntImm | FloatImm: ...
def reinterpret(dtype: str | Object, value: Expr) -> Expr: ...
def if_then_else(condition: _Like, then: _Like, otherwise: _Like) -> Expr: ...
def all(*conditions: _Like) -> Expr: ...
def exp(x: _Like) -> Expr: ...

abs = address_of = erf = floor = isnan = log = log1p = nearbyint = sqrt = tanh = exp
cos = sin = exp

def min(a: _Like, b: _Like) -> Expr: ...

max = truncdiv = truncmod = handle_add_byte_offset = min

def call_intrin(dtype: str | Object, name: str, *arguments: _Like | str) -> Expr: ...

call_extern = call_pure_extern = call_llvm_intrin = call_llvm_pure_intrin = call_intrin

transform: Any
