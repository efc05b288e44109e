"""What a user's operator is written in, and how it becomes tensor expressions."""

import hashlib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from numbers import Real
from typing import Any

from tvm import ir, te, tirx

from tilewright.dsl import expr
from tilewright.dsl.cpu.intrinsics.operation import Definition, operation
from tilewright.dsl.expr import (
    Expr,
    Node,
    Tensor,
    Var,
    expect,
    extremes,
    find,
    lanes_of,
    map_reads,
    misuse,
    read,
    reductions,
    type_of,
)
from tilewright.dsl.expr.intervals import Interval, Terms, operands_of, spans_of
from tilewright.dsl.expr.reads import stray_read
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.sizes import Size, greatest
from tilewright.problems.typed import Sizes, shape_from

REDUCERS = {"sum": tirx.Add, "prod": tirx.Mul, "min": tirx.Min, "max": tirx.Max}
KEEPING_NAN = {tirx.Min: extremes.minimum, tirx.Max: extremes.maximum}

DIGEST = re.compile("#[0-9a-f]{16}")
"""What follows an intrinsic's name in an expression, to tell it from others of that name."""

PREVIOUS_ONLY = (
    "a scan cannot read ahead, behind or beside itself: each step has only the element just before "
    "it, so carry anything more in a tuple"
)

_EXACT_IN_F32 = 2**24


