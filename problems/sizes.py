"""Sizes that are known only at run time, and the arithmetic on them.

A `Size` is a polynomial in named ranges, in a normal form, so two that are equal for all values
mostly compare equal. Nothing may quietly take one for a number: `int(size)` is refused, and so is a
comparison that the ranges do not settle. `==` asks whether two are always equal. A rule of thumb
takes `typical(size)`, and a capacity `greatest(size)`.
"""

import ast
import itertools
import keyword
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, reduce
from math import gcd, isqrt, prod
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tilewright.problems.errors import InputError, UnsupportedError

MOST = 1 << 40
"""The highest end that a range may have."""
RESERVED = ("packed", "stream", "status", "self", "max", "min")

_DECLARED = re.compile(r"(\w+)=([0-9]{1,18}):([0-9]{1,18})(?:@([0-9]{1,18}))?")
_LONGEST_TEXT = 1 << 16

# To a type checker a size is an int, since it stands wherever one does.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Range(NamedTuple):
    """A named size. One that a part of a kernel is tuned for has its sample point in `at`."""

    name: str
    low: int
    high: int
    at: int | None = None

    def __str__(self) -> str:
        return f"{self.name}={self.low}:{self.high}" + ("" if self.at is None else f"@{self.at}")


class _Applied(NamedTuple):
    """`a // b`, `max(a, b)` or `min(a, b)`."""

    name: str
    a: int
    b: int


_Atom = Range | _Applied
_Terms = dict[tuple[_Atom, ...], int]


class Size(_Integer):
    """A size that each call takes from its tensors: any whole number from `low` to `high`.

    It stands in a shape, and so does what `+`, `-`, `*` and `//` make of it.
    """

    as_index: ClassVar[Callable[["Size"], Any]]
    """Set by the compiler: the size as an index expression."""
    terms: _Terms

    def __new__(cls, name: str, low: int, high: int) -> "Size":
        return named(Range(name, low, high))

    def __reduce__(self) -> tuple[Any, ...]:
        return _of, (self.terms,)

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """The named sizes in it."""
        atoms = (atom for factors in self.terms for atom in factors)
        found = ([a] if isinstance(a, Range) else ranges_in(a[1:]).values() for a in atoms)
        return {each.name: each for each in itertools.chain(*found)}

    def __str__(self) -> str:
        return f"{{{spelled(self)}}}"

    __repr__ = __str__

    @cached_property
    def _key(self) -> frozenset[object]:
        return frozenset(self.terms.items())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._key == other._key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __index__(self) -> int:
        raise UnsupportedError(f"this needs a fixed size, and {self} is known only at run time")

    def __tvm_ffi_value__(self) -> Any:
        return Size.as_index(self)

    def __neg__(self) -> int:
        return self * -1


def named(declared: Range) -> Size:
    name, low, high, at = declared
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name)):
        raise InputError(f"{name!r} cannot name a size; use a letter, then letters, digits or _")
    if keyword.iskeyword(name) or name in RESERVED:
        raise InputError(f"{name!r} cannot name a size: the word is reserved")
    if not (isinstance(low, Integral) and isinstance(high, Integral) and 0 <= low <= high <= MOST):
        raise InputError(f"{name}: {low!r} to {high!r} is not a range within 0 to 2^40, as 1 to 8")
    if at is not None and not low <= at <= high:
        raise InputError(f"{name}={at} is outside its range, {low} to {high}")
    size = _of({(Range(name, int(low), int(high), at),): 1})
    assert isinstance(size, Size)
    return size


def ranges_in(sizes: Iterable[object]) -> dict[str, Range]:
    """The named sizes in some numbers and sizes, in the order of their names."""
    found: dict[str, Range] = {}
    for each in (r for size in sizes if isinstance(size, Size) for r in size.ranges.values()):
        if found.setdefault(each.name, each) != each:
            raise InputError(f"two sizes are called {each.name}: {found[each.name]} and {each}")
    return dict(sorted(found.items()))


# ---- Values ----


def fold(size: int, leaf: Callable[[Range], Any], apply: Callable[[str, Any, Any], Any]) -> Any:
    """Compute a size in other terms. `apply` gets `+`, `*`, `/`, `max` or `min`."""
    if not isinstance(size, Size):
        return size

    def value(atom: _Atom) -> Any:
        if isinstance(atom, Range):
            return leaf(atom)
        return apply(atom.name, fold(atom.a, leaf, apply), fold(atom.b, leaf, apply))

    def term(factors: tuple[_Atom, ...], times: int) -> Any:
        parts = [*map(value, factors), *[times] * (times != 1 or not factors)]
        return reduce(lambda a, b: apply("*", a, b), parts)

    return reduce(lambda a, b: apply("+", a, b), itertools.starmap(term, size.terms.items()))


