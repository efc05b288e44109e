"""A graph's tensors. Each knows the operation that makes it, and nothing of layouts."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from numbers import Integral, Real
from typing import Any, TypeAlias

from tilewright.problems import descriptors, terms
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import Size, ranges_in
from tilewright.problems.tensor import Shape
from tilewright.problems.terms import Term
from tilewright.problems.typed import is_boolean, type_from

VIEWS = ("reshape", "permute", "slice")
BOOLEAN = DType.U8

_numbers = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """`sources` are named as the arguments of its kernel. They all have lower `number`s."""

    op: str
    shape: Shape
    type: DType
    sources: Mapping[str, "Tensor"] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    constant: bool = False
    has_data: bool = True
    """Whether it depends on any argument."""
    number: int = field(default_factory=lambda: next(_numbers))

    def __repr__(self) -> str:
        return f"<{self.options.get('name', self.op)}: {self.type} {list(self.shape)}>"

    @property
    def src(self) -> "Tensor":
        return next(iter(self.sources.values()))


Operand: TypeAlias = Tensor | int | float
"""An int may be a size."""


def made(
    op: str, shape: Iterable[int], type: DType, sources: Mapping[str, Tensor | None], **options: Any
) -> Tensor:
    given = {name: source for name, source in sources.items() if source is not None}
    shape = tuple(shape)
    numbers = (term.value for term in options["term"].walk()) if "term" in options else ()
    varies = ranges_in([*shape, *options.values(), *numbers])
    constant = not varies and all(source.constant for source in given.values())
    has_data = any(source.has_data for source in given.values())
    return Tensor(op, shape, type, given, options, constant, has_data)


def output_of(node: Tensor, position: int) -> Tensor:
    """One of the outputs of an operator, whose `node` is the first."""
    name, spec = list(node.options["traced"].outputs.items())[position]
    return made("output", spec.shape, spec.type, {"src": node}, output=name) if position else node


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    if prod(shape) != prod(x.shape):
        raise InputError(f"{x} cannot be reshaped to {list(shape)}")
    x = x.src if x.op == "reshape" else x
    return x if x.shape == shape else made("reshape", shape, x.type, {"src": x})


def ranked(x: Tensor, rank: int) -> Tensor:
    """With leading 1s, as NumPy broadcasts."""
    return reshaped(x, (1,) * (rank - len(x.shape)) + x.shape)


def promoted(*tensors: Tensor) -> DType:
    """As in PyTorch: floats win, then the widest, and two types of one width meet in f32."""
    types = {x.type for x in tensors if not x.type.is_integer} or {x.type for x in tensors}
    widest, *others = (type for type in types if type.bits == max(t.bits for t in types))
    return DType.F32 if others else widest


def regroups_rows(x: Tensor) -> bool:
    return x.op == "reshape" and x.src.shape[-1:] == x.shape[-1:] and x.src.op != "input"


def pointwise(op: str, x: Tensor, type: DType, **options: Any) -> Tensor:
    """An operation on x, moved next to what computes x, where it can be fused."""
    source = x.src if regroups_rows(x) else ranked(x, 1)
    return reshaped(made(op, source.shape, type, {"src": source}, **options), x.shape)


def computed(
    shape: Shape, type: DType, term: Term, sources: Sequence[Tensor] = (), **options: Any
) -> Tensor:
    """The tensor whose elements are a term, in which a load's value is a position in `sources`."""
    named = {f"src{i}": source for i, source in enumerate(sources)}
    return reshaped(made("pointwise", shape or (1,), type, named, term=term, **options), shape)


