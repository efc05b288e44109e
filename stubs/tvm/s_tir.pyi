from collections.abc import Sequence
from typing import Any

from tvm.ir import Expr
from tvm.tirx import Buffer, IterVar, Region, Stmt

class SBlock(Stmt):
    iter_vars: Sequence[IterVar]
    name_hint: str
    body: Stmt
    init: Stmt | None
    alloc_buffers: Sequence[Buffer]
    reads: Sequence[Region]
    writes: Sequence[Region]
    def __init__(
        self,
        iter_vars: Sequence[IterVar],
        reads: Sequence[Region],
        writes: Sequence[Region],
        name_hint: str,
        body: Stmt,
        init: Stmt | None = ...,
        alloc_buffers: Sequence[Buffer] = ...,
    ) -> None: ...

class SBlockRealize(Stmt):
    iter_values: Sequence[Expr]
    predicate: Expr
    block: SBlock
    def __init__(self, values: Sequence[Expr], predicate: Expr | bool, block: SBlock) -> None: ...

class ScheduleError(RuntimeError): ...

def __getattr__(name: str) -> Any: ...
