"""Attention in one pass over the keys by `mma.sync`, which every GPU since Ampere has.

for each tile of queries, and each part of the keys, with a block:
    for each step of keys:
        all threads start to copy the keys and values of a later step, with cp.async
        each warp:  scores = q x keys;  p = online softmax(scores);  acc += p x values
    dst = epilogue(acc / row sum),  or else a second launch merges the parts

Each product of f32 is three of tf32, unless `--attr-fpmath` allows just one. The tensor cores
truncate their sums, so a step's are then taken afresh and added to the rest by CUDA cores.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import inf
from operator import add

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec
from tilewright.schedules.cuda.attention.logits import Logits
from tilewright.schedules.cuda.attention.masks import BlockLists
from tilewright.schedules.cuda.attention.softmax import OnlineSoftmax
from tilewright.schedules.cuda.attention_fp8.schedule import widened
from tilewright.schedules.cuda.attention_mma.space import FRAGMENT, PART, AttentionMmaSpace
from tilewright.targets.cuda.hardware import BOX_BYTES, SLAB
from tilewright.targets.sizes import ceil_div

_MERGING_THREADS = 128


def plan(space: AttentionMmaSpace, loops: cuda.Loops, c: lang.Config) -> None:
    heads, type, rows = loops.attention(space.packed), space.type, space.tile_rows(c)
    heads = heads if type is DType.F32 else heads.for_halves()
    lists = heads.mask and BlockLists(loops, heads, rows, c.columns)
    a, b, values = (
        widened(loops, x, type) for x in (heads.scores.a, heads.scores.b, heads.output.b)
    )
    scores, output = replace(heads.scores, a=a, b=b), replace(heads.output, b=values)
    q = cuda.AsyncOperand(loops, scores, "a", type, rows, space.head_size)
    k = cuda.AsyncOperand(loops, scores, "b", type, c.columns, space.head_size)
    v = cuda.AsyncOperand(loops, output, "b", type, space.width, c.columns)
    parts, height = (
        _Parts(loops, heads, c.split) if c.split > 1 else None,
        ceil_div(scores.m.size, rows),
    )

    def first_key(step: Expr) -> Expr:
        return lists.first_key(step) if lists else step * c.columns

    def load(step: Expr, address: Expr) -> None:
        key = first_key(step)
        k.load(grid, address, (at.batch, key, 0), end=warp.length)
        v.load(grid, address + k.nbytes, (at.batch, 0, key), k_end=warp.length)

    blocks = scores.batch.size * height * c.split
    with loops.launch(blocks, c.warpgroups * cuda.WARPGROUP) as grid:
        queries = grid.shared(max(q.nbytes, 4 * c.warpgroups * BOX_BYTES), 1024)
        pipeline = cuda.AsyncPipeline(grid, c.stages, k.nbytes + v.nbytes)
        stored = parts.sums.op if parts else heads.output
        epilogue = cuda.Epilogue(grid, stored, space.width, scatter=True, borrowed=queries)
        tile, part = cuda.bind(grid.block // c.split), cuda.bind(grid.block % c.split)
        # A head's last tile, which under a causal mask is the longest, comes first.
        at = cuda.TileOrigin(
            cuda.bind(tile // height), cuda.bind((height - 1 - tile % height) * rows), 0
        )
        warp = _Warp(grid, loops.mma(type, type), heads, space, c, at)
        q.load(grid, queries, (at.batch, at.row, 0))
        if lists:
            in_view, steps = lists.open(grid, at)
        else:
            steps = cuda.bind((warp.keys_seen(rows) + c.columns - 1) // c.columns)
        first, end = (cuda.bind(n * steps // c.split) for n in (part, part + 1))
        with pipeline.each(first, end, load) as (step, address):
            powers = warp.multiply_keys(q.tile(queries), k.tile(address))
            warp.absorb(powers, first_key(step), step >= in_view if lists else None)
            warp.multiply_values(powers, v.tile(address + k.nbytes))
        for origin, softmax, acc in zip(warp.origins, warp.softmaxes, warp.accs, strict=True):
            softmax.normalize(acc)
            own = parts.sums.origin(origin, part) if parts else origin
            epilogue.store(acc, own)
            if parts:
                parts.store_statistics(grid, softmax, own)
    if parts:
        parts.merge()


class _Warp:
    """One warp's 16 rows of each of its slabs, in the tile `at` an origin."""

    def __init__(
        self,
        grid: cuda.Grid,
        mma: cuda.WarpMma,
        heads: cuda.Heads,
        space: AttentionMmaSpace,
        c: lang.Config,
        at: cuda.TileOrigin,
    ) -> None:
        self.grid, self.mma, self.heads, self.at, self.exact = grid, mma, heads, at, space.exact
        tops = [(grid.warp // 4 * c.slabs + slab) * SLAB for slab in range(c.slabs)]
        self.origins = [at.moved(rows=top) for top in tops]
        self.rows = [cuda.bind(top + grid.warp % 4 * FRAGMENT) for top in tops]
        self.accs = [mma.accumulator(space.width) for _ in tops]
        self.softmaxes = [_Softmax(grid, heads.scale) for _ in tops]
        self.fragments = cuda.Fragments(grid, heads.scores)
        self.logits = Logits(grid, heads)
        self.keep = None if heads.keep is None else grid.evaluate.with_scalars(heads.keep)
        self.length, self.offset = (
            None if x is None else cuda.bind(lang.cast(grid.evaluate(x, {}), "int32"))
            for x in (heads.length, heads.causal_offset)
        )
        self.keys = heads.scores.n.size if self.length is None else self.length
        self.is_ragged = self.length is not None or heads.scores.n.size % c.columns != 0

    def keys_seen(self, rows: int) -> Expr:
        """By any of the tile's rows."""
        seen = lang.cast(self.keys, "int32")
        if self.offset is not None:
            seen = cuda.least(seen, self.heads.positions(self.at.row, rows)[1] + self.offset + 1)
        return cuda.greatest(seen, 0)

    def multiply_keys(self, queries: cuda.WarpTile, keys: cuda.WarpTile) -> list[cuda.Registers]:
        scores = [self.mma.accumulator(keys.size) for _ in self.rows]
        for step in range(keys.k // self.mma.k):
            a = [queries.load_a(self.grid, row, step) for row in self.rows]
            self._multiply(scores, a, keys, step, range(0, keys.size, FRAGMENT))
        return scores

    def absorb(self, slabs: Sequence[cuda.Registers], first: Expr, is_mixed: Expr | None) -> None:
        """Turn the scores of the keys from `first` on into powers. `is_mixed` says whether they
        need an author's mask."""
        heads, fragments, total = self.heads, self.fragments, self.heads.scores.total
        for scores, origin, softmax in zip(slabs, self.origins, self.softmaxes, strict=True):
            at = origin.moved(columns=first)
            offsets = self.logits.apply(fragments, scores, at, self.logits.bias(fragments, at))
            if heads.mask:
                with cuda.when(is_mixed):
                    mask = cuda.FragmentMask(fragments, heads.scores, scores, at)
                    mask.keep_where(heads.mask.condition)
                    mask.fill(-inf)
            last = first + 2 * len(scores) - 1
            if (whole := self._sees(heads.positions(at.row, SLAB)[0], last)) is not None:
                with cuda.when(~whole):
                    for i in range(len(scores)):
                        row, key = fragments.index(at, i)
                        seen = self._sees(heads.position(row), key)
                        scores[i] = cuda.select(seen, scores[i], lang.cast(-inf, "float32"))
            softmax.absorb(scores, offsets)
            if self.keep is not None:
                for i, keep in enumerate(fragments.values(self.keep, total, scores, at)):
                    scores[i] *= keep

    def multiply_values(self, powers: Sequence[cuda.Registers], values: cuda.WarpTile) -> None:
        for softmax, acc in zip(self.softmaxes, self.accs, strict=True):
            softmax.rescale(acc)
        width = PART if self.exact else values.size
        for first in range(0, values.size, width):
            columns = range(first, min(first + width, values.size), FRAGMENT)
            sums = self.accs
            if self.exact:
                sums = [self.mma.accumulator(len(columns) * FRAGMENT) for _ in powers]
            for step in range(values.k // self.mma.k):
                a = [self._fragment(each, step) for each in powers]
                self._multiply(sums, a, values, step, columns, paired=True)
            for acc, part in zip(self.accs, sums, strict=True) if self.exact else ():
                for i, value in enumerate(part):
                    acc[first // 2 + i] += value

    def _sees(self, position: Expr, key: Expr) -> Expr | None:
        earlier = None if self.offset is None else key <= position + self.offset
        return lang.all_of([key < self.keys if self.is_ragged else None, earlier])

    def _fragment(self, sums: cuda.Registers, step: int) -> list[Expr]:
        """Some of their columns as an A."""
        order = (0, 2, 1, 3) if self.mma.a is DType.F32 else range(8)
        return self.grid.pack(self.mma.a, [sums[len(order) * step + i] for i in order])

    def _multiply(
        self,
        sums: Sequence[cuda.Registers],
        a: Sequence[Sequence[Expr]],
        b: cuda.WarpTile,
        step: int,
        columns: range,
        paired: bool = False,
    ) -> None:
        terms = [self.mma.terms(each, self.exact) for each in a]
        for column in columns:
            right = self.mma.terms(b.load_b(self.grid, column, step, paired), self.exact)
            for acc, left in zip(sums, terms, strict=True):
                self.mma.multiply_terms(acc, left, right, column - columns.start)


class _Softmax(OnlineSoftmax):
    def statistics(self, row: int) -> list[Expr]:
        """Its maximum and its total."""
        return [self._max[row], self._across_row(add, self._sum[row])]

    def weights(self, parts: Sequence[cuda.Registers]) -> list[Expr]:
        """The totals of a row's parts, given their statistics, under the maximum of all."""
        base = self._base(reduce(cuda.greatest, (part[0] for part in parts)))
        return [
            cuda.bind(total * self._grid.exp2(self._exponent(peak, base, fused=False)))
            for peak, total in parts
        ]


class _Parts:
    """Scratch memory for the result over each part of the keys, and for its rows' statistics."""

    def __init__(self, loops: cuda.Loops, heads: cuda.Heads, count: int) -> None:
        self.loops, self.heads, self.count = loops, heads, count
        self.sums = cuda.PartialSums(loops, heads.output, count)
        shape = self.sums.op.batch.size, heads.output.m.size, 2
        self.statistics = loops.allocate(TensorSpec.plain(shape, DType.F32))

    def store_statistics(self, grid: cuda.Grid, softmax: _Softmax, at: cuda.TileOrigin) -> None:
        (first, across), rows = cuda.fragment_origin(grid), self.heads.output.m.size
        for i in range(2):
            values, row = softmax.statistics(i), at.row + first + 8 * i
            with cuda.when(lang.all_of([across == 0, row < rows])):
                address = grid.address(
                    self.statistics,
                    2 * (lang.cast(at.batch, grid.evaluate.index_type) * rows + row),
                    "float32",
                )
                grid.store("global", address, values)

    def merge(self) -> None:
        op = self.heads.output
        rows, size = op.batch.size * op.m.size, op.batch.size * op.m.size * op.n.size
        with self.loops.launch(ceil_div(size, _MERGING_THREADS), _MERGING_THREADS) as grid:
            position, parts = (
                cuda.bind(
                    lang.cast(grid.block, grid.evaluate.index_type) * _MERGING_THREADS + grid.thread
                ),
                range(self.count),
            )
            results = grid.view(self.loops.place(self.sums.op.output), "float32")
            with cuda.when(position < size):
                offsets = (2 * (part * rows + position // op.n.size) for part in parts)
                addresses = (grid.address(self.statistics, x, "float32") for x in offsets)
                statistics = [grid.load("global", x, 2, "float32") for x in addresses]
                values = [cuda.bind(results[part * size + position]) for part in parts]
                weights = _Softmax(grid, self.heads.scale).weights(statistics)
                total = cuda.bind(reduce(add, weights))
                mean = reduce(add, (w * x for w, x in zip(weights, values, strict=True))) / total
                batch, row, column = lang.unflatten(position, [op.batch.size, op.m.size, op.n.size])
                grid.evaluate.store_output(
                    op, batch, row, column, cuda.select(total == 0, total, mean)
                )
