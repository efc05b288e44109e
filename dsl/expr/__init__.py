"""Building, reading and rewriting scalar expressions. Every index is 64 bits wide."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, reduce
from typing import TypeAlias, TypeGuard, TypeVar

import tvm_ffi
from tvm import ir, sym, te, tirx

from tilewright.problems import sizes
from tilewright.problems.sizes import Size

Expr: TypeAlias = ir.Expr
Stmt: TypeAlias = tirx.Stmt
Tensor: TypeAlias = te.Tensor
Var: TypeAlias = tirx.Var
Load: TypeAlias = ir.TensorLoad
Store: TypeAlias = tirx.BufferStore
Index: TypeAlias = Expr | int
Mutator: TypeAlias = tvm_ffi.StructuralMutator
Node: TypeAlias = Expr | Stmt | Sequence["Node | None"]
Tree = TypeVar("Tree", Expr, Store, Stmt, list[Expr], list[Expr | None])
"""What a rewrite takes and gives back. A variable may come back as any other expression."""
Position = TypeVar("Position", int, Expr)
"""For arithmetic that serves both on numbers and on indices."""
_Kind = TypeVar("_Kind")

INDEX = "int64"
TRANSCENDENTALS = ("erf", "exp", "log", "log1p", "tanh")


def index(value: Index) -> Expr:
    """A number, a size or an integer expression as an index."""
    if isinstance(value, Size):
        return _size_index(value)
    return tirx.IntImm(INDEX, value) if isinstance(value, int) else cast(value, INDEX)


_SIZES: dict[Var, Size] = {}
"""The variable of each named size. Lowering reads its value from the argument of that name."""
_ARITHMETIC = {tirx.Add: "+", tirx.Mul: "*", tirx.FloorDiv: "/", tirx.Max: "max", tirx.Min: "min"}


@cache
def _size_variable(declared: sizes.Range) -> Var:
    var = tirx.Var(declared.name, INDEX)
    _SIZES[var] = sizes.named(declared)
    return var


@cache
def _size_index(size: Size) -> Expr:
    nodes = {name: node for node, name in _ARITHMETIC.items()}
    value: Expr = sizes.fold(size, _size_variable, lambda n, a, b: nodes[n](index(a), index(b)))
    return value


_NARROW: ContextVar[float] = ContextVar("narrow", default=0)


@contextmanager
def narrow_sizes(below: float) -> Iterator[None]:
    """Within, a size that is always `below` so much has 32 bits when it meets an expression."""
    token = _NARROW.set(below)
    try:
        yield
    finally:
        _NARROW.reset(token)


def _size_operand(size: Size) -> Expr:
    below = _NARROW.get()
    return cast(size, "int32" if below and sizes.greatest(size) < below else INDEX)


Size.as_index = _size_operand


def size_in(value: Index) -> int | None:
    """The number or size that an index is, or None if it depends on anything else."""
    if isinstance(value, int | Size | tirx.IntImm):
        return int(value.value) if isinstance(value, tirx.IntImm) else value
    if isinstance(value, tirx.Var):
        return _SIZES.get(value)
    if isinstance(value, tirx.Cast) and _SIZES and type_of(value) in ("int32", INDEX):
        return size_in(value.value)
    if not (_SIZES and is_binary(value) and type(value) in (*_ARITHMETIC, tirx.Sub, tirx.FloorMod)):
        return None
    if (a := size_in(value.a)) is None or (b := size_in(value.b)) is None:
        return None
    if isinstance(value, tirx.FloorDiv | tirx.FloorMod) and isinstance(b, Size):
        return None
    if isinstance(value, tirx.Sub | tirx.FloorMod):
        return a - b if isinstance(value, tirx.Sub) else a % b
    size: int = sizes.OPERATIONS[_ARITHMETIC[type(value)]](a, b)
    return size


def extent_of(value: Index) -> int:
    """The number or size that an extent is."""
    size = size_in(value)
    assert size is not None, f"{value} is no extent"
    return size


def size_variables(node: Node) -> dict[Var, Size]:
    """The named sizes that occur in an expression, a statement or a list of them."""
    return {var: _SIZES[var] for var in find(node, tirx.Var) if var in _SIZES} if _SIZES else {}


def analyzer_for(extents: Mapping[Var, int], node: Node = ()) -> sym.Analyzer:
    """One that knows each variable to lie in [0, its extent), and each size of `node` in range."""
    analyzer = sym.Analyzer()
    varying = [index(extent) for extent in extents.values() if isinstance(extent, Size)]
    for var, size in size_variables([node, *varying]).items():
        analyzer.update(var, sym.ConstIntBound(sizes.least(size), sizes.greatest(size)))
    for var, extent in extents.items():
        analyzer.bind(var, ir.Range(index(0), index(extent)))
    return analyzer


def variable(name: str, type: str = INDEX) -> Var:
    """A new variable, by default an index. Its name serves only for printing."""
    return tirx.Var(name, type)


def type_of(value: Expr) -> str:
    """The name of an expression's type, such as "float32" or "int32"."""
    return str(value.ty.dtype)


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def retyped(value: Expr, element: str) -> str:
    """The type with the value's number of lanes and another element."""
    return vector_type(element, lanes_of(value))