class Trace:
    """One run of an operator's function. `limits` says what its integer inputs can hold.

    Floats have the type `real`. In a `plain` trace, intrinsics stand for their meaning. Minima
    and maxima are TVM's own unless it `keeps_nan`. `types` has those that casts gave to tensors.
    It `is_wide` once an integer may need more than 32 bits. It `proves_reads` to be in bounds,
    unless they are derived from others that are.
    """

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        limits: Mapping[str, Interval],
        real: str = "float32",
        plain: bool = False,
        keeps_nan: bool = False,
    ) -> None:
        self.inputs, self.real, self.plain, self.keeps_nan = inputs, real, plain, keeps_nan
        self.names, self.terms = list(inputs), Terms(limits)
        self.types: dict[str, DType] = {}
        self.proves_reads = True
        self.is_wide = any(tensor.dtype == expr.INDEX for tensor in inputs.values())
        self._casts: dict[Expr, DType] = {}
        # An s32 element leaves room for an index to be added to it.
        self.magnitudes = Terms(
            {n: (max(a, -(2**30)), min(b, 2**30)) for n, (a, b) in limits.items()}, 0
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _trace.set(self)
        try:
            with misuse.refused():
                yield
        finally:
            _trace.reset(token)

    def run(
        self, function: Callable[..., Any], parameters: Mapping[str, object]
    ) -> dict[str, Tensor]:
        """An operator's outputs by name. One that is returned bare is `dst`."""
        with self.active():
            results = function(**self.inputs, **parameters)
            results = results if isinstance(results, Mapping) else {"dst": results}
            if not results or not all(isinstance(each, te.Tensor) for each in results.values()):
                raise InputError("an operator returns a tensor, or a dict of tensors by name")
            if shared := results.keys() & self.inputs.keys():
                raise InputError(f"{min(shared)!r} cannot name both an input and an output")
            self.names = [name for name in self.names if name not in results]
            return {name: compute(shape(each), each, name) for name, each in results.items()}

    def function(self, tvms: Callable[..., Expr]) -> Callable[..., Expr]:
        """What stands for one of TVM's functions."""
        return KEEPING_NAN[tvms] if self.keeps_nan and tvms in KEEPING_NAN else tvms

    def stated(self, value: Expr, type: DType) -> Expr:
        """Note that a value is a cast to this type."""
        self._casts[value] = type
        return value

    def note_type(self, name: str, element: Expr) -> None:
        """A tensor has the type that its element is cast to, or copied from such a tensor."""
        copied = expr.as_read(element)
        if type := self._casts.get(element) or (copied and self.types.get(copied[0].name)):
            self.types[name] = type

    def name(self, given: str | None, kind: str) -> str:
        name = given or f"{kind}{len(self.names)}"
        while not given and name in self.names:
            name += "_"
        if name in self.names or not str(name).isidentifier():
            raise InputError(f"{name!r} cannot name a tensor: it is taken, or not an identifier")
        self.names.append(name)
        return name


_trace: ContextVar[Trace] = ContextVar("trace")


def shape(tensor: Tensor) -> tuple[int, ...]:
    """The size of each of a tensor's dimensions."""
    if not isinstance(tensor, te.Tensor):
        raise InputError("shape() takes a whole tensor")
    return expr.shape_of(tensor)


def compute(shape: Sequence[int], value: Callable[..., Expr], name: str | None = None) -> Tensor:
    """The tensor whose element [i, j, ...] is `value(i, j, ...)`."""
    sizes, name = sizes_from(shape), current().name(name, "tensor")
    return expr.compute(sizes, lambda *at: checked_element(name, value, at, sizes), name)


def reduce(
    shape: Sequence[int],
    over: Sizes,
    term: Callable[..., Expr],
    how: str = "sum",
    name: str | None = None,
) -> Tensor:
    """Element [i, ...] is the sum, prod, min or max of `term(i, ..., k)` for k below `over`."""
    if how not in REDUCERS:
        raise InputError(f"how is {how!r}; use {', '.join(REDUCERS)}")
    sizes, steps = (
        sizes_from(shape),
        sizes_from(over if isinstance(over, Iterable) else [over]),
    )
    name = current().name(name, how)

    def checked(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        count = greatest(prod(steps)) if how == "sum" else 1
        return checked_element(name, term, (*at, *k), (*sizes, *steps), count)

    total = reductions.reduced(sizes, steps, checked, name, current().function(REDUCERS[how]))
    if how in ("sum", "prod") and current().types.get(name) is not DType.F32:
        current().types.pop(name, None)  # It may outgrow its terms' type.
    return total


def real(value: Expr | float) -> Expr:
    """An integer, an index or a number, as a float."""
    type = current().real
    return (
        tirx.const(float(value), type)
        if isinstance(value, Real)
        else expr.cast(as_expr(value), type)
    )


def where(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    """Only the side that is chosen is read, so the other may lie outside its tensor.

    The condition is a comparison, or an element of a boolean or integer tensor.
    """
    condition, value, otherwise = (
        each if isinstance(each, int | float) else as_expr(each)
        for each in (condition, value, otherwise)
    )
    if not isinstance(condition, int | float) and expr.as_read(condition):
        condition = as_expr(condition != 0) if "int" in type_of(condition) else condition
    if not isinstance(condition, int | float) and lanes_of(condition) > 1:
        return tirx.Select(condition, *_alike(condition, real(value), real(otherwise))[1:])
    return tirx.if_then_else(condition, value, otherwise)


def _alike(*operands: Expr) -> list[Expr]:
    """In an intrinsic, some operands are vectors."""
    lanes = max(map(lanes_of, operands))
    return [x if lanes_of(x) == lanes else tirx.Broadcast(x, lanes) for x in operands]


def _function(definition: Callable[..., Expr], count: int = 1) -> Callable[..., Expr]:
    def function(*operands: Expr) -> Expr:
        if len(operands) != count:
            raise InputError(
                f"{definition.__name__.lower()} takes {count} operands, not {len(operands)}"
            )
        return current().function(definition)(*_alike(*map(real, operands)))

    values = "a value" if count == 1 else "two values"
    function.__doc__ = f"The {definition.__name__.lower()} of {values}, taken as floats."
    return function


exp, log, sqrt, tanh, erf, absolute = map(
    _function, (tirx.exp, tirx.log, tirx.sqrt, tirx.tanh, tirx.erf, tirx.abs)
)
floor, rint, log1p = map(_function, (tirx.floor, tirx.nearbyint, tirx.log1p))
log1p.__doc__ = "The log of one plus a value, which stays accurate even where that is tiny."
rint.__doc__ = "The whole number nearest to a value, as a float. A tie goes to the even one."
minimum, maximum = _function(tirx.Min, 2), _function(tirx.Max, 2)


class Intrinsic:
    """A function of floats: its portable meaning, and the instructions that do it faster."""

    def __init__(self, meaning: Definition) -> None:
        self._meaning = meaning
        self._instructions: list[tuple[str, int, Definition]] = []

    def __call__(self, *operands: Expr) -> Expr:
        values = _alike(*map(real, operands))
        if current().plain:
            return _shaped(self._meaning)(*values)
        name = f"own.{self._meaning.__name__}#{self._digest(len(values))}"
        defined = operation("float32", name)(_shaped(self._meaning))
        defined.instructions = [(f, lanes, _shaped(form)) for f, lanes, form in self._instructions]
        return defined(*values)

    def instruction(self, feature: str, lanes: int) -> Callable[[Definition], Definition]:
        """Register the way to do `lanes` at a time on targets with one of LLVM's features."""
        if not isinstance(feature, str) or lanes not in (2, 4, 8, 16, 32, 64):
            raise InputError(
                "instruction() takes a feature's name, and lanes that are a power of 2"
            )

        def register(form: Definition) -> Definition:
            self._instructions.append((feature, lanes, form))
            return form

        return register

    def _digest(self, count: int) -> str:
        """A hash of what its forms compute now, whichever helpers and values they use."""
        forms = []
        for feature, lanes, form in [("", 1, self._meaning), *self._instructions]:
            type = expr.vector_type("float32", lanes)
            value = _shaped(form)(*(tirx.Var(f"x{i}", type) for i in range(count)))
            if find(value, te.Tensor):
                raise InputError(f"{self._meaning.__name__} reads a tensor; pass it the element")
            forms.append((feature, lanes, str(value), floats_in(value)))
        return hashlib.sha256(repr(forms).encode()).hexdigest()[:16]


def _shaped(form: Definition) -> Definition:
    return lambda *operands: _alike(real(form(*operands)), *operands)[0]


def floats_in(value: Node) -> list[float]:
    """Its constants in full, which TVM's text rounds."""
    return [number.value for number in find(value, tirx.FloatImm)]


def llvm(name: str, *operands: Expr) -> Expr:
    """One of LLVM's intrinsics, whose result has the type of its first operand."""
    return tirx.call_llvm_pure_intrin(expr.type_of(operands[0]), f"llvm.{name}", *operands)


def constant(value: float, type: str) -> Expr:
    """A number as an expression of the named type, such as `float32`."""
    return tirx.const(value, type)


def current() -> Trace:
    """An intrinsic's meaning is also used outside any trace, when a kernel is lowered."""
    return _trace.get(None) or Trace({}, {}, keeps_nan=True)


def sizes_from(given: Sequence[int]) -> tuple[int, ...]:
    if isinstance(given, Iterable):  # A tensor's own `shape` holds TVM's integers.
        given = [expr.size_in(n) if isinstance(n, ir.Expr) else n for n in given]
    if 0 in (sizes := shape_from("a tensor's shape", given)):
        raise InputError(f"a tensor cannot be empty, as {list(sizes)} is")
    return sizes


def as_expr(value: object) -> Expr:
    if isinstance(value, Real):
        return real(float(value))
    if isinstance(value, Size):
        return expr.index(value)
    value = value.asobject() if hasattr(value, "asobject") else value
    if isinstance(value, te.Tensor):
        raise InputError(f"{value.name} is a whole tensor; index it, as in {value.name}[i, j]")
    if not isinstance(value, ir.Expr):
        raise InputError(f"expected an element, an index or a number, not {type(value).__name__}")
    return value


def checked_element(
    name: str, value: Callable[..., Expr], at: Sequence[Expr], sizes: Sequence[int], count: int = 1
) -> Expr:
    """In a type that a tensor holds. `count` such values are added up."""
    trace, extents = current(), {expect(i, Var): n for i, n in zip(at, sizes, strict=True)}
    result = as_expr(call_with(name, value, at))
    trace.note_type(name, result)
    result = verified(name, result, extents)
    if type_of(result) in ("bool", expr.INDEX) and not is_s64(result):
        low, high = trace.magnitudes.of(result, spans_of(extents)).interval()
        needs_integers = _EXACT_IN_F32 < max(-low, high) * count < 2**31
        result = expr.cast(result, "int32") if needs_integers else real(result)
    elif type_of(result) == "int32" and count > 1:
        _refuse_overflow(name, result, spans_of(extents), count)
    return result


def call_with(
    name: str,
    function: Callable[..., Any],
    arguments: Collection[object],
    meaning: str = "indices: one for each size, then the reduced",
) -> Any:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        raise InputError(f"{name} needs a function of {len(arguments)} {meaning}") from None
    return function(*arguments)


def verified(name: str, value: Expr, extents: Mapping[Var, int]) -> Expr:
    """With 64-bit indices that lie within their tensors."""
    trace = current()
    if isinstance(value, tirx.Reduce):
        raise InputError(f"{name} has a tvm.te reduction for an element; use lang.reduce()")
    if others := expr.variables(value) - {*extents, *(let.var for let in find(value, tirx.Let))}:
        if any(var.name == "previous" for var in others):
            raise InputError(f"{name} uses the state of a scan from within; {PREVIOUS_ONLY}")
        raise InputError(f"{name} uses another tensor's index; define each tensor on its own")
    if any(type_of(node) == "bool" for node in find(value, (tirx.Add, tirx.Sub))):
        raise InputError(f"{name} adds comparisons; use lang.real() on each, or | for either")
    trace.is_wide = trace.is_wide or _is_wide(value, spans_of(extents))
    value = map_reads(value, lambda tensor, indices: read(tensor, *indices))
    if trace.proves_reads and (stray := stray_read(value, extents, trace.terms)):
        raise InputError(f"{name} {stray}")
    return value


def is_s64(value: Expr) -> bool:
    """Whether it comes of s64 data or of a cast to that. Any other 64-bit value is an index."""
    if type_of(value) != expr.INDEX or isinstance(value, tirx.IntImm):
        return False
    if isinstance(value, tirx.Cast):
        return type_of(value.value) == expr.INDEX
    if isinstance(value, tirx.Var):
        return expr.size_in(value) is None and value.name.startswith(
            ("previous", reductions.CARRIED)
        )
    return bool(expr.as_read(value)) or any(map(is_s64, operands_of(value)))


def _is_wide(value: Expr, ranges: Mapping[Var, Interval]) -> bool:
    """Whether it casts to s64, or has a product of indices that passes 32 bits, as a hash does."""
    products = (p for p in find(value, (tirx.Mul, tirx.LShift)) if type_of(p) == expr.INDEX)
    spans = (current().terms.of(p, ranges).interval() for p in products)
    is_large = not expr.size_variables(value) and any(max(-a, b) >= 2**31 for a, b in spans)
    return is_large or any(map(is_s64, find(value, tirx.Cast)))


def _refuse_overflow(name: str, term: Expr, ranges: Mapping[Var, Interval], count: int) -> None:
    """A term whose range follows from that of s32 data is the author's to keep small."""
    trace = current()
    span, narrower = (
        terms.of(term, ranges).interval() for terms in (trace.terms, trace.magnitudes)
    )
    size = max(-span[0], span[1])
    if span == narrower and size < 2**31 - 1 < size * count:
        raise UnsupportedError(
            f"{name}, a sum of {count} integers of up to {size:.0f}, can overflow s32; add "
            f"lang.real() of the terms, or of sums of at most {(2**31 - 1) // size:.0f}"
        )
