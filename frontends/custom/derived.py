"""Operators that are made of others: fused with their neighbours, or parts of a gradient."""

import zlib
from collections.abc import Callable, Sequence

from tilewright.frontends.custom.operator import Operator
from tilewright.problems.drivers import DRIVERS


def derived(
    base: Operator,
    kind: str,
    function: Callable[..., object],
    tensors: Sequence[str],
    form: str | None = None,
) -> Operator:
    """One without options, on a stock schedule. `function` is frozen data, whose repr names it."""
    changes = {"function": function, "tensors": list(tensors), "constants": (), "keywords": {}}
    changes |= {"schedules": {}, "written": {}, "form": form, "reference": None, "inputs": None}
    return _variant(base, f"{kind}_{zlib.crc32(repr(function).encode()):08x}", changes)


def with_constants(base: Operator, constants: Sequence[str]) -> Operator:
    """The same operator, which packs just these inputs."""
    if tuple(constants) == base.constants:
        return base
    mask = sum(1 << base.tensors.index(name) for name in constants)
    return _variant(base, f"packing{mask}", {"constants": tuple(constants)})


def _variant(base: Operator, suffix: str, changes: dict[str, object]) -> Operator:
    made = object.__new__(Operator)
    vars(made).update(vars(base), **changes, name=f"{base.name}_{suffix}")
    DRIVERS[made.name] = made
    return made
