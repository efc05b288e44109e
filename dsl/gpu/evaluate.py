"""Computing a declaration's expressions in a grid, from and into device memory."""

import math
from collections.abc import Callable, Mapping, Sequence

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    all_of,
    as_read,
    called,
    cast,
    constant_of,
    find,
    guarded,
    index,
    map_reads,
    narrow_sizes,
    reads_in,
    substitute,
    type_of,
    variables,
)
from tilewright.dsl.expr.extremes import extreme_of, maximum
from tilewright.dsl.gpu.activations import gelu_argument, rough_erf, sigmoid_power
from tilewright.dsl.gpu.grid import GlobalTensor, Grid, carrier
from tilewright.dsl.gpu.statements import bind, when
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.problems.tensor import TensorSpec

Known = Mapping[Expr, Expr]
"""Values for variables, and for any other node that need not be computed."""

VECTOR_BITS = 128
LOG2_E = math.log2(math.e)
_FROM_LIBRARY = ("log1p", "sin", "cos", "pow")  # TVM has no CUDA rule, or an inaccurate one


def offset_of(spec: TensorSpec, at: Sequence[Expr]) -> Expr:
    with narrow_sizes(0):
        return index(spec.layout.offset(at))


def is_contiguous(spec: TensorSpec, at: Sequence[Expr], var: Var, lanes: int) -> bool:
    """Whether `lanes` steps of a variable, from any multiple of that, cover an aligned vector."""
    if lanes == 1 or spec.type.bits == 64 or lanes * spec.type.bits < 8:
        return False
    if any(var in variables(i) for i in at if reads_in(i)):
        return False
    at = map_reads(list(at), lambda tensor, _: tirx.Var("data", str(tensor.dtype)))
    analyzer, vector, lane = sym.Analyzer(), tirx.Var("vector", INDEX), tirx.Var("lane", INDEX)
    analyzer.bind(lane, ir.Range(index(0), index(lanes)))
    offset = offset_of(spec, at)
    start = analyzer.simplify(substitute(offset, {var: vector * lanes}))
    moved = analyzer.simplify(substitute(offset, {var: vector * lanes + lane}) - start - lane)
    steps = analyzer.modular_set(start)
    return constant_of(moved) == 0 and steps.coeff % lanes == 0 and steps.base % lanes == 0