def cast(value: Expr | float, element: str) -> Expr:
    """A value, or a Python number, converted to an element type such as `float32` or `int32`."""
    if isinstance(value, Size):
        value = index(value)
    if isinstance(value, int | float):
        return tirx.const(value, element)
    type = retyped(value, element)
    return value if type_of(value) == type else value.astype(type)


def clamp(value: Expr, low: Index | None = None, high: Index | None = None) -> Expr:
    """An index, raised to `low` and then lowered to `high`. Either may be left out."""
    value = value if low is None else tirx.max(value, low)
    return value if high is None else tirx.min(value, high)


def constant_of(value: Index) -> int | None:
    if isinstance(value, int):
        return value
    return int(value.value) if isinstance(value, tirx.IntImm) else None


def called(value: Expr) -> str | None:
    """The operator's name without its namespace, if the expression is a call."""
    return str(value.op.name).partition(".")[2] if isinstance(value, ir.Call) else None


def expect(node: object, kind: type[_Kind]) -> _Kind:
    """A node that is known to be of this kind."""
    assert isinstance(node, kind), f"{node} is no {kind.__name__}"
    return node


def is_binary(value: Expr) -> "TypeGuard[tirx.Binary]":
    return hasattr(value, "b")


def is_call(value: Expr, *names: str) -> TypeGuard[ir.Call]:
    return called(value) in names


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """`body(value)` with the value named, so that using it twice does not copy its tree."""
    if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm):
        return body(value)
    name = tirx.Var("x", value.ty)
    return tirx.Let(name, value, body(name))


def all_of(conditions: Iterable[Expr | None]) -> Expr | None:
    """The conjunction. None, here and in the result, is a condition that always holds."""
    terms = [condition for condition in conditions if condition is not None]
    return reduce(tirx.And, terms) if terms else None


def guarded(condition: Expr | None, value: Expr, otherwise: Expr | None = None) -> Expr:
    """The value, evaluated only where the condition holds; elsewhere `otherwise`, or zero."""
    if condition is None:
        return value
    zero = tirx.const(0, type_of(value))
    return tirx.if_then_else(condition, value, zero if otherwise is None else otherwise)


def sequence(*statements: Stmt) -> Stmt:
    """One after another, leaving out those that do nothing."""
    kept = [
        s for s in statements if not (isinstance(s, tirx.Evaluate) and constant_of(s.value) == 0)
    ]
    return tirx.stmt_seq(*kept) if kept else tirx.Evaluate(0)


def compute(shape: Sequence[int], value: Callable[..., Expr], name: str) -> Tensor:
    """The tensor whose element at `*at` is `value(*at)`."""
    return te.compute([index(size) for size in shape], lambda *at: value(*at), name)


def reduce_axis(extent: int, name: str) -> tirx.IterVar:
    return te.reduce_axis((index(0), index(extent)), name)


def read(tensor: Tensor, *at: Index) -> Expr:
    return tensor(*(index(i.var if isinstance(i, tirx.IterVar) else i) for i in at))


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(map(extent_of, tensor.shape))


