"""Softmax and layer normalization, reading and writing each element once.

A team of threads loads a row into registers, takes each of the declaration's reductions over it in
turn, and computes the outputs from what it holds.
"""

from math import prod

from tvm import tirx

from tilewright.dsl.cuda.evaluate import is_contiguous, offset_of
from tilewright.dsl.cuda.ir import all_of, cast, let, unravel, when
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.reductions import Totals
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.rows import Rows
from tilewright.runtime.config import Config
from tilewright.schedules.cuda.rows.space import CudaRowsSpace
from tilewright.targets.cuda.hardware import ceil_div


def schedule(declaration: Declaration, space: CudaRowsSpace, config: Config) -> CudaProgram:
    program = CudaProgram(declaration, space.machine, "cuda cores")
    dst, team, lanes = program.places["dst"], config.team, space.lanes
    op = Rows(declaration, "reductions", space.axis)
    at, along = op.at, op.at[space.axis]
    others = [d for d in dst.spec.order if d != space.axis]
    src, (value, *terms) = op.shared_read("src", [op.result, *(each.value for each in op.values)])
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
            each = evaluate.lanes(src, start, along, lanes)
            held.append((exists, [lane | {src: let(evaluate(src, lane))} for lane in each]))

        for statistic, term in zip(op.values, terms, strict=True):
            assert statistic.reduction is not None
            totals = Totals(evaluate, statistic.reduction.combiner)
            for exists, each in held:
                for lane in each:
                    x = evaluate(term, lane | known)
                    totals.add(
                        [x if exists is True else tirx.Select(exists, x, *totals.identities)]
                    )
            totals.share(team)
            known[statistic.var] = let(totals.values[0])

        width = lanes if is_contiguous(dst.spec, at, along, lanes) else 1
        for exists, each in held:
            more = evaluate.lanes(value, each[0] | known, along, lanes)
            with when(all_of(exists, number < prod(sizes))):
                values = [let(evaluate(value, a | b)) for a, b in zip(more, each, strict=True)]
                for i in range(0, lanes, width):
                    offset = let(evaluate(offset_of(dst.spec, at), each[i]))
                    evaluate.store(dst, offset, values[i : i + width])
        with when(all_of(member == 0, number < prod(sizes))):
            for name, (where, saved) in op.saved.items():
                place = program.places[name]
                offset = evaluate(offset_of(place.spec, where), known)
                evaluate.store(place, offset, [evaluate(saved, known)])
    return program