class Evaluator:
    """`grid.evaluate(expression, known)` is a declared expression as one thread computes it.

    `known` maps each of its variables to a value. Reads of tensors become loads, with their layout
    and stored type. Indices have the `index_type`, which is 32 bits wide where all fit.
    """

    def __init__(
        self, grid: Grid, place: Callable[[Tensor | str], GlobalTensor], index_type: str
    ) -> None:
        self.grid, self.index_type, self.place = grid, index_type, place
        self._vectors: dict[tuple[Expr, Var, int], list[Expr]] = {}
        self._contiguous: dict[tuple[object, ...], bool] = {}

    def __call__(self, node: Expr, known: Known) -> Expr:
        if node in known:
            return cast(known[node], self._type(node))
        if isinstance(node, tirx.IntImm):
            return tirx.const(node.value, self._type(node))
        if isinstance(node, tirx.FloatImm | tirx.Var):  # An unknown variable is the grid's own.
            return cast(node, self._type(node))
        if isinstance(node, tirx.Cast):
            return cast(self(node.value, known), self._type(node))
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

    def with_scalars(self, node: Expr) -> Expr:
        """The expression, with what it reads at fixed indices loaded here, once.

        Seeds stay reads, since TVM takes minutes to simplify a hash of plain variables.
        """

        def loaded(tensor: Tensor, at: list[Expr]) -> Expr | None:
            stays = variables(at) or tensor.dtype == "uint64"
            return None if stays else bind(self(tensor(*at), {}))

        return map_reads(node, loaded)

    def lanes(
        self, node: Expr, known: Known, var: Var, count: int, nearby: bool = False
    ) -> list[dict[Expr, Expr]]:
        """Load as vectors what an expression reads at `count` steps of a variable.

        The variable's value in `known` must be a multiple of `count`. Returns a `known` for each
        step, with which to evaluate the expression. With `nearby`, loads whose offsets differ by
        constants share an address register.
        """
        each = [{**known, var: known[var] + lane} for lane in range(count)]
        for read in self._vector_reads(node, known, var, count):
            tensor, at = read.args[0], list(read.args[1:])
            place = self.place(tensor)
            values = self._load(place, self.offset(place, at, known), count, nearby=nearby)
            for lane, value in zip(each, values, strict=True):
                lane[read] = value
        return each

    def _vector_reads(self, node: Expr, known: Known, var: Var, count: int) -> list[Expr]:
        if (node, var, count) not in self._vectors:
            self._vectors[node, var, count] = [
                read
                for read in _ready_reads([node], known)
                if var in variables(read) and self._is_vector(read, var, count)
            ]
        return self._vectors[node, var, count]

    def preload(
        self, nodes: Sequence[Expr], each: Sequence[Known], var: Var, where: Expr = None
    ) -> list[dict[Expr, Expr]]:
        """Load into registers, here and now, all that some expressions read at known indices.

            each = [{j: first + lane} for lane in range(4)]
            each = evaluate.preload([x[j] * y[i, j]], each, j)      # loads x, as one vector
            each = evaluate.preload([x[j] * y[i, j]], [lane | {i: row} for lane in each], j)

        `each` has a `known` for each step of `var`, from a multiple of their number. They are
        returned with the values that were loaded, and equal reads share one load. Unless `where`
        holds, memory is not touched and every element is as if its bits were zeros.
        """
        lanes = [dict(known) for known in each]
        reads = _ready_reads(nodes, each[0])
        for i, read in enumerate(reads):
            twins = [other for other in reads[:i] if _is_same_read(other, read)]
            if twins:
                values = [lane[twins[0]] for lane in lanes]
            elif var not in variables(read):
                values = [bind(guarded(where, self(read, each[0])))] * len(each)
            elif self._is_vector(read, var, len(each)):
                place = self.place(read.args[0])
                offset = self.offset(place, list(read.args[1:]), each[0])
                values = self._load(place, offset, len(each), where, in_order=True)
            else:
                values = [bind(guarded(where, self(read, known))) for known in each]
            for lane, value in zip(lanes, values, strict=True):
                lane[read] = value
        return lanes

    def store_lanes(
        self,
        place: GlobalTensor,
        at: Sequence[Expr],
        each: Sequence[Known],
        var: Var,
        values: Sequence[Expr],
    ) -> None:
        """Write a value at the index `at` for each step of `var`, as one vector if they adjoin."""
        width = len(each) if self._is_contiguous(place, at, var, len(each)) else 1
        for i in range(0, len(each), width):
            self.store(place, bind(self.offset(place, at, each[i])), values[i : i + width])

    def _is_vector(self, read: Expr, var: Var, count: int) -> bool:
        return self._is_contiguous(self.place(read.args[0]), list(read.args[1:]), var, count)

    def _is_contiguous(self, place: GlobalTensor, at: Sequence[Expr], var: Var, count: int) -> bool:
        if (key := (place, *at, var, count)) not in self._contiguous:
            self._contiguous[key] = is_contiguous(place.spec, at, var, count)
        return self._contiguous[key]

    def store_output(
        self, op: Contraction, batch: Expr, row: Expr, column: Expr, total: Expr
    ) -> None:
        """Apply a contraction's epilogue to one sum and store it, if that element exists."""
        known = op.batch.at(batch) | op.m.at(row) | op.n.at(column) | {op.total: total}
        exists, place = None if op.where is None else self(op.where, known), self.place(op.output)
        with when(all_of([row < op.m.size, column < op.n.size, exists])):
            self.store(place, self.offset(place, op.at, known), [self(op.epilogue, known)])

    def offset(self, place: GlobalTensor, at: Sequence[Expr], known: Known) -> Expr:
        """How many elements into a tensor's memory the one at a logical index lies."""
        return self(offset_of(place.spec, at), known)

    def store(self, place: GlobalTensor, offset: Expr, values: Sequence[Expr]) -> None:
        """Round and write one element at an `offset`, or an aligned vector of them."""
        type, grid = place.spec.type, self.grid
        words, bits = grid.pack(type, values), len(values) * type.bits
        if len(values) == 1 or bits <= 32:
            unit = carrier(type) if len(values) == 1 else f"uint{bits}"
            view = self._view(place, unit, len(values))
            builder.buffer_store(view, cast(words[0], unit), [offset // len(values)])
            return
        for first in range(0, len(words), 4):
            at = grid.address(place, offset + first * 32 // type.bits, carrier(type))
            grid.store("global", at, words[first : first + 4])

    def _load(
        self,
        place: GlobalTensor,
        offset: Expr,
        count: int,
        where: Expr = None,
        in_order: bool = False,
        nearby: bool = False,
    ) -> list[Expr]:
        type, bits = place.spec.type, count * place.spec.type.bits
        if bits <= (16 if in_order else 64):  # The compiler may merge and move plain loads.
            at = _vector_number(offset, count) if nearby else offset // count
            loaded = bind(guarded(where, self._view(place, f"uint{bits}", count)[at]))
            words = [loaded, loaded >> cast(32, "uint64")] if bits == 64 else [loaded]
        else:
            offset = offset // 2 if type.bits == 4 else offset
            words, offset = [], _displaced(offset) if in_order else bind(offset)
            for first in range(0, bits, VECTOR_BITS):
                at = self.grid.address(place, offset + first // max(8, type.bits), carrier(type))
                words += self.grid.load("global", at, min(4, bits // 32), where=where)
        return self.grid.unpack(type, words, count)

    def _view(self, place: GlobalTensor, type: str, count: int) -> Expr:
        if count > 1:
            self.grid.aligned.add(place.base)
        return self.grid.view(place, type)

    def _type(self, node: Expr) -> str:
        return self.index_type if type_of(node) == INDEX else type_of(node)

    def _call(self, node: Expr, known: Known) -> Expr:
        if extreme := extreme_of(node):
            a, b = (self(argument, known) for argument in node.args[1:])
            return self.grid.extreme(extreme is maximum, a, b, keeps_nan=True)
        if not (read := as_read(node)):
            arguments = [self(argument, known) for argument in node.args]
            if called(node) in _FROM_LIBRARY:
                name = f"{called(node)}{'f' * (type_of(node) == 'float32')}"
                return tirx.call_pure_extern(type_of(node), name, *arguments)
            return tirx.call_intrin(self._type(node), node.op.name, *arguments)
        place = self.place(read[0])
        type, offset = place.spec.type, self.offset(place, read[1], known)
        view = self.grid.view(place, carrier(type))
        if type_of(node) == INDEX:
            return cast(view[offset], self.index_type)
        if type.bits == 4:
            return self.grid.decode(type, view[offset // 2], offset % 2)
        return cast(self.grid.decode(type, view[offset]), self._type(node))

    def _binary(self, node: Expr, known: Known) -> Expr:
        single = type_of(node) == "float32"
        if single and (z := gelu_argument(node)) is not None:
            h = self(node.b, known)
            return h * rough_erf(self.grid, self(z, known)) + h
        a = self(node.a, known)
        if single and isinstance(node, tirx.Div) and (power := sigmoid_power(node.b)) is not None:
            # A gate's own rounding hides that of scaling the power; a bare sigmoid's does not.
            x = self(power, known)
            e = tirx.exp(x) if isinstance(a, tirx.FloatImm) else self.grid.exp2(x * LOG2_E)
            return a * self.grid.reciprocal(e + 1.0)
        b = self(node.b, known)
        if isinstance(node, tirx.Min | tirx.Max) and type_of(node).startswith("float"):
            return self.grid.extreme(isinstance(node, tirx.Max), a, b, keeps_nan=False)
        return type(node)(a, b)


def _ready_reads(nodes: Sequence[Expr], known: Known) -> list[Expr]:
    """The reads whose indices are known and whose values are not, but for those under a guard."""
    calls = [call for node in nodes for call in find(node, ir.Call)]
    branches = (call for call in calls if called(call) == "if_then_else")
    hidden = {call for branch in branches for call in find(branch, ir.Call)}
    return [
        call
        for call in dict.fromkeys(calls)
        if call not in hidden and call not in known and as_read(call)
        if variables(call) <= known.keys()
    ]


def _displaced(offset: Expr) -> Expr:
    """With its constant term added in 64 bits, so that nearby loads share an address register."""
    offset = sym.Analyzer().simplify(offset)
    if isinstance(offset, tirx.Add | tirx.Sub) and isinstance(offset.b, tirx.IntImm):
        return type(offset)(cast(offset.a, INDEX), index(offset.b.value))
    return cast(offset, INDEX)


def _vector_number(offset: Expr, count: int) -> Expr:
    """With its constant term outside the division, where the compiler sees it."""
    offset = sym.Analyzer().simplify(offset)
    term = constant_of(offset.b) if isinstance(offset, tirx.Add | tirx.Sub) else None
    if term and term % count == 0:
        return type(offset)(offset.a // count, offset.b // count)
    return offset // count


def _is_same_read(a: Expr, b: Expr) -> bool:
    same_indices = map(tvm_ffi.structural_equal, a.args[1:], b.args[1:])
    return bool(a.args[0] == b.args[0]) and all(same_indices)
