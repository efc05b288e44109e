"""Contractions on CUDA cores: strict float32, what wgmma cannot express, and GPUs before Hopper.

Threads evaluate both factors, however they are declared, into tiles of shared memory, one step
ahead of the outer products that each then adds to its own few rows and columns.
"""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.evaluate import Evaluator, offset_of
from tilewright.dsl.cuda.ir import Registers, all_of, cast, let, loop, when
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.reductions import first_step, scaled
from tilewright.dsl.cuda.tiles import Tiling
from tilewright.dsl.expr import Expr
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.runtime.config import Config
from tilewright.schedules.space import Space
from tilewright.targets.cuda.hardware import ceil_div

_SIDE, _THREADS = 16, 256
_RUN = 4  # neighbouring rows or columns of one thread, which one load fetches


def schedule(declaration: Declaration, space: Space, config: Config) -> CudaProgram:
    op, program = Contraction.of(declaration), CudaProgram(declaration, space.machine, "cuda cores")
    scales = op.a.scale, op.b.scale
    exact = op.a.is_integer and op.b.is_integer and not op.run_of(*scales)
    type = "int32" if exact else "float32"
    factors = [factor.unscaled() if exact else factor.value() for factor in (op.a, op.b)]
    total = tirx.Var("total", type)
    result, dst = op.finish(scaled(total, *(scales if exact else ()))), program.places[op.output]
    sizes, steps = (
        (op.batch.size, op.m.size, op.n.size),
        ceil_div(op.k.size, config.depth),
    )
    tiling = Tiling(sizes, config.rows, config.columns, steps, band=8)

    with program.grid(tiling.blocks, _THREADS, resident=2) as grid, tiling.each(grid) as corner:
        evaluate, batch = program.evaluator(grid), op.batch.at(corner.batch)
        left, right = panels = [
            _Panel(
                evaluate,
                op,
                factors[0],
                op.m,
                batch,
                corner.row,
                config.rows,
                config.depth,
                type,
            ),
            _Panel(
                evaluate,
                op,
                factors[1],
                op.n,
                batch,
                corner.column,
                config.columns,
                config.depth,
                type,
            ),
        ]
        rows, columns = left.own(grid.thread // _SIDE), right.own(grid.thread % _SIDE)
        sums = [Registers(len(columns), type, 0) for _ in rows]
        grid.admit_next()
        grid.await_inputs()
        for panel in panels:
            panel.fetch(0)
        with loop(0, steps) as step:
            for panel in panels:
                panel.publish(step)
            ptx.sync_block()
            for panel in panels:
                panel.fetch(step + 1)
            for k in range(config.depth):
                ys = right.read(step, k, columns)
                for row, x in zip(sums, left.read(step, k, rows), strict=True):
                    for j, y in enumerate(ys):
                        row[j] += x * y
        for each, row in zip(sums, (corner.row + i for i in rows), strict=True):
            for value, column in zip(each, (corner.column + j for j in columns), strict=True):
                known = batch | op.m.at(row) | op.n.at(column) | {total: value}
                exists = True if op.where is None else evaluate(op.where, known)
                with when(all_of(row < op.m.size, column < op.n.size, exists)):
                    offset = evaluate(offset_of(dst.spec, op.at), known)
                    evaluate.store(dst, offset, [evaluate(result, known)])
    return program


class _Panel:
    """Two buffers of `depth` lines, each with a factor at `size` rows or columns from `first`."""

    def __init__(
        self,
        evaluate: Evaluator,
        op: Contraction,
        factor: Expr,
        outer: Axes,
        batch: dict[Expr, Expr],
        first: Expr,
        size: int,
        depth: int,
        type: str,
    ) -> None:
        self._evaluate, self._op, self._factor = evaluate, op, factor
        self._size, self._depth, self._pitch = size, depth, 4 * (size + _RUN)
        self._address = evaluate.grid.shared(2 * depth * self._pitch)
        flat = [evaluate.grid.thread + i for i in range(0, size * depth, _THREADS)]
        if first_step(evaluate.place, factor, [*op.k.extents][-1]) == 1:
            self._spots = [(i // depth, i % depth) for i in flat]
        else:  # Neighbouring threads read neighbouring elements.
            self._spots = [(i % size, i // size) for i in flat]
        last = outer.size - 1
        self._known = [batch | outer.at(let(tirx.min(first + i, last))) for i, _ in self._spots]
        self._fetched = Registers(len(flat), type)

    def own(self, position: Expr) -> list[Expr]:
        """The rows or columns of the thread at a position along the block's side."""
        starts = range(0, self._size, _SIDE * _RUN)
        return [position * _RUN + (start + i) for start in starts for i in range(_RUN)]

    def fetch(self, step: Expr) -> None:
        depth, type = self._op.k, self._fetched.type
        for i, ((_, k), known) in enumerate(zip(self._spots, self._known, strict=True)):
            k = let(step * self._depth + k)
            value = cast(type, self._evaluate(self._factor, known | depth.at(k)))
            self._fetched[i] = tirx.if_then_else(k < depth.size, value, cast(type, 0))

    def publish(self, step: Expr) -> None:
        for (i, k), value in zip(self._spots, self._fetched, strict=True):
            ptx.store("shared", self._line(step, k) + 4 * i, [value])

    def read(self, step: Expr, k: int, own: Sequence[Expr]) -> list[Expr]:
        runs = (self._line(step, k) + 4 * i for i in own[::_RUN])
        return [x for run in runs for x in ptx.load("shared", run, _RUN, self._fetched.type)]

    def _line(self, step: Expr, k: Expr) -> Expr:
        return self._address + (step % 2 * self._depth + k) * self._pitch
