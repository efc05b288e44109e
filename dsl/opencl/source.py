"""Grids as OpenCL C 1.2, through TVM's code generator."""

import struct
from collections.abc import Sequence
from pathlib import Path

import tvm
import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.expr import Expr, Mutator, called, type_of
from tilewright.dsl.expr.extremes import extern_name
from tilewright.dsl.gpu.program import lowered, printed
from tilewright.dsl.opencl.builtins import bits_as, value
from tilewright.dsl.opencl.grid import Grid

_IN_C = {"log1pf": "log1p", "sinf": "sin", "cosf": "cos", "powf": "pow", "copysignf": "copysign"}


def source_of(grids: Sequence[Grid]) -> str:
    prelude = Path(__file__).with_name("prelude.h").read_text()
    definitions = dict.fromkeys(text for grid in grids for text in grid.definitions.values())
    return "\n".join([prelude, *definitions, *map(_kernel, grids)])


def _kernel(grid: Grid) -> str:
    """A buffer cannot be passed with an offset, so each pointer is followed by its own."""
    target = tvm.target.Target("opencl")
    function = grid.function
    function = function.with_body(tvm_ffi.structural_mutate(function.body, (tirx.Let, _opaque)))
    function = lowered({grid.name: function}, target)[grid.name]
    pointers = list(function.params)[: len(grid.pointers)]
    pairs = [(pointer, tirx.Var("offset", "int64")) for pointer in pointers]
    start = [("tw_advance", *pair) for pair in pairs]
    start += [("tw_declare_shared", grid.shared_bytes)] * bool(grid.shared_bytes)
    body = tvm_ffi.structural_mutate(function.body, (_RESPELLED, _respelled))
    body = tirx.stmt_seq(*(tirx.Evaluate(tirx.call_extern("void", *each)) for each in start), body)
    parameters = [*(x for pair in pairs for x in pair), *list(function.params)[len(pairs) :]]
    function = tirx.PrimFunc(parameters, body, attrs=function.attrs)
    sizes = f"reqd_work_group_size({grid.threads}, 1, 1)"
    sizes += f", intel_reqd_sub_group_size({grid.warp_size})" * (grid.warp_size > 1)
    text = printed(tvm.IRModule({grid.name: function}), target)
    return text.replace("__kernel ", f"__kernel __attribute__(({sizes})) ")


_RESPELLED = (tirx.Select, tirx.FloatImm, tirx.Min, tirx.Max, ir.Call)


def _opaque(node: tirx.Let, mutator: Mutator) -> Expr:
    """TVM's analyzer fails when it meets a float's `Let` twice, unless that may have effects."""
    x, body = mutator.mutate(node.value), mutator.mutate(node.body)
    is_float = type_of(x).startswith("float")
    return tirx.Let(node.var, tirx.call_extern(type_of(x), "tw_same", x) if is_float else x, body)


def _respelled(node: Expr, mutator: Mutator) -> Expr:
    """TVM prints floats with too few digits, `select` with operands that no overload takes, and
    `max` for floats, which is undefined at infinity."""
    node = mutator.default_mutate(node)
    if isinstance(node, tirx.FloatImm):
        real, bits, whole = (
            ("f", "I", "uint32") if type_of(node) == "float32" else ("d", "q", "int64")
        )
        if float(f"{node.value:e}") == node.value:
            return node
        (pattern,) = struct.unpack(bits, struct.pack(real, node.value))
        return bits_as(type_of(node), tirx.const(pattern, whole))
    if isinstance(node, tirx.Select):
        return value(type_of(node), "tw_select", node.condition, node.true_value, node.false_value)
    if isinstance(node, tirx.Min | tirx.Max) and type_of(node).startswith("float"):
        return value(type_of(node), f"f{type(node).__name__.lower()}", node.a, node.b)
    if called(node) == "reinterpret":
        return bits_as(type_of(node), node.args[0])
    if called(node) == "call_pure_extern" and extern_name(node) in _IN_C:
        return value(type_of(node), _IN_C[extern_name(node)], *node.args[1:])
    return node
