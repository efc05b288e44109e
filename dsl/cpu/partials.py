"""Sharing a sum among threads: each adds up one run of it, and a last region adds up the runs."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tilewright.dsl.cpu.builder import Builder
from tilewright.dsl.expr import (
    Expr,
    Store,
    Var,
    all_of,
    cast,
    map_reads,
    simplify,
    type_of,
    variable,
)
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.matching import require
from tilewright.targets.sizes import ceil_div


class PartialSums:
    """Scratch memory that holds a tensor of sums, of this `shape` and `type`, for each run."""

    def __init__(self, loops: Builder, runs: int, shape: Sequence[int], type: str) -> None:
        self._memory, self._runs = loops.memory, runs
        self.tensor = loops.memory.allocate("partial_sums", (runs, *shape), type)

    def store(self, run: Expr, at: Sequence[Expr], value: Expr) -> Store:
        """The statement that writes one run's sum, for `loops.output`."""
        return self._memory.store(self.tensor.name, [run, *at], value)

    def total(self, *at: Expr) -> Expr:
        """A whole sum, for a later region. Its runs are added in order, so results repeat."""
        return reduce(operator.add, (self.tensor(run, *at) for run in range(self._runs)))


def rfactor(
    loops: Builder, op: Contraction, runs: int, layout: Sequence[Var], outermost: bool = False
) -> tuple[Contraction, Expr]:
    """Cut K into equal runs, which threads can share as one more batch axis, as Halide's does.

        for m, n, k:                        for run, m, n, k in the run:
            sum[m, n] += a * b        ->        partial[run, m, n] += a * b
                                            total[m, n] = partial[0, m, n] + partial[1, m, n] + ...

    It returns the contraction that stores the partial sums, and `total` as an expression in the
    axes of `op`, for a last region to finish and store. The partial sums lie in the order of the
    axes in `layout`. The run is the innermost batch axis, unless it is to be `outermost`.

    Scales that hold over all of K wait for the total, so that integers still add up exactly.
    Floats without scales may have any K: the last run is padded with zeros.
    """
    plain = all(f.zero is None and f.scale is None and not f.is_integer for f in (op.a, op.b))
    require(runs > 0 and (plain or op.k.size % runs == 0), f"the sum falls into {runs} equal runs")
    run, length = variable("run"), ceil_div(op.k.size, runs)
    k = variable("k") if len(op.k.extents) > 1 else next(iter(op.k.extents))
    scales = []

    def in_run(factor: Factor) -> Factor:
        if factor.scale is not None and not op.run_of(factor.scale):
            scales.append(factor.scale)
            factor = replace(factor, scale=None)
        factor = factor.moved(op.k.at(k + run * length))
        if op.k.size % runs:
            factor = replace(factor, inside=all_of([factor.inside, k + run * length < op.k.size]))
        # Only in simplified indices can the groups of K be told.
        zero, scale = map_reads([factor.zero, factor.scale], lambda t, at: t(*map(simplify, at)))
        return replace(factor, zero=zero, scale=scale)

    a, b = in_run(op.a), in_run(op.b)
    exact = all(factor.is_integer and factor.scale is None for factor in (a, b))
    type = "int32" if exact else "float64" if type_of(op.total) == "float64" else "float32"
    partial = PartialSums(loops, runs, [op.extents[var] for var in layout], type)
    batch = {run: runs, **op.batch.extents} if outermost else {**op.batch.extents, run: runs}
    total, roles = variable("total", type), (Axes(batch), op.m, op.n, Axes({k: length}))
    each = Contraction(op.problem, partial.tensor.name, [run, *layout], *roles, a, b, total, total)
    return each, reduce(operator.mul, scales, cast(partial.total(*layout), type_of(op.total)))
