"""Finding the sizes in which an operator can be general, for callers that give it any shapes."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress

from tilewright.frontends.custom.nodes import Call
from tilewright.problems.custom import Custom
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import Size, evaluated
from tilewright.problems.tensor import TensorSpec

_FLOORS = (1, 32)
"""Where a range may begin. A window does not fit the least sizes."""

Dims = Sequence[Sequence[Hashable]]
"""For each input, a key for each dimension. Dimensions that have one key are always equal."""


def widened(
    call: Call,
    dims: Dims,
    types: Sequence[DType],
    values: Mapping[Hashable, int],
    varying: Iterable[Hashable],
    high: int,
) -> tuple[Custom, dict[Hashable, int]]:
    """The problem with a size up to `high` for as many `varying` keys as the operator allows, and
    the size or the number of each key. Mistakes at the given `values` are raised."""

    def traced(sizes: Mapping[Hashable, int]) -> Custom:
        shapes = (tuple(sizes[key] for key in keys) for keys in dims)
        specs = map(TensorSpec.plain, shapes, types)
        return call.problem(dict(zip(call.operator.tensors, specs, strict=True)))

    def agrees(problem: Custom, sizes: Mapping[Hashable, int]) -> bool:
        """The type of an output that is made of indices follows its range."""
        lows = {name: each.low for name, each in problem.ranges.items()}
        least = traced({key: evaluated(size, lows) for key, size in sizes.items()})
        return len({tuple(s.type for s in p.outputs.values()) for p in (best, least, problem)}) == 1

    best, known = traced(values), dict(values)
    keys = [key for key in dict.fromkeys(varying) if 1 <= values[key] <= high]
    for group in [keys, *([key] for key in keys)]:
        for low in _FLOORS if len(group) == 1 else _FLOORS[:1]:
            if group and not isinstance(known[group[0]], Size):
                new = {k: Size(f"size{keys.index(k)}", min(low, values[k]), high) for k in group}
                with suppress(InputError):
                    if agrees(problem := traced(known | new), known | new):
                        best, known = problem, known | new
    return best, known
