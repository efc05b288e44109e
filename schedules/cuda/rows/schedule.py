"""Softmax and layer normalization, reading and writing each element once.

A team of threads loads a row into registers, takes each of the declaration's reductions over it in
turn, and computes the outputs from what it holds.
"""

from math import prod

from tvm import tirx

from tilewright.dsl.cuda.evaluate import Evaluator, is_contiguous, offset_of
from tilewright.dsl.cuda.ir import all_of, cast, let, unravel, when
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.reductions import Totals
from tilewright.dsl.cuda.stages import axes_of
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    element,
    index,
    inline,
    is_argument,
    map_reads,
    substitute,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.patterns.matching import require, same
from tilewright.runtime.config import Config
from tilewright.schedules.cuda.rows.space import CudaRowsSpace
from tilewright.targets.cuda.hardware import ceil_div


def schedule(declaration: Declaration, space: CudaRowsSpace, config: Config) -> CudaProgram:
    program = CudaProgram(declaration, space.machine, "cuda cores")
    dst, team, lanes = program.places["dst"], config.team, space.lanes
    at = axes_of(declaration.outputs["dst"])
    along, others = at[space.axis], [d for d in dst.spec.order if d != space.axis]
    row = _Row(along, dict(zip(at, dst.spec.shape, strict=True)))
    value = row.read(declaration.outputs["dst"](*at))
    saved = {n: row.read(t(*at[: t.ndim])) for n, t in declaration.outputs.items() if n != "dst"}
    sizes = [dst.spec.shape[d] for d in others]

    with program.grid(ceil_div(prod(sizes) * team, config.threads), config.threads) as grid:
        evaluate, member = program.evaluator(grid), grid.thread % team
        number = (
            cast(evaluate.index_type, grid.block) * (grid.threads // team) + grid.thread // team
        )
        position = unravel(tirx.min(number, prod(sizes) - 1), sizes)
        known = {at[d]: let(i) for d, i in zip(others, position, strict=True)}
        grid.admit_next()
        grid.await_inputs()

        held = []  # For each of a thread's vectors: whether it exists, and its lanes.
        for first in range(0, space.vectors, team):
            exists = member + first < space.vectors if first + team > space.vectors else True
            start = known | {along: let(tirx.min(member + first, space.vectors - 1) * lanes)}
            held.append((exists, row.load(evaluate, start, lanes)))

        for result, combiner, term in row.reductions:
            totals = Totals(evaluate, combiner)
            for exists, each in held:
                for lane in each:
                    x = evaluate(term, lane | known)
                    totals.add(
                        [x if exists is True else tirx.Select(exists, x, *totals.identities)]
                    )
            totals.share(team)
            known[result] = let(totals.values[0])

        width = lanes if is_contiguous(dst.spec, at, along, lanes) else 1
        for exists, each in held:
            more = evaluate.lanes(value, each[0] | known, along, lanes)
            with when(all_of(exists, number < prod(sizes))):
                values = [let(evaluate(value, a | b)) for a, b in zip(more, each, strict=True)]
                for i in range(0, lanes, width):
                    offset = let(evaluate(offset_of(dst.spec, at), each[i]))
                    evaluate.store(dst, offset, values[i : i + width])
        with when(all_of(member == 0, number < prod(sizes))):
            for name, statistic in saved.items():
                place = program.places[name]
                offset = evaluate(offset_of(place.spec, at[: len(place.spec.shape)]), known)
                evaluate.store(place, offset, [evaluate(statistic, known)])
    return program


class _Row:
    """Rewrites expressions so that each reduction is a variable, and src is one shared read."""

    def __init__(self, along: Var, extents: dict[Var, int]) -> None:
        self._along, self._extents, self._src = along, extents, None
        self._results: dict[Tensor, Var] = {}
        self.reductions: list[tuple[Var, object, Expr]] = []
        """The result, combiner and term of each, after those that it needs."""

    def read(self, value: Expr) -> Expr:
        return map_reads(inline(value), self._replace)

    def load(
        self, evaluate: Evaluator, start: dict[Expr, Expr], lanes: int
    ) -> list[dict[Expr, Expr]]:
        each = evaluate.lanes(self._src, start, self._along, lanes)
        return [lane | {self._src: let(evaluate(self._src, lane))} for lane in each]

    def _replace(self, tensor: Tensor, at: list[Expr]) -> Expr | None:
        if is_argument(tensor):
            if tensor.name != "src":
                return None
            self._src = tensor(*at) if self._src is None else self._src
            require(same(tensor(*at), self._src, self._extents), "all read one element of src")
            return self._src
        row = [index(0) if var.same_as(self._along) else var for var in self._extents]
        require(same(tensor(*at), tensor(*row), self._extents), f"only its row reads {tensor.name}")
        if tensor not in self._results:
            node = element(tensor, at)
            whole = list(extents_of(node).values()) == [self._extents[self._along]]
            require(whole, f"{tensor.name} runs along a whole row")
            term = self.read(substitute(node.source[0], {node.axis[0].var: self._along}))
            self._results[tensor] = tirx.Var(tensor.name, str(tensor.dtype))
            self.reductions.append((self._results[tensor], node.combiner, term))
        return self._results[tensor]
