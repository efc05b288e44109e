"""Computing a declaration's expressions in a grid, from and into device memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import ir, sym, tirx
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.cuda import ptx, storage
from tilewright.dsl.cuda.grid import GlobalTensor, Grid
from tilewright.dsl.cuda.ir import cast, let, type_of
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    as_read,
    called,
    constant_of,
    find,
    index,
    substitute,
    variables,
)
from tilewright.dsl.expr.extremes import extreme_of, maximum
from tilewright.problems.tensor import TensorSpec

Known = Mapping[Expr, Expr]
"""Values for variables, and for any other node that need not be computed."""

VECTOR_BITS = 128
LOG2_E = math.log2(math.e)


def offset_of(spec: TensorSpec, at: Sequence[Expr]) -> Expr:
    return index(spec.layout.offset(at))


def is_contiguous(spec: TensorSpec, at: Sequence[Expr], var: Var, lanes: int) -> bool:
    """Whether `lanes` steps of a variable, from any multiple of that, cover an aligned vector."""
    if lanes == 1 or spec.type.bits == 64 or lanes * spec.type.bits < 8:
        return False
    analyzer, vector, lane = sym.Analyzer(), tirx.Var("vector", INDEX), tirx.Var("lane", INDEX)
    analyzer.bind(lane, ir.Range(index(0), index(lanes)))
    offset = offset_of(spec, at)
    start = analyzer.simplify(substitute(offset, {var: vector * lanes}))
    moved = analyzer.simplify(substitute(offset, {var: vector * lanes + lane}) - start - lane)
    steps = analyzer.modular_set(start)
    return constant_of(moved) == 0 and steps.coeff % lanes == 0 and steps.base % lanes == 0


class Evaluator:
    """Reads arguments by name, and computed tensors from where they were stored.

    Indices are narrowed to `index_type`, as 64-bit arithmetic takes several instructions.
    """

    def __init__(
        self, grid: Grid, place: Callable[[Tensor], GlobalTensor], index_type: str
    ) -> None:
        self.grid, self.index_type, self.place = grid, index_type, place
        self._vector_reads: dict[tuple[Expr, Var, int], list[Expr]] = {}

    def __call__(self, node: Expr, known: Known) -> Expr:
        if node in known:
            return cast(self._type(node), known[node])
        if isinstance(node, tirx.IntImm):
            return tirx.const(node.value, self._type(node))
        if isinstance(node, tirx.FloatImm | tirx.Var):  # An unknown variable is the grid's own.
            return cast(self._type(node), node)
        if isinstance(node, tirx.Cast):
            return cast(self._type(node), self(node.value, known))
        if isinstance(node, tirx.Let):
            value, name = self(node.value, known), tirx.Var("x", self._type(node.var))
            return tirx.Let(name, value, self(node.body, {**known, node.var: name}))
        if isinstance(node, tirx.Select):
            parts = node.condition, node.true_value, node.false_value
            return tirx.Select(*(self(part, known) for part in parts))
        if isinstance(node, tirx.Not):
            return tirx.Not(self(node.a, known))
        if isinstance(node, ir.Call):
            return self._call(node, known)
        return self._binary(node, known)

    def lanes(self, node: Expr, known: Known, var: Var, count: int) -> list[dict[Expr, Expr]]:
        """`known` for each of `count` steps of a variable from its value there, a multiple of
        `count`, with those of the expression's reads that form vectors loaded as such."""
        each = [{**known, var: known[var] + lane} for lane in range(count)]
        for read in self.vector_reads(node, known, var, count):
            tensor, at = read.args[0], list(read.args[1:])
            place = self.place(tensor)
            values = self._load(place, self(offset_of(place.spec, at), known), count)
            for lane, value in zip(each, values, strict=True):
                lane[read] = value
        return each

    def vector_reads(self, node: Expr, known: Known, var: Var, count: int) -> list[Expr]:
        if (node, var, count) not in self._vector_reads:
            calls = find(node, ir.Call)
            branches = (call for call in calls if called(call) == "if_then_else")
            guarded = {call for branch in branches for call in find(branch, ir.Call)}
            self._vector_reads[node, var, count] = [
                call
                for call in dict.fromkeys(calls)
                if call not in guarded and call not in known and (read := as_read(call))
                if var in (used := variables(call)) and used <= known.keys()
                if is_contiguous(self.place(read[0]).spec, read[1], var, count)
            ]
        return self._vector_reads[node, var, count]

    def store(self, place: GlobalTensor, offset: Expr, values: Sequence[Expr]) -> None:
        """Round and write one element, or an aligned vector of them."""
        type, grid = place.spec.type, self.grid
        words, bits = storage.pack(type, values), len(values) * type.bits
        if len(values) == 1 or bits <= 32:
            carrier = storage.carrier(type) if len(values) == 1 else f"uint{bits}"
            view = self._view(place, carrier, len(values))
            builder.buffer_store(view, cast(carrier, words[0]), [offset // len(values)])
            return
        for first in range(0, len(words), 4):
            at = grid.address(place, offset + first * 32 // type.bits, storage.carrier(type))
            ptx.store("global", at, words[first : first + 4])

    def _load(self, place: GlobalTensor, offset: Expr, count: int) -> list[Expr]:
        type, bits = place.spec.type, count * place.spec.type.bits
        if bits <= 64:  # As plain loads, which the compiler may merge and move.
            loaded = let(self._view(place, f"uint{bits}", count)[offset // count])
            words = [loaded, loaded >> cast("uint64", 32)] if bits == 64 else [loaded]
        else:
            words, offset = [], let(offset // 2 if type.bits == 4 else offset)
            for first in range(0, bits, VECTOR_BITS):
                at = offset + first // max(8, type.bits)
                words += ptx.load("global", self.grid.address(place, at, storage.carrier(type)), 4)
        return storage.unpack(type, words, count)

    def _view(self, place: GlobalTensor, type: str, count: int) -> Any:
        if count > 1:
            self.grid.aligned.add(place.base)
        return self.grid.view(place, type)

    def _type(self, node: Expr) -> str:
        return self.index_type if type_of(node) == INDEX else type_of(node)

    def _call(self, node: Expr, known: Known) -> Expr:
        if extreme := extreme_of(node):
            a, b = (self(argument, known) for argument in node.args[1:])
            return _keeping_nan(extreme is maximum, a, b)
        if not (read := as_read(node)):
            arguments = [self(argument, known) for argument in node.args]
            if called(node) == "log1p":  # TVM has no CUDA rule for it
                name = "log1pf" if type_of(node) == "float32" else "log1p"
                return tirx.call_pure_extern(type_of(node), name, *arguments)
            return tirx.call_intrin(self._type(node), node.op.name, *arguments)
        place = self.place(read[0])
        type, offset = place.spec.type, self(offset_of(place.spec, read[1]), known)
        view = self.grid.view(place, storage.carrier(type))
        if type.bits == 4:
            return storage.decode(type, view[offset // 2], offset % 2)
        return cast(self._type(node), storage.decode(type, view[offset]))

    def _binary(self, node: Expr, known: Known) -> Expr:
        a, single = self(node.a, known), type_of(node) == "float32"
        if single and isinstance(node, tirx.Div) and (power := _sigmoid_power(node.b)) is not None:
            # A gate's own rounding hides that of scaling the power; a bare sigmoid's does not.
            x = self(power, known)
            e = tirx.exp(x) if isinstance(a, tirx.FloatImm) else ptx.exp2(x * LOG2_E)
            return a * ptx.reciprocal(e + 1.0)
        b = self(node.b, known)
        if isinstance(node, tirx.Min | tirx.Max) and type_of(node).startswith("float"):
            return _extreme(isinstance(node, tirx.Max), a, b)
        return type(node)(a, b)


def _sigmoid_power(divisor: Expr) -> Expr | None:
    """The x of `1 + exp(x)`."""
    if isinstance(divisor, tirx.Add):
        for one, other in ((divisor.a, divisor.b), (divisor.b, divisor.a)):
            if isinstance(one, tirx.FloatImm) and one.value == 1 and called(other) == "exp":
                return other.args[0]
    return None


def _keeping_nan(greatest: bool, a: Expr, b: Expr) -> Expr:
    name = "max" if greatest else "min"
    if type_of(a) == "float32":
        return ptx.value("float32", f"{name}.NaN.f32 %0, %1, %2", a, b)
    either = "setp.nan.f64 p, %1, %2; selp.f64 %0, 0d7FF8000000000000, r, p;"
    return ptx.value(
        "float64", f"{{.reg .pred p; .reg .f64 r; {name}.f64 r, %1, %2; {either}}}", a, b
    )


def _extreme(greatest: bool, a: Expr, b: Expr) -> Expr:
    """`Max` or `Min` as declarations mean them: the second operand where either is NaN."""
    type = type_of(a)
    if type == "float32" and isinstance(a, tirx.FloatImm):
        return _keeping_nan(greatest, a, b)
    size, test = type[-2:], "gt" if greatest else "lt"
    text = f"{{.reg .pred p; setp.{test}.f{size} p, %1, %2; selp.f{size} %0, %1, %2, p;}}"
    return ptx.value(type, text, a, b)
