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
