"""The expression of a pointwise problem, its text, and the range that its integers lie in.

A term is a real or a 64-bit integer, and a truth is the integer 0 or 1. Where reals and integers
meet, the integers become reals.
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.problems import post_ops, sizes, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.tensor import Shape, TensorSpec

MOST_TERMS = 1024
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
TRUTHS = (*COMPARISONS, "isnan", "and", "or", "not")
WRAPS = ("s32", "s8", "u8")
_LIKE_OPERANDS = {"add": 2, "sub": 2, "mul": 2, "min": 2, "max": 2, "where": 3}
_ON_INTEGERS = {"floordiv": 2, "mod": 2, "and": 2, "or": 2, "not": 1, **dict.fromkeys(WRAPS, 1)}
_TO_INTEGERS = {**dict.fromkeys(COMPARISONS, 2), "isnan": 1, "int": 1}
_ON_REALS = {
    **dict.fromkeys(("real", "sin", "cos", "erf", "floor", "ceil"), 1),
    **dict.fromkeys(("div", "power"), 2),
    **{alg: 1 + parameters for alg, parameters in post_ops.ELTWISE.items()},
}
FUNCTIONS = _LIKE_OPERANDS | _ON_INTEGERS | _TO_INTEGERS | _ON_REALS
"""How many operands each takes. An eltwise algorithm's alpha and beta follow its value."""

Span = tuple[int, int]
"""The least and the greatest value, which may be sizes."""
_ANY = DType.S64.limits