def applied(
    function: Callable[..., Term], *operands: Operand, type: DType | None = None, **options: Any
) -> Tensor:
    """A function of the elements of tensors that broadcast, and of numbers.

    By default its type is the operands' promoted one, if that is of the function's kind.
    """
    tensors = [each for each in operands if isinstance(each, Tensor)]
    shape = broadcast_shape(*tensors)
    sources = [ranked(each, max(1, len(shape))) for each in tensors]
    loads = (terms.load(i, x.type, terms.aligned(x.shape)) for i, x in enumerate(sources))
    term = function(*(next(loads) if isinstance(x, Tensor) else number(x) for x in operands))
    if type is None:
        alike = [x for x in tensors if x.type.is_integer != term.is_real]
        type = promoted(*alike) if alike else DType.F32 if term.is_real else DType.S64
    if term.op not in terms.TRUTHS:
        term = terms.apply("int", term) if type.is_integer else term
        term = terms.apply(type, term) if type in terms.WRAPS else term
    term = term if type.is_integer else terms.apply("real", term)
    return computed(shape, type, term, sources, **options)


def number(value: object) -> Term:
    if not isinstance(value, Size | Real):
        raise InputError(f"expected a tensor of the graph or a number, not {type(value).__name__}")
    if isinstance(value, Size):
        return terms.number(value)
    return terms.number(int(value) if isinstance(value, Integral) else float(value))


def broadcast_shape(*tensors: Tensor) -> Shape:
    rank = max((len(x.shape) for x in tensors), default=0)
    shape: Shape | None = (1,) * rank
    for x in tensors:
        if (shape := descriptors.broadcast(shape or (), ranked(x, rank).shape)) is None:
            raise InputError(f"{' and '.join(map(str, tensors))} do not broadcast")
    return shape or ()


def stored_as(x: Tensor, type: DType) -> Tensor:
    """x with another type. A float is rounded to it only if it leaves its kernel."""
    if x.type != type and (x.type.is_integer or type.is_integer):
        return applied(lambda term: term, x, type=type)
    return x if x.type == type else pointwise("cast", x, type)


def stored_type(dtype: object) -> DType:
    """A boolean is a u8 that holds 0 or 1."""
    return BOOLEAN if is_boolean(dtype) else type_from(dtype)


def base_of(x: Tensor) -> Tensor:
    """What it is a view of, or itself."""
    return base_of(x.src) if x.op in VIEWS else x


def bare(x: Tensor) -> Tensor:
    """It before any reshaping."""
    return x.src if x.op == "reshape" else x


def algorithm(x: Tensor) -> str:
    """The name of the function that makes it, or nothing."""
    return str(x.options["post_op"].alg if "post_op" in x.options else x.options.get("alg", ""))


def scaling(x: Tensor) -> tuple[Tensor, float] | None:
    """What it is a multiple of, and the factor."""
    op = x.options.get("post_op")
    if not op or op.alg not in ("linear", "divide") or op.beta:
        return None
    return x.src, op.alpha if op.alg == "linear" else 1 / op.alpha


def checked(given: object) -> Tensor:
    if not isinstance(given, Tensor):
        raise InputError(f"expected a tensor of the graph, not {type(given).__name__}")
    return given


def floats(given: object) -> Tensor:
    if checked(given).type.is_integer:
        raise InputError(f"{given} holds integers; dequantize or cast it first")
    return checked(given)


def axis_of(tensor: Tensor, dim: int) -> int:
    if not -len(checked(tensor).shape) <= dim < len(tensor.shape):
        raise InputError(f"{tensor} has no dimension {dim}")
    return dim % len(tensor.shape)


def moved(x: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    """A view. That of dequantized values is taken of their codes, which a layer can then read."""
    if x.op != "dequantize":
        return view(x)
    sources = {name: view(source) for name, source in x.sources.items()}
    return made(x.op, sources["src"].shape, x.type, sources)


def ancestry(results: Iterable[Tensor]) -> list[Tensor]:
    """They and all that they are made from, each after its sources."""
    found, waiting = set(), list(results)
    while waiting:
        if (tensor := waiting.pop()) not in found:
            found.add(tensor)
            waiting += tensor.sources.values()
    return sorted(found, key=lambda tensor: tensor.number)
