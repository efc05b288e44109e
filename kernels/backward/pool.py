"""The gradient of pooling. Each pixel gathers from the windows that it is in, so none is raced for.

A maximum's gradient goes to the first of its window's greatest elements, which is found again.
As in PyTorch, it goes to the last NaN if the window has any.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import prod

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, all_of, cast, compute, guarded, index, read, type_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.reductions import identity_of, reduced
from tilewright.kernels.pool import divisor
from tilewright.problems.drivers.pool import Pooling
from tilewright.problems.drivers.window import extent
from tilewright.problems.gradient import Gradient

MOST_WRITTEN_OUT = 9
"""A sum over so few windows is written term by term, which needs no pass of its own."""


def _number(pool: Pooling, tap: Sequence[Expr]) -> Expr:
    """A tap's position in the kernel."""
    flat = sum(t * prod(pool.kernel[axis + 1 :]) for axis, t in enumerate(tap))
    return cast(flat, "int32")


def _winners(pool: Pooling, src: Tensor) -> Tensor:
    """For each window, the number of its first greatest tap, or -1 less that of its last NaN."""

    def over_taps(name: str, reducer: Callable[..., Expr], value: Callable[..., Expr]) -> Tensor:
        def term(at: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
            axes = zip(at[2:], pool.strides, tap, pool.dilations, pool.padding, strict=True)
            place = [o * stride + t * gap - left for o, stride, t, gap, (left, _) in axes]
            ends = zip(place, pool.src.shape[2:], pool.padding, strict=True)
            inside = all_of(tirx.And(x >= 0, x < size) for x, size, pad in ends if max(pad) > 0)
            found = value(read(src, *at[:2], *place), at, tap)
            return guarded(inside, found, identity_of(reducer, type_of(found)))

        return reduced(pool.dst.shape, pool.kernel, term, name, reducer)

    peaks = over_taps("peaks", tirx.Max, lambda x, at, tap: x)

    def candidate(x: Expr, at: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
        number = _number(pool, tap)
        real = tirx.Select(x < read(peaks, *at), tirx.max_value("int32"), number)
        return tirx.Select(tirx.isnan(x), -1 - number, real)

    return over_taps("winners", tirx.Min, candidate)


def declare(problem: Gradient[Pooling]) -> Declaration:
    pool, inputs = problem.forward, placeholders(problem)
    dy, outputs = inputs["diff_dst"], pool.dst.shape[2:]
    covered = list(map(extent, pool.kernel, pool.dilations))
    overlaps = [-(-e // stride) for e, stride in zip(covered, pool.strides, strict=True)]
    if pool.alg == "max":
        winners = _winners(pool, inputs["src"])
    else:
        taps = divisor(pool)
        dy = compute(pool.dst.shape, lambda *at: inputs["diff_dst"](*at) / taps(at), "shares")

    def term(at: Sequence[Expr], back: Sequence[Expr]) -> Expr:
        """What comes from the window so many `back` from the last that starts by this pixel."""
        window, tap, conditions = [], [], []
        for axis, x in enumerate(at[2:]):
            stride, gap, x = pool.strides[axis], pool.dilations[axis], x + pool.padding[axis][0]
            window.append(
                back[axis] if outputs[axis] < overlaps[axis] else x // stride - back[axis]
            )
            offset = x - window[-1] * stride
            tap.append(offset // gap)
            conditions += [window[-1] >= 0, window[-1] < outputs[axis]]
            conditions += [offset >= 0, offset < covered[axis], tirx.EQ(offset % gap, index(0))]
        value = read(dy, *at[:2], *window)
        if pool.alg == "max":
            winner = read(winners, *at[:2], *window)
            won = tirx.EQ(tirx.Max(winner, -1 - winner), _number(pool, tap))
            value = tirx.Select(won, value, tirx.const(0, type_of(value)))
        return guarded(all_of(conditions), value)

    counts = list(map(min, overlaps, outputs))

    def written_out(*at: Expr) -> Expr:
        steps = product(*(map(index, range(count)) for count in counts))
        return reduce(operator.add, (term(at, back) for back in steps))

    few = prod(counts) <= MOST_WRITTEN_OUT
    value = written_out if few else reduced(pool.src.shape, counts, term, "gathered")
    return Declaration(problem, {"diff_src": compute(pool.src.shape, value, "result")})
