"""Single PTX instructions as TIRx calls. Operands are written %0, %1, ..., results first."""

import zlib
from collections.abc import Sequence

from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.expr import Expr
from tilewright.dsl.gpu.statements import Registers, as_operand

_OPERANDS = {
    "float32": ("float", "f"),
    "float64": ("double", "d"),
    "uint16": ("unsigned short", "h"),
    "int32": ("int", "r"),
    "uint32": ("unsigned", "r"),
    "int64": ("long long", "l"),
    "uint64": ("unsigned long long", "l"),
    "pointer": ("const void*", "l"),
}


def run(
    text: str, *inputs: Expr, writes: Sequence[Expr] = (), updates: Sequence[Expr] = ()
) -> None:
    """Issue PTX that has side effects, and so stays in order, as `asm volatile` does.

    The text names its operands %0, %1, ...: first those that it `writes`, then those that it
    `updates`, which are all elements of `Registers`, and then the `inputs`.
    """
    results = [("=", each) for each in writes] + [("+", each) for each in updates]
    operands = [*results, *(("", as_operand(each)) for each in inputs)]
    parameters, constraints = _declare([(mode, _type(each)) for mode, each in operands])
    outs, ins = ", ".join(constraints[: len(results)]), ", ".join(constraints[len(results) :])
    body = f'asm volatile("{_ended(text)}" : {outs} : {ins} : "memory");'
    builder.evaluate(_call("void", parameters, body, [each for _, each in operands]))


def value(type: str, text: str, *inputs: Expr) -> Expr:
    """The result, of that type, of PTX without side effects. It is %0, and inputs are %1 onward."""
    inputs = tuple(map(as_operand, inputs))
    parameters, constraints = _declare([("", _type(each)) for each in inputs])
    c_type, letter = _OPERANDS[type]
    body = (
        f'{c_type} r; asm("{_ended(text)}" : "={letter}"(r) : {", ".join(constraints)}); return r;'
    )
    return _call(type, parameters, body, inputs)


def group(first: int, count: int) -> str:
    """A braced list of consecutive operands."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _type(operand: Expr) -> str:
    return "int32" if isinstance(operand, int) else str(getattr(operand.ty, "dtype", "pointer"))


def _ended(text: str) -> str:
    return text if not text or text.startswith("{") else f"{text};"


def _declare(operands: Sequence[tuple[str, str]]) -> tuple[list[str], list[str]]:
    parameters, constraints = [], []
    for i, (mode, type) in enumerate(operands):
        c_type, letter = _OPERANDS[type]
        c_type = f"{type}_t" if mode and "int64" in type else c_type  # A reference takes no alias.
        parameters.append(f"{c_type}{'&' if mode else ''} x{i}")
        constraints.append(f'"{mode}{letter}"(x{i})')
    return parameters, constraints


def _call(type: str, parameters: Sequence[str], body: str, arguments: Sequence[Expr]) -> Expr:
    rest = f"({', '.join(parameters)}) {{ {body} }}\n"
    name = f"ptx_{zlib.crc32(rest.encode()):08x}"
    c_type = _OPERANDS[type][0] if type != "void" else type
    source = f"__forceinline__ __device__ {c_type} {name}{rest}"
    return cuda_func_call(name, *arguments, source_code=source, return_type=type)


def elected() -> Expr:
    """True in one lane of a warp, always the same."""
    flag = Registers(1, "int32")
    run("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}", writes=[flag[0]])
    return flag[0] != 0


def sync_warp() -> None:
    run("bar.warp.sync -1")
