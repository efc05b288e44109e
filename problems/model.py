"""A whole model: its network, its weights, and the names by which its own file knows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tilewright.problems.network import Network
from tilewright.problems.parser import parse
from tilewright.problems.ports import Cache, Port
from tilewright.problems.problem import Problem


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `tilewright.model` gives, and `tune`, `compile`, `query` and `export` take.

    `weights` has an array for each of the network's constants, which may be a read-only map of a
    file. `inputs` and `outputs` are by the model's own names, which are any text, in its own order.
    `state` names the network's arguments that last from one call to the next, such as a key-value
    cache. A context owns those, and they start as zeros.
    """

    network: Network
    weights: Mapping[str, NDArray[Any]]
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    state: tuple[str, ...] = field(default=())
    cache: Cache | None = None

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {port.type} {list(port.shape)}" for name, port in ports.items())
            for ports in (self.inputs, self.outputs)
        )
        return f"<Model {self.network.label}({inputs}) -> {outputs}>"


def problem_in(given: Problem | str | Model) -> Problem:
    """A problem, the one that a text describes, or a model's network."""
    return given.network if isinstance(given, Model) else parse(given)