def evaluated(size: int, values: Mapping[str, int]) -> int:
    """With numbers, or other sizes, in place of some names."""
    return _with(size, lambda r: values[r.name] if r.name in values else named(r))


def typical(size: int) -> int:
    """At the sample point, or else in the middle of each range on a logarithmic scale."""
    return _with(size, lambda r: isqrt(max(r.low, 1) * r.high) if r.at is None else r.at)


def generic(size: int) -> int:
    """With every name very large, which puts strides in the order of their dimensions."""
    return _with(size, lambda _: MOST)


def least(size: int) -> int:
    """A number that it is never below."""
    if not isinstance(size, Size):
        return size
    # With each factor counted up from its own least, a term that is added can only grow.
    shifted: Counter[tuple[_Atom, ...]] = Counter()
    for factors, times in size.terms.items():
        for kept in itertools.product((False, True), repeat=len(factors)):
            lows = (_limits(atom)[0] for atom, keep in zip(factors, kept, strict=True) if not keep)
            shifted[tuple(itertools.compress(factors, kept))] += times * prod(lows)
    apart = sum(
        times * prod(high - low for low, high in map(_limits, factors))
        for factors, times in shifted.items()
        if times < 0 or not factors
    )
    if len({times < 0 for factors, times in size.terms.items() if factors}) > 1:
        for factors, times in size.terms.items():
            match factors:  # Terms may cancel, given that b * (a // b) is a less a remainder.
                case (_Applied("/", a, b),):
                    scaled = (size - _of({factors: times})) * b + times * a
                    return max(apart, -((max(times, 0) * (b - 1) - least(scaled)) // b))
    return apart


def greatest(size: int) -> int:
    """A number that it is never above."""
    return -least(-size)


def factor(size: int) -> int:
    """The greatest number that is known to divide it."""
    return gcd(*_terms(size).values())


def larger(a: int, b: int) -> int:
    """The greater of two sizes."""
    return a if least(a - b) >= 0 else b if least(b - a) >= 0 else _applied("max", a, b)


def smaller(a: int, b: int) -> int:
    """The lesser of two sizes."""
    return b if least(a - b) >= 0 else a if least(b - a) >= 0 else _applied("min", a, b)


def _with(size: int, leaf: Callable[[Range], int]) -> int:
    value: int = fold(size, leaf, lambda name, a, b: OPERATIONS[name](a, b))
    return value


@lru_cache(1 << 14)  # Without it, nested maxima take exponential time.
def _limits(atom: _Atom) -> tuple[int, int]:
    if isinstance(atom, Range):
        return atom.low, atom.high
    combine = OPERATIONS[atom.name]
    return combine(least(atom.a), least(atom.b)), combine(greatest(atom.a), greatest(atom.b))


OPERATIONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "/": operator.floordiv,
    "max": larger,
    "min": smaller,
}


# ---- Arithmetic ----


def _terms(size: int) -> _Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _of(terms: Mapping[tuple[_Atom, ...], int]) -> int:
    kept = {factors: times for factors, times in terms.items() if times}
    if not any(kept):
        return kept.get((), 0)
    size = object.__new__(Size)
    size.terms = dict(sorted(kept.items(), key=lambda term: (-len(term[0]), repr(term[0]))))
    return size


def _applied(name: str, a: int, b: int) -> int:
    return _of({(_Applied(name, a, b),): 1})


def _sum(a: int, b: int) -> int:
    first, second = _terms(a), _terms(b)
    return _of({key: first.get(key, 0) + second.get(key, 0) for key in first | second})


def _product(a: int, b: int) -> int:
    terms: Counter[tuple[_Atom, ...]] = Counter()
    for (x, m), (y, n) in itertools.product(_terms(a).items(), _terms(b).items()):
        terms[tuple(sorted(x + y, key=repr))] += m * n
    return _of(terms)


def _quotient(a: int, b: int) -> int:
    if isinstance(b, Size):
        return _exact_quotient(a, b)
    terms = _terms(a)
    if b < 0:
        return _quotient(-a, -b)
    varying = {key: times for key, times in terms.items() if key}
    whole = {key: times // b for key, times in terms.items() if not key or times % b == 0}
    if any(whole.values()):
        return _of(whole) + (a - _of(whole) * b) // b
    if all(times < 0 for times in varying.values()):
        return -((b - 1 - a) // b)
    if (shared := gcd(b, *varying.values())) > 1:
        return _of({key: times // shared for key, times in terms.items()}) // (b // shared)
    match list(varying.items()):
        case [((_Applied("/", inner, by),), 1)]:  # (x // c + d) // b = (x + c * d) // (c * b)
            return (inner + by * terms.get((), 0)) // (by * b)
    return _applied("/", a, b)


def _exact_quotient(a: int, b: Size) -> int:
    """Long division, by the terms of the highest degree."""
    quotient, rest = 0, a
    lead, by = next(iter(b.terms.items()))
    while rest != 0:
        factors, times = next(iter(_terms(rest).items()))
        if Counter(lead) - Counter(factors) or times % by:
            raise UnsupportedError(f"{b} does not always divide {a}")
        step = _of({tuple((Counter(factors) - Counter(lead)).elements()): times // by})
        quotient, rest = quotient + step, rest - step * b
    return quotient


def _is_below(a: int, b: int) -> bool:
    if least(b - a) > 0 or least(a - b) >= 0:
        return least(b - a) > 0
    raise UnsupportedError(f"this needs a fixed size: whether {a} < {b} is known only at run time")


def _define(name: str, on_sizes: Callable[[int, int], object] | None, reflected: bool) -> None:
    """Beside an index expression, a size becomes one."""

    def method(size: Size, other: Any) -> object:
        order = -1 if reflected else 1
        if on_sizes and isinstance(other, Size | Integral):
            return on_sizes(*(size, other if isinstance(other, Size) else int(other))[::order])
        if hasattr(other, "ty") or hasattr(other, "asobject"):
            return getattr(operator, name)(*(Size.as_index(size), other)[::order])
        return NotImplemented

    setattr(Size, f"__{'r' * reflected}{name}__", method)


for _name, _function in {
    "add": _sum,
    "sub": lambda a, b: a + -b,
    "mul": _product,
    "floordiv": _quotient,
    "mod": lambda a, b: a - a // b * b,
    "truediv": None,
}.items():
    _define(_name, _function, False)
    _define(_name, _function, True)
_define("lt", _is_below, False)
_define("gt", lambda a, b: _is_below(b, a), False)
_define("le", lambda a, b: not _is_below(b, a), False)
_define("ge", lambda a, b: not _is_below(a, b), False)


# ---- Text ----


def spelled(size: int) -> str:
    """As between the braces of a problem's text: `batch*length`, `(height+1)/2`."""

    def grouped(text: object) -> str:
        return str(text) if re.fullmatch(r"-?[\w*]+", str(text)) else f"({text})"

    def apply(name: str, a: object, b: object) -> str:
        if name.isalpha():
            return f"{name}({a};{b})"
        return f"{a}+{b}".replace("+-", "-") if name == "+" else f"{grouped(a)}{name}{grouped(b)}"

    return str(fold(size, lambda r: r.name, apply))


def read(text: str, ranges: Mapping[str, Range]) -> int:
    """The size that `spelled` gave, with or without its braces."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name in ranges:
                return named(ranges[name])
            case ast.Name(name):
                raise InputError(f"the size {name} has no range; give one as --size={name}=1:64")
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(a, ast.Sub(), b):
                return value(a) - value(b)
            case ast.BinOp(a, ast.Add() | ast.Mult() | ast.Div() as op, b):
                name = {ast.Add: "+", ast.Mult: "*", ast.Div: "/"}[type(op)]
            case ast.Call(ast.Name("max" | "min" as name), [a, b], []):
                pass
            case _:
                raise ValueError
        result: int = OPERATIONS[name](value(a), value(b))
        return result

    try:
        source = text[:_LONGEST_TEXT].strip("{}").replace(";", ",")
        return value(ast.parse(source, mode="eval").body)
    except InputError:
        raise
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError):
        raise InputError(f"{text[:120]!r} is not a size such as {{n}} or {{2*n+1}}") from None


def declared(text: str) -> dict[str, Range]:
    """The ranges of `batch=1:16+length=1:512`."""

    def entries() -> Iterator[Size]:
        for entry in filter(None, text.split("+")):
            if not (match := _DECLARED.fullmatch(entry)):
                raise InputError(f"{entry[:120]!r} is not a range such as batch=1:16")
            name, low, high, at = match.groups()
            yield named(Range(name, int(low), int(high), int(at) if at else None))

    return ranges_in(entries())


def declaration(ranges: Mapping[str, Range]) -> str:
    """What `declared` reads."""
    return "+".join(map(str, ranges.values()))


def postfix(sizes: Iterable[int], arguments: Iterable[str]) -> list[int]:
    """The program with which the C runtime computes some sizes: see runtime/c/formula.h."""
    slots = {name: slot for slot, name in enumerate(arguments)}

    def pushed(value: int | list[int]) -> list[int]:
        return value if isinstance(value, list) else [1, value]

    def apply(name: str, a: int | list[int], b: int | list[int]) -> list[int]:
        return [*pushed(a), *pushed(b), 3 + list(OPERATIONS).index(name)]

    programs = (pushed(fold(size, lambda r: [2, slots[r.name]], apply)) for size in sizes)
    return [word for program in programs for word in (*program, 0)]
