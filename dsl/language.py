"""What a user's operator is written in, and how it becomes tensor expressions."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi
from tvm import ir, sym, te, tirx

from tilewright.dsl import expr, reductions
from tilewright.dsl.cpu.intrinsics.operation import Definition, operation
from tilewright.dsl.expr import Expr, Tensor, as_read, called, index, map_reads, read
from tilewright.problems.errors import InputError
from tilewright.problems.typed import Sizes, shape_from

_REDUCERS = {"sum": tirx.Add, "prod": tirx.Mul, "min": tirx.Min, "max": tirx.Max}


@dataclass
class _Trace:
    """Floats have the type `real`. In a `plain` trace, intrinsics stand for their meaning."""

    real: str
    plain: bool
    names: list[str] = field(default_factory=list)

    def name(self, given: str | None, kind: str) -> str:
        name = given or f"{kind}{len(self.names)}"
        if name in self.names or not name.isidentifier():
            raise InputError(f"{name!r} cannot name a tensor: it is taken, or not an identifier")
        self.names.append(name)
        return name


_trace: ContextVar[_Trace] = ContextVar("trace")


def traced(
    function: Callable[..., Any],
    inputs: Mapping[str, Tensor],
    parameters: Mapping[str, Any],
    real: str = "float32",
    plain: bool = False,
) -> dict[str, Tensor]:
    """An operator's outputs by name. One that is returned bare is `dst`."""
    token = _trace.set(_Trace(real, plain, list(inputs)))
    try:
        results = function(**inputs, **parameters)
        results = results if isinstance(results, Mapping) else {"dst": results}
        if not results or not all(isinstance(each, te.Tensor) for each in results.values()):
            raise InputError("an operator returns a tensor, or a dict of tensors by name")
        return {name: compute(shape(each), each, name) for name, each in results.items()}
    finally:
        _trace.reset(token)


def shape(tensor: Tensor) -> tuple[int, ...]:
    return expr.shape_of(tensor)


def compute(shape: Sequence[int], value: Callable[..., Expr], name: str | None = None) -> Tensor:
    """The tensor whose element [i, j, ...] is `value(i, j, ...)`."""
    sizes, name = _sizes(shape), _current().name(name, "tensor")
    return expr.compute(sizes, lambda *at: _element(name, value, at, sizes), name)


def reduce(
    shape: Sequence[int],
    over: Sizes,
    term: Callable[..., Expr],
    how: str = "sum",
    name: str | None = None,
) -> Tensor:
    """Element [i, ...] is the sum, prod, min or max of `term(i, ..., k)` for k below `over`."""
    if how not in _REDUCERS:
        raise InputError(f"how is {how!r}; use {', '.join(_REDUCERS)}")
    sizes, steps = _sizes(shape), _sizes([over] if isinstance(over, int) else over)
    name = _current().name(name, how)

    def checked(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        return _element(name, term, (*at, *k), (*sizes, *steps))

    return reductions.reduced(sizes, steps, checked, name, _REDUCERS[how])


def real(value: Expr) -> Expr:
    """An integer, an index or a number, as a float."""
    type = _current().real
    return (
        tirx.const(value, type) if isinstance(value, int | float) else expr.cast(_expr(value), type)
    )


def where(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    """Only the side that is chosen is read, so the other may lie outside its tensor."""
    return tirx.if_then_else(condition, value, otherwise)


def _function(definition: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: definition(*map(real, operands))


exp, log, sqrt, tanh, erf, absolute = map(
    _function, (tirx.exp, tirx.log, tirx.sqrt, tirx.tanh, tirx.erf, tirx.abs)
)
minimum, maximum = _function(tirx.Min), _function(tirx.Max)


class Intrinsic:
    """A function of floats: its portable meaning, and the instructions that do it faster."""

    def __init__(self, meaning: Definition) -> None:
        self._meaning = meaning
        self._operation = operation("float32", f"own.{meaning.__name__}")(meaning)

    def __call__(self, *operands: Expr) -> Expr:
        return (self._meaning if _current().plain else self._operation)(*map(real, operands))

    def instruction(self, feature: str, lanes: int) -> Callable[[Definition], Definition]:
        """Register the way to do `lanes` at a time on targets with one of LLVM's features."""
        return self._operation.instruction(feature, lanes)


def llvm(name: str, *operands: Expr) -> Expr:
    """One of LLVM's intrinsics, whose result has the type of its first operand."""
    return tirx.call_llvm_pure_intrin(expr.type_of(operands[0]), f"llvm.{name}", *operands)


def constant(value: float, type: str) -> Expr:
    return tirx.const(value, type)


def _current() -> _Trace:
    """An intrinsic's meaning is also used outside any trace, when a kernel is lowered."""
    return _trace.get(None) or _Trace("float32", plain=False)


def _sizes(given: Sequence[int]) -> tuple[int, ...]:
    if 0 in (sizes := shape_from("a tensor's shape", given)):
        raise InputError(f"a tensor cannot be empty, as {list(sizes)} is")
    return sizes


def _expr(value: Any) -> Expr:
    return value.asobject() if isinstance(value, te.TensorSlice) else value


def _element(
    name: str, value: Callable[..., Expr], at: Sequence[Expr], sizes: Sequence[int]
) -> Expr:
    """With 64-bit indices, which lie within their tensors wherever no `where` guards them."""
    result = _expr(value(*at))
    if isinstance(result, int | float) or expr.type_of(result) in ("bool", expr.INDEX):
        result = real(result)
    result = map_reads(result, lambda tensor, indices: read(tensor, *indices))
    analyzer = sym.Analyzer()
    for var, size in zip(at, sizes, strict=True):
        analyzer.bind(var, ir.Range(index(0), index(size)))

    unguarded = []

    def visit(call: Expr) -> Any:
        if found := as_read(call):
            unguarded.append(found)
        return tvm_ffi.WalkResult.SKIP if found or called(call) == "if_then_else" else None

    tvm_ffi.structural_walk(result, [(ir.Call, visit)], order="pre")
    for tensor, indices in unguarded:
        for dim, (position, size) in enumerate(zip(indices, shape(tensor), strict=True)):
            if not analyzer.can_prove(tirx.all(position >= 0, position < size)):
                raise InputError(
                    f"{name} may read past dimension {dim} of {tensor.name}, of size {size}; "
                    "check the shapes, or guard the read with where()"
                )
    return result
