"""Lowering: replace operations and transcendentals by what the target does best."""

from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.cpu import math
from tilewright.dsl.cpu.intrinsics import avx2, avx512, avx512_math  # noqa: F401 - they register
from tilewright.dsl.cpu.intrinsics.operation import LLVM_HELPERS, OPERATIONS, join, part
from tilewright.dsl.expr import (
    TRANSCENDENTALS,
    Expr,
    Mutator,
    Stmt,
    called,
    cast,
    lanes_of,
    let,
    type_of,
)
from tilewright.dsl.expr.extremes import extern_name
from tilewright.targets.target import Target

_POLYNOMIALS = {name: getattr(math, name) for name in TRANSCENDENTALS}


def _named(values: list[Expr], body: Callable[..., Expr]) -> Expr:
    if not values:
        return body()
    return let(values[0], lambda x: _named(values[1:], lambda *rest: body(x, *rest)))


def _from_libm(name: str, x: Expr) -> Expr:
    lanes = range(lanes_of(x))
    return join([tirx.call_pure_extern("float64", name, part(x, lane, 1)) for lane in lanes])


def _hide_mask(store: ir.Call, positive: Expr) -> Expr:
    """LLVM 22 turns an AVX-512 store that narrows, under a constant mask of one lane, into a
    scalar store of the *wide* element, which overruns. So it is not told that the mask is constant.
    """
    *operands, mask = store.args
    lanes = lanes_of(mask)
    numbers = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes)
    always = tirx.NE(numbers, tirx.Broadcast(-cast(positive, "int32"), lanes))
    return tirx.op.masked_store(*operands, tirx.And(mask, always))


def select_instructions(body: Stmt, target: Target, positive: Expr) -> Stmt:
    """`positive` is any value above zero that is known only at run time."""
    helpers: dict[str, str] = {}

    def visit(call: ir.Call, mutator: Mutator) -> Expr:
        call = mutator.default_mutate(call)
        name = called(call) or ""
        if name in _POLYNOMIALS:
            if type_of(call).startswith("float64"):
                return let(call.args[0], lambda x: _from_libm(name, x))
            return let(call.args[0], lambda x: mutator.mutate(_POLYNOMIALS[name](x)))
        if name == "masked_store" and "avx512f" in target.features:
            return _hide_mask(call, positive) if call.args[1].ty.dtype.bits < 32 else call
        if name in ("call_extern", "call_pure_extern"):
            name, operands = extern_name(call), list(call.args[1:])
            if name in OPERATIONS:
                lower = OPERATIONS[name].lower
                return _named(operands, lambda *xs: mutator.mutate(lower(target, *xs)))
            if name in LLVM_HELPERS:
                helpers[name] = LLVM_HELPERS[name]
        return call

    body = tvm_ffi.structural_mutate(body, (ir.Call, visit))
    for source in helpers.values():
        body = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(source), body)
    return body
