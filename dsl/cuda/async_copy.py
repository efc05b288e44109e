"""Operands that a block's threads copy to shared memory with `cp.async`, some steps ahead."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.operands import copied
from tilewright.dsl.cuda.warp_mma import CHUNK, WarpTile
from tilewright.dsl.expr import Expr, all_of, as_read, cast, guarded, index, variable, variables
from tilewright.dsl.gpu.evaluate import is_contiguous
from tilewright.dsl.gpu.grid import carrier
from tilewright.dsl.gpu.loops import Loops, is_constant
from tilewright.dsl.gpu.statements import Registers, bind, loop, select, when
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.dsl.patterns.grouped import GroupedContraction
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.targets.cuda.hardware import LINE
from tilewright.targets.sizes import ceil_div


class AsyncOperand:
    """A contraction's "a" or "b", which threads load in tiles of `size` rows or columns by
    `k_tile`. Make it before the launch.

    An argument of that `type` is read where it lies if it has aligned runs of 16 bytes along K or,
    unless it has 8 bits, along M or N. That includes the padded windows of a convolution. Anything
    else, and any constant, is first copied by a launch of its own, as in `Loops.operand`.
    """

    def __init__(
        self, loops: Loops[Grid], op: Contraction, which: str, type: DType, size: int, k_tile: int
    ) -> None:
        if which not in ("a", "b"):
            raise InputError(f'an operand is "a" or "b", not {which!r}')
        factor, outer = (op.a, op.m) if which == "a" else (op.b, op.n)
        self.type, self.size, self.k_tile = type, size, k_tile
        self.k_tiles, self._lanes = ceil_div(op.k.size, k_tile), CHUNK * 8 // type.bits
        self._axes, self._inside, self.transposed = (op.batch, outer, op.k), factor.inside, False
        stays = isinstance(op, GroupedContraction) or not is_constant(op, factor.quantized)
        if (found := as_read(factor.quantized)) and factor.type is type and stays:
            self._place, self._at = loops.place(found[0]), found[1]
            if self._runs_along(op.k):
                return
            if type.bits > 8 and self._runs_along(outer):
                self.transposed = True
                return
        element = guarded(factor.inside, factor.quantized)
        self._place = copied(loops, op, element, outer, op.k, type, k_tile).matrix.place
        batch, line, k = (variable(name) for name in ("batch", "line", "k"))
        self._axes = Axes({batch: op.batch.size}), Axes({line: outer.size}), Axes({k: op.k.size})
        self._at, self._inside = (
            [batch if self._place.spec.shape[0] != 1 else index(0), line, k],
            None,
        )

    @property
    def nbytes(self) -> int:
        """The shared memory that a tile takes."""
        return self.size * self.k_tile * self.type.bits // 8

    def tile(self, address: Expr) -> WarpTile:
        """A tile at an address in shared memory, from which warps load their fragments."""
        return WarpTile(address, self.type, self.size, self.k_tile, self.transposed)

    def load(
        self,
        grid: Grid,
        address: Expr,
        at: Sequence[Expr],
        end: Expr | None = None,
        k_end: Expr | None = None,
    ) -> None:
        """In all of a block's threads, start filling a tile from `at`: a batch index, a row or
        column, and a position along K. What lies past the operand, or from row or column `end` or
        position `k_end` on, is not read and arrives as zeros."""
        tile, evaluate, (batch, *axes) = self.tile(address), grid.evaluate, self._axes
        ends = [
            given if given is not None else each.size if each.size % step else None
            for given, each, step in zip((end, k_end), axes, (self.size, self.k_tile), strict=True)
        ]
        sides = list(zip(axes, at[1:], ends, strict=True))
        (lines, top, bottom), (elements, left, right) = sides[:: -1 if self.transposed else 1]
        per_line = tile.width // CHUNK
        count, regular = tile.lines * per_line, grid.threads % (8 * per_line) == 0
        for first in range(0, count, grid.threads):
            own, moved = (grid.thread, first // per_line) if regular else (grid.thread + first, 0)
            line = bind(top + own // per_line + moved)
            element = bind(left + own % per_line * self._lanes)
            known = batch.at(cast(at[0], "int32")) | lines.at(line) | elements.at(element)
            size = cast(CHUNK, "int32")
            if right is not None:
                rest = cast(tirx.max(tirx.min(right - element, self._lanes), 0), "int32")
                size = rest * (self.type.bits // 8)
            inside = None if self._inside is None else evaluate(self._inside, known)
            if (wanted := all_of([None if bottom is None else line < bottom, inside])) is not None:
                size = select(wanted, size, 0)
            offset = evaluate.offset(self._place, self._at, known)
            with when(None if first + grid.threads <= count else grid.thread < count - first):
                ptx.run(
                    f"cp.async.cg.shared.global.L2::128B [%0], [%1], {CHUNK}, %2",
                    tile.at(own // per_line, own % per_line * CHUNK, moved),
                    grid.address(self._place, offset, carrier(self.type)),
                    size,
                )

    def _runs_along(self, axes: Axes) -> bool:
        moving = [var for var, extent in axes.extents.items() if extent not in (0, 1)]
        if not moving or (self._inside is not None and moving[-1] in variables(self._inside)):
            return False
        whole = len(moving) == 1 or axes.extents[moving[-1]] % self._lanes == 0
        return whole and is_contiguous(self._place.spec, self._at, moving[-1], self._lanes)


class AsyncPipeline:
    """A circular buffer of `stages` of `size` bytes in shared memory, which all of a block's
    threads fill with `AsyncOperand.load` and then read, as CUTLASS's multistage mainloop does."""

    def __init__(self, grid: Grid, stages: int, size: int) -> None:
        if stages < 2:
            raise InputError(f"a pipeline of copies needs at least two stages, not {stages}")
        self._grid, self.stages, self._size = grid, stages, ceil_div(size, LINE) * LINE
        self._start = grid.shared(stages * self._size, LINE)

    def __getitem__(self, stage: Expr) -> Expr:
        return self._start + stage * self._size

    @contextmanager
    def each(
        self, first: Expr, end: Expr, load: Callable[[Expr, Expr], None]
    ) -> Iterator[tuple[Expr, Expr]]:
        """Run the body for each step, with the address of the stage that `load(step, address)`
        has filled for it. Loads run `stages - 1` steps ahead.

            with pipeline.each(0, k_tiles, load) as (step, address): ...

        Copies that were started before it have also arrived by the first step. After it, the
        stages are free again.
        """
        ahead, stage = self.stages - 1, Registers(1, "int32", 0)

        def start(step: Expr, address: Expr) -> None:
            with when(cast(step, "int32") < end):
                load(step, address)
            ptx.run("cp.async.commit_group")

        for i in range(ahead):
            start(first + i, self[i])
        with loop(first, end) as step:
            ptx.run(f"cp.async.wait_group {ahead - 1}")
            self._grid.sync()
            start(bind(step + ahead), bind(self[select(stage[0] == 0, ahead, stage[0] - 1)]))
            yield step, bind(self[stage[0]])
            stage[0] = select(stage[0] == ahead, 0, stage[0] + 1)
        self.wait()

    def wait(self) -> None:
        """Wait until all the copies that any of the block's threads has started have arrived."""
        ptx.run("cp.async.wait_all")
        self._grid.sync()