def broadcast(tensor: Tensor, shape: Sequence[int], at: Sequence[Expr]) -> Expr:
    """Read a tensor as if it had `shape`: each of its elements covers an equal group."""
    dims = zip(at, shape_of(tensor), shape, strict=True)
    return read(
        tensor, *(0 if n == 1 else i if n == full else i // (full // n) for i, n, full in dims)
    )


def unflatten(flat: Expr, extents: Sequence[int]) -> list[Expr]:
    """The row-major coordinates of a flat index."""
    at = []
    for extent in reversed(extents[1:]):
        at.append(flat % extent)
        flat = flat // extent
    return [flat, *reversed(at)][: len(extents)]


def as_read(value: Expr) -> tuple[Tensor, list[Expr]] | None:
    """The tensor and indices, if the expression is just one element of a tensor."""
    if is_call(value, "tensor_load") and isinstance(tensor := value.args[0], te.Tensor):
        return tensor, list(value.args[1:])
    return None


def _opaque(tensor: Tensor, _: Mutator) -> Tensor:
    return tensor


def substitute(node: Tree, values: Mapping[Var, Index]) -> Tree:
    """An expression, a statement or a list of them, with these values in place of variables."""

    def replace(var: Var, _: Mutator) -> Expr:
        return cast(values[var], type_of(var)) if var in values else var

    return tvm_ffi.structural_mutate(node, [(te.Tensor, _opaque), (tirx.Var, replace)])


def map_reads(node: Tree, replace: Callable[[Tensor, list[Expr]], Expr | None]) -> Tree:
    """Replace each element read by `replace(tensor, indices)`, unless that is None."""

    def visit(call: Expr, mutator: Mutator) -> Expr:
        call = mutator.default_mutate(call)
        found = as_read(call)
        replaced = replace(*found) if found else None
        return call if replaced is None else replaced

    return tvm_ffi.structural_mutate(node, [(te.Tensor, _opaque), (ir.Call, visit)])


def find(node: Node, kind: type[_Kind] | tuple[type[_Kind], ...]) -> list[_Kind]:
    """Every node of a kind, outermost first, without looking into the tensors that are read."""
    found = []

    def visit(value: object) -> tvm_ffi.WalkResult | None:
        if isinstance(value, kind):
            found.append(value)
        return tvm_ffi.WalkResult.SKIP if isinstance(value, te.Tensor) else None

    tvm_ffi.structural_walk(node, [(te.Tensor, visit), (kind, visit)], order="pre")
    return found


def reads_in(value: Expr) -> list[tuple[Tensor, list[Expr]]]:
    return [found for call in find(value, ir.Call) if (found := as_read(call))]


def variables(node: Node) -> set[Var]:
    """The variables, other than sizes, in an expression, a statement or a list of them."""
    return {var for var in find(node, tirx.Var) if var not in _SIZES}


def operations_in(value: Expr) -> int:
    """Roughly how many instructions the arithmetic takes, leaving out that on indices."""
    calls = sum(16 if called(call) in TRANSCENDENTALS else 1 for call in find(value, ir.Call))
    return calls + sum(
        type_of(node) != INDEX for node in find(value, (tirx.Add, tirx.Mul, tirx.Select))
    )


def is_argument(tensor: Tensor) -> bool:
    return isinstance(tensor.op, te.PlaceholderOp)


def is_reduction(tensor: Tensor) -> bool:
    """Whether a tensor is computed by combining terms, as those of `reduce` are."""
    return not is_argument(tensor) and isinstance(tensor.op.body[0], tirx.Reduce)


def element(tensor: Tensor, at: Sequence[Index]) -> Expr:
    """The definition of one element of a computed tensor."""
    axes = (axis.var for axis in tensor.op.axis)
    return substitute(tensor.op.body[tensor.value_index], dict(zip(axes, at, strict=True)))


def term_in(reduction: Expr) -> Expr:
    """What the `element` of a reduction combines at each of its steps."""
    return expect(reduction, tirx.Reduce).source[0]


def inline(value: Expr, keep: Callable[[Tensor], bool] = is_reduction) -> Expr:
    """Replace reads of computed tensors by their definitions, but for those to `keep`."""

    def define(tensor: Tensor, at: list[Expr]) -> Expr | None:
        return None if is_argument(tensor) or keep(tensor) else inline(element(tensor, at), keep)

    return map_reads(value, define)


def simplify(value: Index, extents: Mapping[Var, int] | None = None) -> Expr:
    """Simplify an index, given that each variable lies in [0, its extent)."""
    value = index(value)
    return analyzer_for(extents or {}, value).simplify(value)


def stride_of(offset: Expr, var: Var) -> int | None:
    """How far an index moves when a variable grows by one, if that is constant."""
    stride = sized_stride_of(offset, var)
    return None if isinstance(stride, Size) else stride


def sized_stride_of(offset: Expr, var: Var) -> int | None:
    """The same, if that is a number or a size."""
    terms = sym.detect_linear_equation(offset, [var])
    return size_in(simplify(terms[0])) if len(terms) else None
