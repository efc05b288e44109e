"""Scans, and reductions that carry several values: declaring them, and reading them back.

Both are tensors whose definition is a `Reduce`, so that nothing inlines them, and whose reducer no
pattern takes for a sum. A fold's is its author's. A scan's has one step, in which each value is

    scan(axis, first, step)         # calls of `previous(n)` in the step stand for the state
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NoReturn

import tvm
import tvm_ffi
from tvm import ir, te, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    cast,
    constant_of,
    element,
    expect,
    index,
    is_argument,
    is_call,
    reads_in,
    reduce_axis,
    substitute,
    type_of,
    variables,
)
from tilewright.dsl.expr.extremes import extern_name
from tilewright.dsl.expr.intervals import spans_of
from tilewright.dsl.expr.operators import (
    PREVIOUS_ONLY,
    as_expr,
    call_with,
    current,
    is_s64,
    sizes_from,
    verified,
)
from tilewright.dsl.expr.reductions import combiner_of
from tilewright.problems.errors import InputError
from tilewright.problems.typed import Sizes

SCAN, PREVIOUS = "tilewright.scan", "tilewright.previous"
_WIDTHS = ("int32", INDEX)


def scan(
    shape: Sequence[int], axis: int, first: Any, step: Callable[..., Any], name: str | None = None
) -> Any:
    """The tensor whose element [i, j, ...] is `step(previous, i, j, ...)`, in order along an axis.

    `previous` is the element before it on that axis. At the start it is `first`: a number, or a
    function of the other indices. If that is a tuple, so are `previous`, the step and the result.
    """
    sizes, name = sizes_from(shape), current().name(name, "scan")
    if not isinstance(axis, Integral) or not -len(sizes) <= axis < len(sizes):
        raise InputError(f"{name} has {len(sizes)} dimensions, and so no axis {axis!r}")
    axis, is_tuple = int(axis) % len(sizes), False

    def definitions(at: Sequence[Expr]) -> list[Expr]:
        nonlocal is_tuple
        extents = {expect(i, Var): size for i, size in zip(at, sizes, strict=True)}
        others = {i: size for d, (i, size) in enumerate(extents.items()) if d != axis}
        meaning = "indices: one for each size but the axis"
        given = (
            call_with(f"the first value of {name}", first, others, meaning)
            if callable(first)
            else first
        )
        is_tuple = isinstance(given, tuple | list)
        firsts = [verified(name, each, others) for each in _values(given, others)]
        types = list(map(type_of, firsts))
        while True:  # An integer `first` takes the type of the step.
            previous = [_Previous("previous", type) for type in types]
            steps = _stepped(name, step, tuple(previous) if is_tuple else previous[0], extents)
            wider = [_wider(type, type_of(x)) for type, x in zip(types, steps, strict=True)]
            if wider == types:
                break
            types = wider
        whole = Scan(axis, firsts, list(previous), steps)
        return [verified(name, each, extents) for each in whole.calls()]

    tensors = scanned(sizes, definitions, name)
    return tensors if is_tuple else tensors[0]


def fold(
    shape: Sequence[int],
    over: Sizes,
    first: Sequence[float],
    term: Callable[..., Sequence[Any]],
    combine: Callable[..., Sequence[Any]],
    name: str | None = None,
) -> tuple[Tensor, ...]:
    """A reduction of several values at once, which gives a tensor for each.

    `term(i, ..., k)` gives a tuple for each k below `over`, and `combine(a, b)` makes one tuple of
    two. Terms meet in any order and grouping, which must not matter. `first` is a tuple of numbers
    that changes nothing when it is combined.
    """
    sizes, steps = sizes_from(shape), sizes_from(over if isinstance(over, Iterable) else [over])
    name = current().name(name, "fold")
    if not isinstance(first, tuple | list) or not all(isinstance(x, int | float) for x in first):
        raise InputError(f"the first value of {name} must be a tuple of numbers, as in (0, 0.0)")

    def terms(at: Sequence[Expr], k: Sequence[Expr]) -> list[Expr]:
        extents = {expect(i, Var): n for i, n in zip([*at, *k], [*sizes, *steps], strict=True)}
        values = _as_many(
            f"the term of {name}", _values(call_with(name, term, extents), extents), first
        )
        types = (
            _wider(type_of(x), type_of(y)) for x, y in zip(values, _values(first), strict=True)
        )
        return [
            verified(name, cast(x, type), extents) for x, type in zip(values, types, strict=True)
        ]

    def combined(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        given = call_with(name, combine, [tuple(a), tuple(b)], "tuples, to combine")
        values = _as_many(f"combining in {name}", _values(given), first)
        if any(map(reads_in, values)) or variables(values) - {*a, *b}:
            raise InputError(f"{name} may combine only its two tuples; put the rest in the term")
        if any(
            "float" in type_of(x) and "int" in type_of(y) for x, y in zip(values, a, strict=True)
        ):
            raise InputError(f"{name} combines integers into a float; start that value at 0.0")
        return [cast(x, type_of(y)) for x, y in zip(values, a, strict=True)]

    def combiner(terms: Sequence[Expr]) -> tirx.CommReducer:
        starts = zip(first, map(type_of, terms), strict=True)
        return combiner_of([cast(float(x) if "float" in t else x, t) for x, t in starts], combined)

    return carried(sizes, steps, terms, combiner, name)


def scanned(
    shape: Sequence[int], calls: Callable[[Sequence[Expr]], list[Expr]], name: str
) -> tuple[Tensor, ...]:
    """The tensors of a scan, given the `calls` of its element at some indices."""

    def latest(terms: Sequence[Expr]) -> tirx.CommReducer:
        return combiner_of([cast(0, type_of(term)) for term in terms], lambda _, new: new)

    return carried(shape, [1], lambda at, _: calls(at), latest, name)


def carried(
    shape: Sequence[int],
    over: Sequence[int],
    terms: Callable[[Sequence[Expr], Sequence[Expr]], list[Expr]],
    combiner: Callable[[Sequence[Expr]], tirx.CommReducer],
    name: str,
) -> tuple[Tensor, ...]:
    """A tensor for each of `terms(at, k)`, which the `combiner` of those takes over every `k`."""
    axes = [reduce_axis(extent, f"k{i}") for i, extent in enumerate(over)]

    def totals(*at: Expr) -> Any:
        values = terms(at, [axis.var for axis in axes])
        current().is_wide |= INDEX in map(type_of, values)
        # TVM wants the very same arrays in each.
        how, always, (source, over, init) = (
            combiner(values),
            tirx.const(True),
            tvm.runtime.convert([values, axes, []]),
        )
        return [tirx.Reduce(how, source, over, always, i, init) for i in range(len(values))]

    tensors: Any = te.compute(list(map(index, shape)), lambda *at: totals(*at), name)
    return tensors if isinstance(tensors, tuple) else (tensors,)


def is_scan(tensor: Tensor) -> bool:
    """Whether a tensor is one of those that `scan` gives."""
    body = None if is_argument(tensor) else tensor.op.body[0]
    return isinstance(body, tirx.Reduce) and is_extern(body.source[0], SCAN)


def is_extern(value: Expr, name: str) -> bool:
    return is_call(value, "call_pure_extern") and extern_name(value) == name


@dataclass(frozen=True)
class Scan:
    """One element of a scan: each value is its `step`, in terms of the `previous` ones."""

    axis: int
    first: list[Expr]
    previous: list[Var]
    step: list[Expr]

    def calls(self) -> list[Expr]:
        """As a declaration holds it."""
        types = list(map(type_of, self.previous))
        state = [tirx.call_pure_extern(type, PREVIOUS, n) for n, type in enumerate(types)]
        steps = substitute(self.step, dict(zip(self.previous, state, strict=True)))
        return [
            tirx.call_pure_extern(type, SCAN, self.axis, cast(first, type), cast(step, type))
            for type, first, step in zip(types, self.first, steps, strict=True)
        ]

    @classmethod
    def of(cls, tensor: Tensor, at: Sequence[Expr]) -> "Scan":
        return cls.from_calls(expect(element(tensor, at), tirx.Reduce).source)

    @classmethod
    def from_calls(cls, definitions: Sequence[Expr]) -> "Scan":
        calls = [expect(call, ir.Call) for call in definitions]
        previous = [tirx.Var("previous", type_of(call)) for call in calls]

        def named(call: ir.Call, mutator: tvm_ffi.StructuralMutator) -> Expr:
            if is_extern(call, PREVIOUS):
                return previous[constant_of(call.args[1]) or 0]
            return mutator.default_mutate(call)

        rules = [(te.Tensor, lambda tensor, _: tensor), (ir.Call, named)]
        step = [tvm_ffi.structural_mutate(call.args[3], rules) for call in calls]
        return cls(constant_of(calls[0].args[1]) or 0, [c.args[2] for c in calls], previous, step)


class _Previous(tirx.Var):
    def __getitem__(self, _: object) -> NoReturn:
        raise InputError(f"`previous` is one value, and cannot be indexed; {PREVIOUS_ONLY}")


def _stepped(
    name: str, step: Callable[..., Any], previous: Any, extents: dict[Var, int]
) -> list[Expr]:
    try:
        given = call_with(name, step, [previous, *extents], "values: previous, then each index")
    except NameError as error:  # It is what the scan will be assigned to, if it is no slip.
        reason = f"{name} reads {error.name or 'a tensor'} before that is defined; {PREVIOUS_ONLY}"
        raise InputError(reason).with_traceback(error.__traceback__) from None
    state = previous if isinstance(previous, tuple) else [previous]
    return _as_many(f"the step of {name}", _values(given, extents), state)


def _values(given: Any, extents: dict[Var, int] | None = None) -> list[Expr]:
    """Integers stay so, and have 32 bits unless they need more."""

    def typed(value: Any) -> Expr:
        x = index(int(value)) if isinstance(value, Integral) else as_expr(value)
        if "float" in type_of(x) or is_s64(x):
            return x
        low, high = current().magnitudes.of(x, spans_of(extents or {})).interval()
        return cast(x, _WIDTHS[type_of(x) == INDEX and not -(2**31) <= low <= high < 2**31])

    return list(map(typed, given if isinstance(given, tuple | list) else [given]))


def _as_many(what: str, values: list[Expr], first: Sequence[object]) -> list[Expr]:
    if len(values) != len(first) or not values:
        raise InputError(f"{what} gives {len(values)} values, and `first` has {len(first)}")
    return values


def _wider(a: str, b: str) -> str:
    return max(a, b, key=_WIDTHS.index) if a in _WIDTHS and b in _WIDTHS else current().real
