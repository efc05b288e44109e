"""A model's own inputs and outputs."""

from typing import NamedTuple


class Port(NamedTuple):
    """What the model's file calls one thing is its network's `argument`.

    `shape` and `type`, which is NumPy's name, are the model's own: the argument has a shape of
    (1,) for a scalar, and holds `bool` as `uint8`. Both are row-major. An input that indexes a
    table has `limits`: the least and the greatest value that a caller may give.
    """

    argument: str
    shape: tuple[int, ...]
    type: str
    limits: tuple[int, int] | None = None


class Cache(NamedTuple):
    """A decoder's keys and values, which are state with room for `capacity` tokens.

    A context gives the network's size named `past` the number that it holds. Each call adds
    `tokens` to each of `batch` sequences. Those two may be sizes.
    """

    past: str
    capacity: int
    tokens: int
    batch: int
