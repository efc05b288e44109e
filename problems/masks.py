"""Masks: bit d is set if an operand varies along dimension d, counted from the left."""

from tilewright.problems import values
from tilewright.problems.tensor import Shape

ALL = (1 << values.MAX_RANK) - 1

POLICIES = {
    "common": 0,
    "host_scalar": 0,
    "per_oc": 2,
    "per_ocic": 3,
    "per_dim_0": 1,
    "per_dim_1": 2,
    "per_dim_01": 3,
    "per_dim_2": 4,
    "per_dim_3": 8,
    "per_tensor": ALL,
}


def read(text: str, policies: dict[str, int]) -> int:
    """A mask written as an integer or as the name of a policy."""
    if text[:1].isdigit():
        return values.integer(text)
    return policies[values.word(text, policies)]


def of(shape: Shape) -> int:
    """The mask of the dimensions that do not broadcast."""
    return sum(1 << dim for dim, size in enumerate(shape) if size != 1)


def apply(mask: int, shape: Shape) -> Shape:
    """The shape of an operand that varies as `mask` says over a tensor of `shape`."""
    return tuple(size if mask >> dim & 1 else 1 for dim, size in enumerate(shape))
