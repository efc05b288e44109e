"""Where the lanes of a vector, or the threads of a warp, should lie in `Lines`."""

from collections.abc import Callable, Sequence
from math import prod

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    constant_of,
    index,
    reads_in,
    simplify,
    substitute,
    variables,
)
from tilewright.dsl.patterns.lines import Lines
from tilewright.dsl.patterns.sweeps import Carry, accesses
from tilewright.problems.sizes import typical
from tilewright.problems.tensor import TensorSpec

Specs = Callable[[str | Tensor], TensorSpec]
_LONGEST_STEP = 4


def runs_along(spec: TensorSpec, at: Sequence[Expr], var: Var) -> bool:
    """Whether a variable moves an access only within its innermost dimension, by small steps,
    and not by data."""
    moving = [d for d, i in enumerate(at) if var in variables(i)]
    inner = [d for d in spec.order if spec.shape[d] != 1][-1:]
    if not moving or moving != inner or reads_in(position := at[moving[0]]):
        return False
    first = dict.fromkeys(variables(position), index(0))
    step = substitute(position, first | {var: index(1)}) - substitute(position, first)
    return abs(constant_of(simplify(step)) or 0) <= _LONGEST_STEP


def best_lanes(op: Lines, specs: Specs, lanes: int, along: bool | None = None) -> Var | None:
    """The variable across whose lines the lanes should lie, or None if along each line's sweeps.

    It is what takes the fewest accesses, where a vector is one and any other is one for each lane.
    With `along`, only that kind is considered, if there is one.
    """

    def cost(across: Var | None) -> float:
        total = 0.0
        for step, around in op.walk():
            times = typical(op.count * prod(sweep.extent for sweep in around))
            var, length = across, op.extents[across] if across is not None else 1
            if across is None and around and around[-1].takes_lanes:
                var, length = around[-1].var, around[-1].extent
            share = 1 / max(1, min(typical(length), lanes))
            for target, at in accesses(step):
                is_one = (
                    var is None or var not in variables(at) or runs_along(specs(target), at, var)
                )
                total += times * (share if is_one else 1)
            if isinstance(step, Carry):  # Along a line, a tree over the lanes takes several steps.
                trees = (
                    0
                    if across is not None
                    else share
                    if step.is_scan
                    else 1 / max(1, typical(length))
                )
                total += times * len(step.state) * (share + trees * lanes.bit_length())
        return total

    choices: list[Var | None] = [*reversed(op.extents)] * (along is not True)
    return min([None, *choices] if along is not False or not choices else choices, key=cost)
