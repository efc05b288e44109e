"""Lowering: keep each `Let`'s value in a cell on the stack, which LLVM makes a register again.

TVM's code generator inlines and simplifies every named value that it meets. Along a chain of
polynomials, each of which uses its argument many times, that takes exponential time.
"""

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.cpu.memory import buffer
from tilewright.dsl.expr import (
    Expr,
    Load,
    Mutator,
    Stmt,
    Var,
    find,
    index,
    is_call,
    sequence,
    type_of,
)


def linearize(body: Stmt) -> Stmt:
    cells: list[Stmt] = []
    loads: dict[Var, Expr] = {}

    def new_cell(value: Expr) -> Load:
        cell = buffer([1], type_of(value), "cell", "local")
        cells.append(tirx.AllocBuffer(cell))
        return cell[index(0)]

    def assign(cell: Load, value: Expr) -> Stmt:
        return statement(tirx.BufferStore(cell.source, value, cell.indices))

    def statement(node: Stmt, _: Mutator | None = None) -> Stmt:
        before: list[Stmt] = []

        def bind(let: tirx.Let, mutator: Mutator) -> Expr:
            cell = new_cell(let.value)
            before.append(assign(cell, let.value))
            loads[let.var] = cell
            return mutator.mutate(let.body)

        def branch(call: Expr, mutator: Mutator) -> Expr:
            if not is_call(call, "if_then_else") or not find(call, tirx.Let):
                return mutator.default_mutate(call)
            (condition, *arms), cell = call.args, new_cell(call)
            before.append(
                tirx.IfThenElse(mutator.mutate(condition), *(assign(cell, a) for a in arms))
            )
            return cell

        callbacks = [(tirx.Let, bind), (ir.Call, branch), (tirx.Var, lambda v, _: loads.get(v, v))]
        node = tvm_ffi.structural_mutate(node, callbacks) if loads or find(node, tirx.Let) else node
        return sequence(*before, node)

    body = tvm_ffi.structural_mutate(
        body, ((tirx.BufferStore, tirx.Evaluate, tirx.Bind), statement)
    )
    return sequence(*cells, body)
