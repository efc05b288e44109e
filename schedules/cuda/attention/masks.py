"""Which blocks of keys each tile of queries visits under an author's mask."""

from collections.abc import Callable, Mapping, Sequence
from math import prod

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec
from tilewright.targets.sizes import ceil_div

_HIDDEN, _MIXED, _IN_VIEW = range(3)
_WARP = 32

Known = Mapping[Expr, Expr]


class BlockLists:
    """A launch lists each tile's blocks of keys: those in full view, the mixed, then the hidden.

    A list has the first key of each, after the ends of its first two parts. It goes on for `spare`
    entries past the keys. Samples and heads share their lists where the mask is the same for them.
    """

    def __init__(
        self, loops: cuda.Loops, heads: cuda.Heads, rows: int, columns: int, spare: int = 0
    ) -> None:
        assert heads.mask is not None
        self._op, self._mask, self._rows, self._columns = heads.scores, heads.mask, rows, columns
        batch, used = heads.scores.batch.extents, lang.variables(heads.mask.condition)
        own = max((d + 1 for d, var in enumerate(batch) if var in used), default=0)
        sets, self._sharers = prod([*batch.values()][:own]), prod([*batch.values()][own:])
        self._height, self._blocks = (
            ceil_div(self._op.m.size, rows),
            ceil_div(self._op.n.size, columns),
        )
        self._length = self._blocks + spare
        self._stride = 2 + 2 * self._length  # Each block's state waits behind the list.
        lists = sets * self._height
        self._place = loops.allocate(TensorSpec.plain((lists, self._stride), DType.S32))
        self._counter = loops.allocate(TensorSpec.plain((1,), DType.S32))
        reads_keys = self._mask.over("keys") or self._mask.over("pairs")
        with loops.launch(lists, 1024 if reads_keys else 256) as grid:
            start = cuda.bind(lang.cast(grid.block, grid.evaluate.index_type) * self._stride)
            self._find_states(grid, start + 2 + self._length)
            grid.sync()
            with cuda.when(grid.warp == 0):
                self._sort(grid, start)
            with cuda.when(lang.all_of([grid.block == 0, grid.thread == 0])):
                grid.store("global", self.counter(grid), [lang.cast(0, "int32")])

    def open(self, grid: cuda.Grid, at: cuda.TileOrigin) -> tuple[Expr, Expr]:
        """Turn to a tile's list. Gives where its mixed blocks start, and where they end."""
        number = at.batch // self._sharers * self._height + at.row // self._rows
        self._entries = grid.view(self._place, "int32")
        self._start = cuda.bind(lang.cast(number, grid.evaluate.index_type) * self._stride)
        return cuda.bind(self._entries[self._start]), cuda.bind(self._entries[self._start + 1])

    def first_key(self, n: Expr) -> Expr:
        """Of entry `n` in the list that is open."""
        return cuda.bind(self._entries[self._start + 2 + n])

    def counter(self, grid: cuda.Grid) -> Expr:
        """The address of an s32 that the launch has cleared."""
        return grid.address(self._counter, 0, "int32")

    def _find_states(self, grid: cuda.Grid, states: Expr) -> None:
        """A warp takes a block at a time."""
        op, mask, rows, columns = self._op, self._mask, self._rows, self._columns
        top = cuda.bind(grid.block % self._height * rows)
        batch = op.batch.at(cuda.bind(grid.block // self._height * self._sharers))

        def row(step: Expr) -> Known:
            return batch | op.m.at(cuda.least(top + step, op.m.size - 1))

        def key(step: Expr) -> Known:
            return known | op.n.at(cuda.least(first + step, op.n.size - 1))

        known = {**row(0), **_extremes(grid, mask.over("rows"), rows, row)}
        with cuda.loop(grid.warp, self._length, grid.threads // _WARP) as n:
            state, first = cuda.Registers(1, "int32", _HIDDEN), cuda.bind(n * columns)
            with cuda.when(n < self._blocks):
                ends = {mask.first: first, mask.last: first + columns - 1}
                ends |= _extremes(grid, mask.over("keys"), columns, key)
                ends |= _extremes(
                    grid,
                    mask.over("pairs"),
                    rows * columns,
                    lambda step: {**key(step % columns), **row(step // columns)},
                )
                most = cuda.select(first + columns <= op.n.size, _IN_VIEW, _MIXED)
                state[0] = cuda.least(grid.evaluate(mask.state, known | ends), most)
            with cuda.when(grid.lane == 0):
                grid.store("global", self._address(grid, states + n), [state[0]])

    def _sort(self, grid: cuda.Grid, start: Expr) -> None:
        count, votes = cuda.Registers(1, "int32", 0), cuda.Registers(1, "uint32")
        earlier = cuda.bind(cuda.asm_value("uint32", "mov.u32 %0, %%lanemask_lt"))
        for part, wanted in enumerate((_IN_VIEW, _MIXED, _HIDDEN)):
            with cuda.loop(0, ceil_div(self._length, _WARP)) as chunk:
                n = cuda.bind(lang.cast(chunk, "int32") * _WARP + grid.lane)
                address = self._address(grid, start + 2 + self._length + n)
                (state,) = grid.load("global", address, 1, "int32", where=n < self._length)
                is_next = cuda.bind(lang.all_of([n < self._length, state == wanted]))
                ballot = "setp.ne.s32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1;"
                cuda.asm(
                    f"{{.reg .pred p; {ballot}}}", lang.cast(is_next, "int32"), writes=[*votes]
                )
                with cuda.when(is_next):
                    place = start + 2 + count[0] + _ones(votes[0] & earlier)
                    grid.store("global", self._address(grid, place), [n * self._columns])
                count[0] += _ones(votes[0])
            if wanted != _HIDDEN:
                with cuda.when(grid.lane == 0):
                    grid.store("global", self._address(grid, start + part), [count[0]])

    def _address(self, grid: cuda.Grid, entry: Expr) -> Expr:
        return grid.address(self._place, entry, "int32")


def _extremes(
    grid: cuda.Grid, wanted: Sequence[lang.Extreme], count: int, at: Callable[[Expr], Known]
) -> dict[Expr, Expr]:
    """Each over `count` positions, which a warp shares."""
    first = at(cuda.least(grid.lane, count - 1))
    found = [cuda.Registers.of([grid.evaluate(x.value, first)]) for x in wanted]
    if wanted and count > _WARP:
        with cuda.loop(grid.lane + _WARP, count, _WARP, unroll=4) as step:
            for x, own in zip(wanted, found, strict=True):
                own[0] = x.reducer(own[0], grid.evaluate(x.value, at(step)))
    for x, own in zip(wanted, found, strict=True):
        for lane in (1, 2, 4, 8, 16):
            own[0] = x.reducer(own[0], grid.shuffle(own[0], lane))
    return {x.var: cuda.bind(own[0]) for x, own in zip(wanted, found, strict=True)}


def _ones(bits: Expr) -> Expr:
    return cuda.asm_value("int32", "popc.b32 %0, %1", bits)
