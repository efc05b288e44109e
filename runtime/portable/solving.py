"""Finding a call's sizes from the shapes of its tensors."""

from collections.abc import Mapping
from numbers import Integral

from tilewright.problems import sizes
from tilewright.problems.errors import InputError
from tilewright.runtime.portable.argument import Argument


def solve(
    ranges: Mapping[str, sizes.Range],
    arguments: Mapping[str, Argument],
    given: Mapping[str, object],
) -> dict[str, int]:
    """Each size, from the first dimension that settles it. One that none does is given by name."""
    values: dict[str, int] = {}
    origins: dict[str, str] = {}

    def settle(name: str, value: object, origin: str) -> None:
        _, low, high, _ = ranges[name]
        if not (isinstance(value, Integral) and low <= int(value) <= high):
            raise InputError(f"{origin} makes {name} {value!r}, outside its range, {low} to {high}")
        values[name], origins[name] = int(value), origin

    for name in ranges.keys() & given.keys():
        settle(name, given[name], "the call")
    dims = [
        (size, length, f"dimension {dim} of {name}")
        for name, argument in arguments.items()
        if argument.ranges and name in given
        for dim, size, length in _dimensions(argument, given[name])
        if isinstance(size, sizes.Size)
    ]
    for size, length, origin in dims * 2:
        if len(unknown := size.ranges.keys() - values.keys()) == 1:
            (name,) = unknown
            rest = sizes.evaluated(size, values)
            start = sizes.evaluated(rest, {name: 0})
            step = sizes.evaluated(rest, {name: 1}) - start
            if step and rest == start + step * sizes.named(ranges[name]):
                settle(name, (length - start) // step, origin)
    if missing := ranges.keys() - values.keys():
        name = min(missing)
        holders = ", ".join(a.name for a in arguments.values() if name in a.ranges and a.read)
        raise InputError(f"no dimension gives the size {name}; pass {holders}, or {name}= too")
    for size, length, origin in dims:
        if (expected := sizes.evaluated(size, values)) != length:
            known = " and ".join(f"{origins[n]} makes {n} {values[n]}" for n in size.ranges)
            raise InputError(f"{origin} is {length}, but must be {size}, here {expected}: {known}")
    return values


def _dimensions(argument: Argument, value: object) -> list[tuple[int, int, int]]:
    """Its dimensions, each with its size and the value's. A loose shape may lack those of 1."""
    shape, wanted = getattr(value, "shape", ()), list(enumerate(argument.shape))
    if len(shape) != len(wanted) and argument.loose:
        wanted = [(dim, size) for dim, size in wanted if size != 1]
    if len(shape) == len(wanted):
        return [(dim, size, int(n)) for (dim, size), n in zip(wanted, shape, strict=True)]
    if argument.loose or argument.four_bit:
        return []
    raise InputError(f"{argument.name} has shape {tuple(shape)}; expected {argument.shape}")
