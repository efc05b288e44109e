from collections.abc import Callable, Sequence
from typing import Any, type_check_only

from tvm import DataType
from tvm.ir import Expr
from tvm.tirx import IterVar, PrimFunc
from tvm_ffi import Object

@type_check_only
class Operation(Object):
    """The last three are those of a `ComputeOp`."""

    name: str
    num_outputs: int
    input_tensors: Sequence[Tensor]
    def output(self, index: int) -> Tensor: ...
    axis: Sequence[IterVar]
    reduce_axis: Sequence[IterVar]
    body: Sequence[Expr]

class PlaceholderOp(Operation): ...
class ComputeOp(Operation): ...

class Tensor(Object):
    name: str
    ndim: int
    dtype: DataType
    shape: Sequence[Expr]
    op: Operation
    value_index: int
    def __call__(self, *at: Expr | int) -> Expr: ...
    def __getitem__(self, at: Expr | int | Sequence[Expr | int]) -> Expr: ...

class TensorSlice:
    tensor: Tensor
    indices: Sequence[Expr | int]

def placeholder(shape: Sequence[Expr | int], dtype: str, name: str) -> Tensor: ...
def compute(shape: Sequence[Expr | int], value: Callable[..., Expr], name: str) -> Tensor: ...
def reduce_axis(dom: tuple[Expr | int, Expr | int], name: str) -> IterVar: ...
def sum(value: Expr, axis: IterVar | Sequence[IterVar]) -> Expr: ...
def create_prim_func(tensors: Sequence[Tensor]) -> PrimFunc: ...

comm_reducer: Any
