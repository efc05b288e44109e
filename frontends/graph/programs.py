"""Pointwise operations and views as terms, so that one can take the place of a load in another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate
from math import prod

from tilewright.frontends.graph.tensor import VIEWS, Tensor, base_of, reshaped
from tilewright.problems import post_ops, sizes, terms
from tilewright.problems.dtypes import DType
from tilewright.problems.simplifier import simplified
from tilewright.problems.tensor import Shape
from tilewright.problems.terms import Term, apply, index, load

_LONGEST = 300
"""The terms past which a program takes in nothing more."""
_CHEAP_ELTWISE = ("abs", "clip", "clip_v2", "linear", "relu", "round", "square", "to_bf16")
_COSTLY = {"sin", "cos", "erf", "power", *post_ops.ELTWISE}.difference(_CHEAP_ELTWISE)


@dataclass(frozen=True)
class Program:
    """The elements of a tensor of some shape. A load's value is the `number` of a tensor."""

    shape: Shape
    term: Term
    tensors: Mapping[int, Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Program":
        """That of a pointwise operation, which loads its sources."""
        tensors: dict[int, Tensor] = {}
        return cls(tensor.shape, _element(tensor, terms.aligned(tensor.shape), tensors), tensors)

    @cached_property
    def length(self) -> int:
        return sum(1 for _ in self.term.walk())

    @property
    def sources(self) -> list[Tensor]:
        return self._loaded(self.term)

    def inlined(self, tensor: Tensor) -> "Program | None":
        """With a pointwise tensor computed wherever it or a view of it was loaded, if that fits."""
        tensors = dict(self.tensors)

        def change(term: Term) -> Term:
            while term.op == "load" and base_of(loaded := tensors[term.whole]) is tensor:
                term = _element(loaded, term.operands, tensors)
            return term

        if tensor.options.get("rounds") and tensor.type.bits != 16:
            return None
        grown = Program(self.shape, self.term.mapped(change), tensors)
        return grown if grown.length <= _LONGEST else None

    def numbered(self) -> tuple[Term, list[Tensor]]:
        """The simplest term, whose loads now give positions in the list of its sources."""
        sources = self._loaded(term := simplified(self.term, self.shape))
        positions = {source.number: i for i, source in enumerate(sources)}

        def renumbered(t: Term) -> Term:
            return replace(t, value=positions[t.whole]) if t.op == "load" else t

        return term.mapped(renumbered), sources

    def _loaded(self, term: Term) -> list[Tensor]:
        return list(dict.fromkeys(self.tensors[t.whole] for t in term.walk() if t.op == "load"))


def is_pointwise(tensor: Tensor) -> bool:
    return tensor.op in ("pointwise", "eltwise", "binary", "cast", "concat")


def is_costly(tensor: Tensor) -> bool:
    return any(term.op in _COSTLY for term in _term_of(tensor).walk())


def is_trivial(tensor: Tensor) -> bool:
    """Whether it is no more work than loading it: it only moves elements, or counts them."""
    if tensor.op != "pointwise" or is_costly(tensor):
        return False
    return not tensor.sources or (tensor.options["term"].op == "load" and len(tensor.sources) == 1)


def is_copy(tensor: Tensor) -> bool:
    """Whether it only repeats its source, or gives it another integer type."""
    term = tensor.options.get("term")
    term = term.operands[0] if term and term.op in terms.WRAPS else term
    return bool(term and term.op == "load" and term.operands == terms.aligned(tensor.src.shape))


def unexpanded(x: Tensor) -> Tensor:
    """What broadcasts to it, if it is an expansion, with the same number of dimensions."""
    inner = x.src if x.op == "reshape" and x.shape[-len(x.src.shape) :] == x.src.shape else x
    if not is_copy(inner) or inner.src.type != x.type or len(inner.src.shape) != len(inner.shape):
        return x
    if any(own not in (1, size) for own, size in zip(inner.src.shape, inner.shape, strict=True)):
        return x
    return reshaped(inner.src, x.shape[: -len(inner.shape)] + inner.src.shape)


def traced(tensor: Tensor) -> tuple[Term, list[Tensor]]:
    """The term for an element and its sources, through as many pointwise operations as fit."""
    at = terms.aligned(tensor.shape)
    program = Program(tensor.shape, load(tensor.number, tensor.type, at), {tensor.number: tensor})
    while waiting := [base for base in map(base_of, program.sources) if is_pointwise(base)]:
        if not (grown := program.inlined(max(waiting, key=lambda base: base.number))):
            break
        program = grown
    return program.numbered()


def formula(tensor: Tensor) -> Term | None:
    """The term for an element, if that follows from its position alone."""
    if tensor.has_data:
        return None
    term, sources = traced(tensor)
    return None if sources else term


def uniform(tensor: Tensor) -> int | float | None:
    """The value of all its elements, if that is known."""
    term = formula(tensor)
    return term.value if term and term.op == "number" else None


def is_linear(term: Term) -> bool:
    """Whether it is a sum of multiples of distinct indices, and so reaches the ends of its span."""
    indices = [each for each in term.walk() if each.op == "index"]
    plain = all(each.op in ("add", "sub", "mul", "index", "number") for each in term.walk())
    return plain and len(indices) == len(set(indices))


def joined(parts: Sequence[Tensor], axis: int) -> Term:
    """An element of their concatenation, found by halving."""
    starts = [0, *accumulate(part.shape[axis] for part in parts)]
    at = [index(dim) for dim in range(len(parts[0].shape))]

    def among(first: int, end: int) -> Term:
        if (middle := (first + end) // 2) == first:
            place = [*at[:axis], apply("sub", at[axis], starts[first]), *at[axis + 1 :]]
            return load(first, parts[first].type, place)
        before = apply("lt", at[axis], starts[middle])
        return apply("where", before, among(first, middle), among(middle, end))

    return among(0, len(parts))


def _element(tensor: Tensor, at: Sequence[Term], tensors: dict[int, Tensor]) -> Term:
    """One of a pointwise operation or a view. What it loads is added to `tensors`."""
    sources = list(tensor.sources.values())
    tensors |= {source.number: source for source in sources}

    def change(term: Term) -> Term:
        if term.op == "load":
            return replace(term, value=sources[term.whole].number)
        return at[term.whole] if term.op == "index" else term

    return _term_of(tensor).mapped(change)


def _term_of(tensor: Tensor) -> Term:
    sources, o = list(tensor.sources.values()), tensor.options
    if tensor.op in VIEWS:
        return load(0, tensor.type, _viewed(tensor))
    loads = [load(i, x.type, terms.aligned(x.shape)) for i, x in enumerate(sources)]
    match tensor.op:
        case "eltwise":
            op = o["post_op"]
            return apply(op.alg, *loads, *(op.alpha, op.beta)[: post_ops.ELTWISE[op.alg]])
        case "binary":
            return apply("real", apply(o["alg"], *loads))
        case "cast":
            rounds = o.get("rounds") and tensor.type in (DType.BF16, DType.F16)
            return apply(f"to_{tensor.type}", *loads) if rounds else loads[0]
        case "concat":
            whole = joined(sources, o["axis"])
            return whole if tensor.type.is_integer else apply("real", whole)
    term: Term = o["term"]
    return term


def _viewed(view: Tensor) -> list[Term]:
    """Where an element of a view lies in its source."""
    at, o = list(terms.aligned(view.shape)), view.options
    if view.op == "permute":
        return [at[o["order"].index(dim)] for dim in range(len(at))]
    if view.op == "slice":
        return [apply("add", i, o["start"]) if d == o["axis"] else i for d, i in enumerate(at)]
    new, old = ([d for d, n in enumerate(x.shape) if n != 1] for x in (view, view.src))
    places = [terms.number(0)] * len(view.src.shape)
    while new or old:  # Take the fewest dimensions from each that hold as many elements.
        merged, split = [new.pop(0)], [old.pop(0)]
        while gap := prod(view.shape[d] for d in merged) - prod(view.src.shape[d] for d in split):
            needs_old = old and (not new or sizes.generic(gap) > 0)
            (split if needs_old else merged).append((old if needs_old else new).pop(0))
        flat = reduce(
            lambda flat, d: apply("add", apply("mul", flat, view.shape[d]), at[d]),
            merged[1:],
            at[merged[0]],
        )
        for dim in reversed(split[1:]):
            size = view.src.shape[dim]
            places[dim], flat = apply("mod", flat, size), apply("floordiv", flat, size)
        places[split[0]] = flat
    return places
