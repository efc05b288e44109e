"""The values of a schedule's knobs."""

from collections.abc import Iterator, Mapping
from typing import Any

Value = int | str


class Config(Mapping[str, Value]):
    """Plain named values: `schedule`, then one for each of its knobs, also as attributes."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"the config has no knob named {name!r}")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self._values.items())
