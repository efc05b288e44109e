"""Tiles that the blocks of a persistent launch take as they become free."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.pipeline import Barriers, PipelineState
from tilewright.dsl.expr import Expr
from tilewright.dsl.gpu.statements import Registers, bind

_SLOTS = 4


class TileQueue:
    """For tiles whose work is uneven. Make it before `init_pipelines`.

    `counter` is the address of an s32 in device memory, which an earlier launch has cleared. The
    producer draws each next tile from it, and tells the consumers through shared memory. Its
    pipelines must keep it within two tiles of them.
    """

    def __init__(self, grid: Grid, counter: Expr) -> None:
        self._grid, self._counter = grid, counter
        self._told, self._slots = Barriers(grid, _SLOTS, 1), grid.shared(4 * _SLOTS)

    @contextmanager
    def each(self, count: Expr, is_producer: bool) -> Iterator[Expr]:
        """Run the body with the number of each of this block's tiles, of `count` in all."""
        grid, state = self._grid, PipelineState(_SLOTS)
        tile = Registers(1, "int32", grid.block)
        with builder.While(tile[0] < count):
            yield bind(tile[0])
            slot = self._slots + 4 * state.stage
            if is_producer:
                ptx.run(
                    "atom.relaxed.gpu.global.add.s32 %0, [%1], 1", self._counter, writes=[*tile]
                )
                tile[0] += grid.launched()
                grid.write_shared(slot, tile)
                self._told.arrive(state.stage)
            else:
                self._told.wait(state.stage, state.phase)
                grid.read_shared(slot, tile)
                tile[0] = grid.shuffle(tile[0], 0, xor=False)  # A warp is then known to agree.
            state.advance()
