"""Lowering: turn the `Let`s inside expressions into statements ahead of them.

TVM's code generator simplifies the value of every `Let` that it meets. For one inside another's
value that happens repeatedly, which takes quadratic time and can fail.
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.cpu.memory import buffer
from tilewright.dsl.expr import Expr, Stmt, called, find, index, type_of


def linearize(body: Stmt) -> Stmt:
    cells: list[Stmt] = []

    def statement(node: Stmt, _: Any = None) -> Stmt:
        before: list[Stmt] = []

        def bind(let: Expr, mutator: Any) -> Expr:
            before.append(tirx.Bind(let.var, mutator.mutate(let.value)))
            return mutator.mutate(let.body)

        def branch(call: Expr, mutator: Any) -> Expr:
            if called(call) != "if_then_else" or not find(call, tirx.Let):
                return mutator.default_mutate(call)
            condition, *values = call.args
            cell = buffer([1], type_of(call), "choice", "local")
            cells.append(tirx.AllocBuffer(cell))
            arms = [statement(tirx.BufferStore(cell, value, [index(0)])) for value in values]
            before.append(tirx.IfThenElse(mutator.mutate(condition), *arms))
            return cell[index(0)]

        node = tvm_ffi.structural_mutate(node, [(tirx.Let, bind), (ir.Call, branch)])
        return tirx.stmt_seq(*before, node)

    body = tvm_ffi.structural_mutate(
        body, ((tirx.BufferStore, tirx.Evaluate, tirx.Bind), statement)
    )
    return tirx.stmt_seq(*cells, body)
