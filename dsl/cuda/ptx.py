"""Single PTX instructions as TIRx calls. Operands are written %0, %1, ..., results first."""

import zlib
from collections.abc import Sequence

from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.cuda.ir import WARP, Registers, cast, let, type_of
from tilewright.dsl.expr import Expr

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
    """An instruction that stays in order. `writes` and `updates` are elements of `Registers`."""
    results = [("=", each) for each in writes] + [("+", each) for each in updates]
    operands = [*results, *(("", each) for each in inputs)]
    parameters, constraints = _declare([(mode, type_of(each)) for mode, each in operands])
    outs, ins = ", ".join(constraints[: len(results)]), ", ".join(constraints[len(results) :])
    body = f'asm volatile("{_ended(text)}" : {outs} : {ins} : "memory");'
    builder.evaluate(_call("void", parameters, body, [each for _, each in operands]))


def value(type: str, text: str, *inputs: Expr) -> Expr:
    """An instruction without side effects, whose result is %0."""
    parameters, constraints = _declare([("", type_of(each)) for each in inputs])
    c_type, letter = _OPERANDS[type]
    body = (
        f'{c_type} r; asm("{_ended(text)}" : "={letter}"(r) : {", ".join(constraints)}); return r;'
    )
    return _call(type, parameters, body, inputs)


def group(first: int, count: int) -> str:
    """A braced list of consecutive operands."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _ended(text: str) -> str:
    return text if not text or text.startswith("{") else f"{text};"


def _declare(operands: Sequence[tuple[str, str]]) -> tuple[list[str], list[str]]:
    parameters, constraints = [], []
    for i, (mode, type) in enumerate(operands):
        c_type, letter = _OPERANDS[type]
        parameters.append(f"{c_type}{'&' if mode else ''} x{i}")
        constraints.append(f'"{mode}{letter}"(x{i})')
    return parameters, constraints


def _call(type: str, parameters: Sequence[str], body: str, arguments: Sequence[Expr]) -> Expr:
    rest = f"({', '.join(parameters)}) {{ {body} }}\n"
    name = f"ptx_{zlib.crc32(rest.encode()):08x}"
    c_type = _OPERANDS[type][0] if type != "void" else type
    source = f"__forceinline__ __device__ {c_type} {name}{rest}"
    return cuda_func_call(name, *arguments, source_code=source, return_type=type)


def special(name: str) -> Expr:
    """A special register, such as `cluster_ctarank`."""
    return let(value("int32", f"mov.u32 %0, %%{name}"))


def load(space: str, address: Expr, count: int, type: str = "uint32") -> Registers:
    """1, 2 or 4 words from an address in `global` or `shared` memory."""
    words = Registers(count, type)
    run(f"ld.{space}{_width(count)} {group(0, count)}, [%{count}]", address, writes=list(words))
    return words


def store(space: str, address: Expr, words: Sequence[Expr]) -> None:
    run(f"st.{space}{_width(len(words))} [%0], {group(1, len(words))}", address, *words)


def _width(words: int) -> str:
    return f".v{words}.b32" if words > 1 else ".b32"


def shuffle(x: Expr, lane: Expr, mode: str = "bfly") -> Expr:
    """`x` as another lane holds it: this one's number xor `lane`, or by `idx` that one."""
    result, where = Registers(1, type_of(x)), f"%2, {WARP - 1}, -1"
    text = f"shfl.sync.{mode}.b32 %0, %1, {where}"
    if type_of(x).endswith("64"):
        halves = "".join(f"shfl.sync.{mode}.b32 {h}, {h}, {where}; " for h in "ab")
        text = f"{{.reg .b32 a, b; mov.b64 {{a, b}}, %1; {halves}mov.b64 %0, {{a, b}};}}"
    run(text, x, lane, writes=[result[0]])
    return result[0]


def elected() -> Expr:
    """True in one lane of a warp, always the same."""
    flag = Registers(1, "int32")
    run("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}", writes=[flag[0]])
    return flag[0] != 0


def sync_warp() -> None:
    run("bar.warp.sync -1")


def sync_block() -> None:
    run("bar.sync 0")


def sync_cluster(relaxed: bool = False) -> None:
    """Every thread of the cluster takes part and, unless `relaxed`, sees what the others wrote."""
    run("barrier.cluster.arrive" + ".relaxed" * relaxed)
    run("barrier.cluster.wait")


def in_block(address: Expr, rank: Expr) -> Expr:
    """The same shared address in another block of the cluster."""
    return value("int32", "mapa.shared::cluster.u32 %0, %1, %2", address, cast("int32", rank))


def exp2(x: Expr) -> Expr:
    """To 2 ulp; results below 2^-126 are 0."""
    return value("float32", "ex2.approx.ftz.f32 %0, %1", x)


def reciprocal(x: Expr) -> Expr:
    """To 1 ulp; results below 2^-126 are 0."""
    return value("float32", "rcp.approx.ftz.f32 %0, %1", x)
