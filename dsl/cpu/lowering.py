"""From a scheduled region to a function for LLVM, with the signature of a `ParallelRegion`."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from tilewright.dsl.cpu.edges import shared_loop, trim
from tilewright.dsl.cpu.instructions import select_instructions
from tilewright.dsl.cpu.linearize import linearize
from tilewright.dsl.cpu.memory import Buffer, Memory, buffer
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.regions import Code, Loop, plans_in
from tilewright.dsl.cpu.storage import Storage
from tilewright.dsl.cpu.vectorize import vectorize
from tilewright.dsl.cpu.windows import attach
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Mutator,
    Stmt,
    Var,
    constant_of,
    find,
    index,
    sequence,
    size_variables,
)
from tilewright.problems.places import PER_THREAD, SHARED
from tilewright.targets.target import Target


class LoweredRegion:
    """Without a plan, the region does nothing."""

    def __init__(self, region: Plan | Loop | None, memory: Memory, target: Target) -> None:
        self._part, self._parts = tirx.Var("part", INDEX), tirx.Var("parts", INDEX)
        self.storage = Storage(memory)
        self.threads = 1
        self._body: Stmt = tirx.Evaluate(0)
        if region is not None:
            body, tasks = trimmed(region, self.storage, self._part, self._parts)
            self.threads = min(region.threads, tasks or region.threads)
            intrinsics = [i for plan in plans_in(region) for i in plan.intrinsics]
            enter = [enter() for enter in dict.fromkeys(i.enter for i in intrinsics) if enter]
            leave = [leave() for leave in dict.fromkeys(i.leave for i in intrinsics) if leave]
            body = sequence(*enter, vectorize(body, target.lanes), *leave)
            self._body = linearize(select_instructions(body, target, self._parts))
        offsets = [index(at.offset) for at in self.storage.places.values() if at]
        self._symbols = {var: var.name for var in size_variables([self._body, *offsets])}

    @property
    def bases(self) -> list[str]:
        """The arguments and kinds of scratch memory that it touches."""
        return [*(at.base for at in self.storage.places.values() if at), *self._symbols.values()]

    def function(self, symbol: str, arguments: Sequence[str]) -> tirx.PrimFunc:
        table, shared, own = (_pointer(name) for name in ("arguments", "shared", "own"))
        addresses = buffer([len(arguments) + 1], "uint64", "addresses")
        pointers = {n: tirx.reinterpret("handle", addresses[i]) for i, n in enumerate(arguments)}
        pointers |= {SHARED: shared, PER_THREAD: own}
        prologue = [_view(addresses, table, 0)]
        for var, name in self._symbols.items():
            cell = buffer([1], INDEX, name)
            prologue += [_view(cell, pointers[name], 0), tirx.Bind(var, cell[0])]
        for held, at in self.storage.places.items():
            prologue.append(
                _view(held, pointers[at.base], at.offset) if at else tirx.AllocBuffer(held)
            )
        parameters = [table, shared, own, self._part, self._parts]
        function = tirx.PrimFunc(parameters, sequence(*prologue, self._body))
        return function.with_attr({"global_symbol": symbol, "tirx.noalias": True})


def trimmed(
    step: Plan | Loop | Code, storage: Storage, part: Expr, parts: Expr
) -> tuple[Stmt, int | None]:
    """The code of one part, and how many tasks there are, if that is a constant."""
    if isinstance(step, Code):
        return storage.adopted(step.body), 1
    if isinstance(step, Plan):
        return trim(storage.flatten(_plain_loops(step), step.stages.in_order), step, part, parts)
    values = (tirx.Bind(var, storage.flatten(v)) for var, v in step.values.items())
    body = sequence(*(trimmed(inner, storage, index(0), index(1))[0] for inner in step.body))
    if step.where is not None:
        body = tirx.IfThenElse(step.where, body, None)
    extent = storage.flatten(index(step.extent))
    return shared_loop(step.var, extent, sequence(*values, body), part, parts), constant_of(extent)


def _plain_loops(plan: Plan) -> Stmt:
    """Loops without blocks, each buffer shrunk to what one step of its enclosing loop needs."""

    def keep(loop: tirx.For) -> Stmt:  # an annotation saves a loop of one step from removal
        marks = {"axis": 1} if loop.loop_var in plan.axis_of else None
        body = sequence(*plan.prologues.get(loop.loop_var, []), loop.body)
        if loop.loop_var in plan.conditions:
            body = tirx.IfThenElse(plan.conditions[loop.loop_var], body, None)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, None, marks)

    module = plan.module
    for step in (
        s_tir.transform.PlanAndUpdateBufferAllocationLocation,
        s_tir.transform.ConvertBlocksToOpaque,
        s_tir.transform.CompactBufferAllocation,
        s_tir.transform.LowerMatchBuffer,
    ):
        module = step()(module)
    function = module["main"]
    marked = function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, keep)))
    body = s_tir.transform.LowerOpaqueBlock()(tvm.IRModule({"main": marked}))["main"].body
    body = attach(body, plan.stages, plan.placements)
    single = {loop.loop_var for loop in find(body, tirx.For) if constant_of(loop.extent) == 1}

    def zero(var: Var, _: Mutator) -> Expr:
        return index(0) if var in single else var

    def inside(loop: tirx.For, mutator: Mutator) -> Stmt:
        body = mutator.mutate(loop.body)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

    return tvm_ffi.structural_mutate(body, [(tirx.For, inside), (tirx.Var, zero)])


def _pointer(name: str) -> Var:
    return tirx.Var(name, ir.PointerType(ir.PrimType("uint8")))


def _view(held: Buffer, base: Expr, offset: int) -> Stmt:
    address = tirx.handle_add_byte_offset(base, index(offset))
    typed = ir.Call("tirx.reinterpret", [address], ret_ty=tirx.buffer_data_pointer_type(held))
    return tirx.DeclBuffer(held, data=typed)