@dataclass(frozen=True)
class Term:
    """A function of its operands, a `number`, the `index` along a dimension of dst, or a `load`.

    `value` is the number, which may be a size, the dimension, or the position of the source, whose
    `type` a load has. Any other term has the type f32 or s64, which only tells its kind.
    """

    op: str
    operands: tuple["Term", ...] = ()
    value: int | float = 0
    type: DType = DType.S64

    @property
    def is_real(self) -> bool:
        return not self.type.is_integer

    @property
    def whole(self) -> int:
        """The value of a term whose value is no real."""
        assert not isinstance(self.value, float)
        return self.value

    def walk(self) -> Iterator["Term"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def mapped(self, change: Callable[["Term"], "Term"]) -> "Term":
        """With each term changed, after its operands."""
        return change(replace(self, operands=tuple(each.mapped(change) for each in self.operands)))


def number(value: int | float) -> Term:
    if isinstance(value, float):
        return Term("number", value=float(value), type=DType.F32)
    if not _ANY[0] <= sizes.least(value) <= sizes.greatest(value) <= _ANY[1]:
        raise InputError(f"{value} does not fit 64 bits")
    return Term("number", value=value + 0)


def index(dim: int) -> Term:
    return Term("index", value=dim)


def load(position: int, type: DType, at: Sequence[Term]) -> Term:
    if any(each.is_real for each in at):
        raise InputError("an index must be an integer")
    return Term("load", tuple(at), position, type)


def aligned(shape: Shape) -> tuple[Term, ...]:
    """The indices at which a source of that shape broadcasts to dst."""
    return tuple(number(0) if size == 1 else index(dim) for dim, size in enumerate(shape))


def apply(op: str, *given: Term | int | float) -> Term:
    operands = [each if isinstance(each, Term) else number(each) for each in given]
    if len(operands) != FUNCTIONS[op]:
        raise InputError(f"{op} takes {FUNCTIONS[op]} operands, not {len(operands)}")
    tests = [operands.pop(0)] if op == "where" else []
    if any(each.is_real for each in (operands if op in _ON_INTEGERS else tests)):
        raise InputError(f"{op} needs an integer where it has a real")
    is_real = op in _ON_REALS or op == "isnan" or any(each.is_real for each in operands)
    if op in ("real", "int") and operands[0].is_real == (op == "real"):
        return operands[0]
    operands = [_as_real(each) if is_real and op != "real" else each for each in operands]
    if op in post_ops.ELTWISE:
        if any(each.op != "number" for each in operands[1:]):
            raise InputError(f"the alpha and beta of {op} must be numbers")
        post_ops.eltwise(op, *(*(each.value for each in operands[1:]), 0, 0)[:2])
    type = DType.F32 if is_real and op not in _TO_INTEGERS else DType.S64
    return Term(op, (*tests, *operands), type=type)


def _as_real(term: Term) -> Term:
    is_fixed = term.op == "number" and not isinstance(term.value, sizes.Size)
    return number(float(term.value)) if is_fixed else apply("real", term)


# ---- Text ----


def read(text: str, sources: Sequence[TensorSpec], shape: Shape) -> Term:
    """As in `add(src0(src1(i0);i1);0.5)`. A source without indices broadcasts to `shape`."""

    def term(node: ast.expr) -> Term:
        match node:
            case ast.Constant(int(value) | float(value)):
                return number(value)
            case ast.Name("inf" | "nan" as name):
                return number(float(name))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
                return number(-value)
            case ast.UnaryOp(ast.USub(), ast.Name("inf")):
                return number(float("-inf"))
            case ast.Set([size]):
                return number(values.size(f"{{{ast.unparse(size)}}}", _ANY[0]))
            case ast.Name(name) if name in dims:
                return index(dims[name])
            case ast.Name(name) if name in named:
                own = sources[named[name]].shape
                if len(own) != len(shape) or any(n not in (1, shape[d]) for d, n in enumerate(own)):
                    raise InputError(f"{name} does not broadcast to dst; give it indices")
                return load(named[name], sources[named[name]].type, aligned(own))
            case ast.Call(ast.Name(name), at, []) if name in named:
                if len(at) != len((spec := sources[named[name]]).shape):
                    raise InputError(f"{name} takes {len(spec.shape)} indices, not {len(at)}")
                return load(named[name], spec.type, list(map(term, at)))
            case ast.Call(ast.Name(name), operands, []) if name.rstrip("_") in FUNCTIONS:
                return apply(name.rstrip("_"), *map(term, operands))
        known = ", ".join((*named, *dims, *sorted(FUNCTIONS)))
        raise InputError(f"{values.quote(ast.unparse(node))} is not a number or one of {known}")

    named = {f"src{i}": i for i in range(len(sources))}
    dims = {f"i{dim}": dim for dim in range(len(shape))}
    if text.count(";") + text.count("(") >= MOST_TERMS:
        raise InputError(f"an expression has at most {MOST_TERMS} terms")
    try:
        source = re.sub(r"\b(and|or|not)\(", r"\1_(", text).replace(";", ",")
        return term(ast.parse(source, mode="eval").body)
    except (SyntaxError, RecursionError):
        raise InputError("expected an expression such as add(src0;mul(i1;0.5))") from None


def write(term: Term, sources: Sequence[TensorSpec], shape: Shape) -> str:
    operands = ";".join(write(each, sources, shape) for each in term.operands)
    if term.op == "load":
        own = sources[term.whole].shape
        fits = len(own) == len(shape) and all(n in (1, shape[d]) for d, n in enumerate(own))
        return f"src{term.value}" + f"({operands})" * (not fits or term.operands != aligned(own))
    leaves = {"number": repr(term.value), "index": f"i{term.value}"}
    return leaves.get(term.op, f"{term.op}({operands})")


# ---- Ranges of integers ----


@dataclass(frozen=True)
class Spans:
    """Called with an integer term, it gives its span over `shape`, where some are `known`."""

    shape: Shape
    known: Mapping[Term, Span]

    def __call__(self, term: Term) -> Span:
        low, high = self.known.get(term) or self._span(term)
        wraps = sizes.least(low) < _ANY[0] or sizes.greatest(high) > _ANY[1]
        return _ANY if wraps else (low, high)

    def within(self, term: Term, low: int, high: int) -> bool:
        span = self(term)
        return sizes.least(span[0] - low) >= 0 and sizes.least(high - span[1]) >= 0

    def sides(self, test: Term) -> tuple["Spans", "Spans"]:
        """What is known where a test holds, and where it fails."""
        if test.op != "lt" or test.operands[1].op != "number" or test.operands[0].is_real:
            return self, self
        term, end = test.operands[0], test.operands[1].whole
        low, high = self(term)
        below = low, high if sizes.least(end - high) > 0 else end - 1
        above = low if sizes.least(low - end) >= 0 else end, high
        holds, fails = (replace(self, known={**self.known, term: s}) for s in (below, above))
        return holds, fails

    def _span(self, term: Term) -> Span:
        match term.op:
            case "number":
                return term.whole, term.whole
            case "index":
                return 0, self.shape[term.whole] - 1
            case "load":
                return term.type.limits
            case "int":
                return _ANY
            case "where":
                a, b = map(Spans.__call__, self.sides(term.operands[0]), term.operands[1:])
                return sizes.smaller(a[0], b[0]), sizes.larger(a[1], b[1])
            case op if op in WRAPS:
                limits = DType(op).limits
                return self(term.operands[0]) if self.within(term.operands[0], *limits) else limits
            case op if op in TRUTHS:
                return 0, 1
        return _combined(term.op, *map(self, term.operands))


def _combined(op: str, x: Span, y: Span) -> Span:
    (a, b), (c, d) = x, y
    if op in ("add", "sub"):
        return (a + c, b + d) if op == "add" else (a - d, b - c)
    if op in ("min", "max"):
        return sizes.OPERATIONS[op](a, c), sizes.OPERATIONS[op](b, d)
    if op == "mul":
        if min(sizes.least(a), sizes.least(c)) >= 0:
            return a * c, b * d
        xs, ys = ((sizes.least(low), sizes.greatest(high)) for low, high in (x, y))
        return min(ends := [i * j for i in xs for j in ys]), max(ends)
    if sizes.least(c) < 1:
        return _ANY
    if op == "mod":
        return 0, d - 1
    if c == d and not isinstance(c, sizes.Size):
        return a // c, b // c
    return min(0, sizes.least(a)), sizes.larger(b, 0)
