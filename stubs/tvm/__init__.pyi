"""The part of TVM that Tilewright uses, typed for mypy. TVM ships no types.

They are stricter than TVM in one way: a `te.Tensor` is no `Expr`, although TVM derives it from one.
The modules that only build and run code are left untyped.
"""

from collections.abc import Mapping
from typing import Any

from tvm.tirx import PrimFunc

class DataType(str):
    itemsize: int
    lanes: int
    bits: int

class IRModule:
    def __init__(self, functions: Mapping[str, PrimFunc]) -> None: ...
    def __getitem__(self, name: str) -> PrimFunc: ...

def __getattr__(name: str) -> Any: ...
