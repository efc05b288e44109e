"""Compiling AVX-512 kernels for an AVX2 host, so that their schedules are tested on any x86 CPU.

LLVM splits wide vectors by itself. Only its x86 intrinsics need a definition, written here from
Intel's instruction reference. So this tests all but LLVM's own choice of instructions.
"""

import re
import tempfile
from pathlib import Path

import tvm

F, I = "<16 x float>", "<16 x i32>"  # noqa: E741


def _shuffle(type, first, second, lanes):
    lanes = [f"i32 {lane}" for lane in lanes]
    return (
        f"shufflevector {type} {first}, {type} {second}, <{len(lanes)} x i32> <{', '.join(lanes)}>"
    )


def _dot(codes, bits, extend_left, start, lanes=16):
    wide, depth, sums = f"<{codes} x i32>", codes // lanes, f"<{lanes} x i32>"
    yield f"%a = {extend_left} <{codes} x i{bits}> %left to {wide}"
    yield f"%b = sext <{codes} x i{bits}> %right to {wide}"
    yield f"%products = mul {wide} %a, %b"
    for i in range(depth):
        yield f"%part{i} = {_shuffle(wide, '%products', 'poison', range(i, codes, depth))}"
        yield f"%sum{i} = add {sums} {f'%sum{i - 1}' if i else start}, %part{i}"
    yield f"ret {sums} %sum{depth - 1}"


def _flushed(name, bits):
    """Denormals become zeros of the same sign."""
    yield f"%{name}.exponent = and {I} {bits}, splat (i32 2139095040)"
    yield f"%{name}.tiny = icmp eq {I} %{name}.exponent, zeroinitializer"
    yield f"%{name}.sign = and {I} {bits}, splat (i32 -2147483648)"
    yield f"%{name}.bits = select <16 x i1> %{name}.tiny, {I} %{name}.sign, {I} {bits}"
    yield f"%{name} = bitcast {I} %{name}.bits to {F}"


def _dot_bf16():
    for side in ("left", "right"):
        yield f"%{side}.words = bitcast <32 x i16> %{side} to {I}"
        yield f"%{side}.high = and {I} %{side}.words, splat (i32 -65536)"
        yield f"%{side}.low = shl {I} %{side}.words, splat (i32 16)"
        yield from _flushed(f"{side}1", f"%{side}.high")
        yield from _flushed(f"{side}0", f"%{side}.low")
    yield f"%odd = call {F} @llvm.fma.v16f32({F} %left1, {F} %right1, {F} %total)"
    yield f"%even = call {F} @llvm.fma.v16f32({F} %left0, {F} %right0, {F} %odd)"
    yield f"ret {F} %even"


def _to_bf16(x):
    yield f"%{x}.raw = bitcast {F} %{x} to {I}"
    yield from _flushed(f"{x}.normal", f"%{x}.raw")
    yield f"%{x}.top = lshr {I} %{x}.normal.bits, splat (i32 16)"
    yield f"%{x}.odd = and {I} %{x}.top, splat (i32 1)"
    yield f"%{x}.half = add {I} %{x}.odd, splat (i32 32767)"
    yield f"%{x}.carried = add {I} %{x}.normal.bits, %{x}.half"
    yield f"%{x}.rounded = lshr {I} %{x}.carried, splat (i32 16)"
    yield f"%{x}.quiet = or {I} %{x}.top, splat (i32 64)"
    yield f"%{x}.nan = fcmp uno {F} %{x}, %{x}"
    yield f"%{x}.code = select <16 x i1> %{x}.nan, {I} %{x}.quiet, {I} %{x}.rounded"
    yield f"%{x}.short = trunc {I} %{x}.code to <16 x i16>"


def _narrow_one():
    yield from _to_bf16("x")
    yield "ret <16 x i16> %x.short"


def _narrow_two():
    yield from (*_to_bf16("low"), *_to_bf16("high"))
    yield f"%both = {_shuffle('<16 x i16>', '%low.short', '%high.short', range(32))}"
    yield "ret <32 x i16> %both"


def _widen_halves():
    yield "%halves = bitcast <16 x i16> %bits to <16 x half>"
    yield f"%out = fpext <16 x half> %halves to {F}"
    yield f"ret {F} %out"


def _round():
    for at in (0, 8):
        yield f"%half{at} = {_shuffle(F, '%x', 'poison', range(at, at + 8))}"
        yield f"%whole{at} = call <8 x i32> @llvm.x86.avx.cvt.ps2dq.256(<8 x float> %half{at})"
    yield f"%out = {_shuffle('<8 x i32>', '%whole0', '%whole8', range(16))}"
    yield f"ret {I} %out"


