"""What the meaning and the lowering of a tensor intrinsic are written in."""

from tvm import ir, tirx

from tilewright.dsl.cpu.dims import check
from tilewright.dsl.expr import Expr, Load, Store, expect, index, lanes_of


def vector(element: Expr, lanes: int) -> Expr:
    """The `lanes` elements of an operand that start at this one, as in `vector(b[0], 16)`."""
    check(isinstance(element, ir.TensorLoad), "vector takes an element of an operand, as in b[0]")
    element = expect(element, Load)
    *outer, last = map(index, element.indices)
    return tirx.BufferLoad(element.source, [*outer, tirx.Ramp(last, index(1), lanes)])


def splat(value: Expr, lanes: int) -> Expr:
    """A vector with this value in each of its lanes."""
    return tirx.Broadcast(value, lanes)


def store(place: Expr, value: Expr) -> Store:
    """The statement `place = value`, for an element of an operand or a `vector` of them."""
    check(
        isinstance(place, ir.TensorLoad) and lanes_of(place) == lanes_of(value),
        "store takes an element or a vector of an operand, and a value of as many lanes",
    )
    place = expect(place, Load)
    return tirx.BufferStore(place.source, value, list(place.indices))