def _scale():
    """x * 2^floor(n), rounded once. An infinite n overrides a NaN in x."""
    yield f"%floor = call {F} @llvm.floor.v16f32({F} %n)"
    yield f"%least = call {F} @llvm.maxnum.v16f32({F} %floor, {F} splat (float -512.0))"
    yield f"%clamped = call {F} @llvm.minnum.v16f32({F} %least, {F} splat (float 512.0))"
    yield f"%whole = fptosi {F} %clamped to <16 x i64>"
    yield "%biased = add <16 x i64> %whole, splat (i64 1023)"
    yield "%shifted = shl <16 x i64> %biased, splat (i64 52)"
    yield "%power = bitcast <16 x i64> %shifted to <16 x double>"
    yield f"%wide = fpext {F} %x to <16 x double>"
    yield "%product = fmul <16 x double> %wide, %power"
    yield f"%scaled = fptrunc <16 x double> %product to {F}"
    yield f"%x.nan = fcmp uno {F} %x, %x"
    yield f"%infinite = call <16 x i1> @llvm.is.fpclass.v16f32({F} %n, i32 516)"
    yield "%overrides = and <16 x i1> %x.nan, %infinite"
    yield f"%limit = call {F} @llvm.maxnum.v16f32({F} %n, {F} zeroinitializer)"
    yield f"%number = select <16 x i1> %overrides, {F} %limit, {F} %scaled"
    yield f"%n.nan = fcmp uno {F} %n, %n"
    yield f"%out = select <16 x i1> %n.nan, {F} %n, {F} %number"
    yield f"ret {F} %out"


def _permute(lanes, element, index):
    indices, result = f"<{lanes} x {index}>", f"<{lanes} x {element}>"
    yield f"%places = and {indices} %indices, splat ({index} 31)"
    for i in range(lanes):
        yield f"%at{i} = extractelement {indices} %places, i32 {i}"
        yield f"%entry{i} = extractelement <32 x {element}> %table, {index} %at{i}"
        before = f"%out{i - 1}" if i else "poison"
        yield f"%out{i} = insertelement {result} {before}, {element} %entry{i}, i32 {i}"
    yield f"ret {result} %out{lanes - 1}"


_DEFINITIONS = {
    "avx512.vpdpbusd.256": (
        "<8 x i32>",
        "<8 x i32> %total, <32 x i8> %left, <32 x i8> %right",
        [*_dot(32, 8, "zext", "%total", lanes=8)],
    ),
    "avx512.vpdpbusd.512": (
        I,
        f"{I} %total, <64 x i8> %left, <64 x i8> %right",
        [*_dot(64, 8, "zext", "%total")],
    ),
    "avx512.pmaddw.d.512": (
        I,
        "<32 x i16> %left, <32 x i16> %right",
        [*_dot(32, 16, "sext", "zeroinitializer")],
    ),
    "avx512bf16.dpbf16ps.512": (
        F,
        f"{F} %total, <32 x i16> %left, <32 x i16> %right",
        [*_dot_bf16()],
    ),
    "avx512bf16.cvtneps2bf16.512": ("<16 x i16>", f"{F} %x", [*_narrow_one()]),
    "avx512bf16.cvtne2ps2bf16.512": ("<32 x i16>", f"{F} %high, {F} %low", [*_narrow_two()]),
    # No schedule asks for this one: TVM's x86 code generator puts it in place of a cast.
    "avx512.mask.vcvtph2ps.512": (
        F,
        f"<16 x i16> %bits, {F} %unused, i16 %all, i32 %mode",
        [*_widen_halves()],
    ),
    "avx512.mask.cvtps2dq.512": (I, f"{F} %x, {I} %unused, i16 %all, i32 %mode", [*_round()]),
    "avx512.mask.scalef.ps.512": (
        F,
        f"{F} %x, {F} %n, {F} %unused, i16 %all, i32 %mode",
        [*_scale()],
    ),
    "avx512.permvar.hi.512": (
        "<32 x i16>",
        "<32 x i16> %table, <32 x i16> %indices",
        [*_permute(32, "i16", "i16")],
    ),
    "avx512.vpermi2var.ps.512": (
        F,
        f"{F} %low, {I} %indices, {F} %high",
        [f"%table = {_shuffle(F, '%low', '%high', range(32))}", *_permute(16, "float", "i32")],
    ),
}


def for_avx2(module):
    """The same LLVM module, needing no AVX-512 or AVX-VNNI. Tile instructions stay."""
    text = re.sub(r"\+avx(512\w+|vnni)", "+avx2", str(module.inspect_source("ll")))
    text = re.sub(r"bfloat 0xR(\w+)", r"i16 u0x\1", text).replace("bfloat", "i16")
    text = re.sub(r"^declare .*@llvm\.x86\.avx512.*$", "", text, flags=re.MULTILINE)
    processor = re.search(r'"target-cpu"="[^"]*" "target-features"="[^"]*"', text)[0]
    for name in set(re.findall(r"@llvm\.x86\.(avx512[\w.]+)", text)):
        result, parameters, body = _DEFINITIONS[name]
        text = text.replace(f"@llvm.x86.{name}(", f"@{name}(")
        head = f"define internal {result} @{name}({parameters}) {processor} {{"
        text = "\n".join([text, head, *body, "}"])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.ll")).write_text(text)
        return tvm.runtime.load_module(str(path))
