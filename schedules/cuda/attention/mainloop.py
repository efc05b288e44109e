"""A warpgroup's products and softmax, one block of keys after another."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import inf

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.schedules.cuda.attention.blocks import Block, Tiles
from tilewright.schedules.cuda.attention.softmax import LazySoftmax, OnlineSoftmax
from tilewright.targets.cuda.hardware import SLAB


@dataclass(eq=False)
class Mainloop:
    """One warpgroup's way through the keys, down to block `last`, for its 64 queries of a tile."""

    block: Block
    qk: cuda.Wgmma
    pv: cuda.Wgmma
    queries: Tiles
    keys: Tiles
    values: Tiles
    tile: cuda.TileOrigin
    group: Expr
    last: Expr

    def __post_init__(self) -> None:
        grid, heads, first_row = self.block.grid, self.block.heads, self.group * SLAB
        self.at = self.tile.moved(rows=first_row)
        self.scores, self.acc = self.qk.accumulator(), self.pv.accumulator(fill=0)
        self.probabilities = cuda.Registers(len(self.scores) // 2, "uint32")
        # Under a tanh, the special functions set the pace, and rescaling hides behind them.
        is_lazy = self.block.space.rescales_lazily and heads.before_tanh is None
        self.softmax = (LazySoftmax if is_lazy else OnlineSoftmax)(grid, heads.scale)
        self.fragments = cuda.Fragments(grid, heads.scores)
        self._query_stage, (self._query,) = self.queries.take(self.queries.position, first_row)

    def begin(self, n: Expr) -> None:
        self.await_scores(self.multiply_keys(n), n, masked=True, pending=0)
        self.absorb(n, masked=True, into=self.softmax.begin)
        self.round_probabilities()

    def step(self, n: Expr, turn: AbstractContextManager[None], masked: bool) -> None:
        with turn:
            key_stage = self.multiply_keys(n)
            value_stage = self.multiply_values()
        self.await_scores(key_stage, n, masked, pending=1)
        self.absorb(n, masked, into=self.softmax.absorb)
        # The assembler moves this wait up into the softmax, which frees the values sooner. Holding
        # it here is up to 8% slower.
        self.pv.wait(0, self.acc, self.scores, self.probabilities)
        self.values.release(value_stage)
        self.round_probabilities()
        self.softmax.rescale(self.acc)

    def end(self) -> cuda.Registers:
        stage = self.multiply_values()
        self.pv.wait(0, self.acc, self.probabilities)
        self.values.release(stage)
        self.softmax.normalize(self.acc)
        return self.acc

    def take_keys(self, n: Expr) -> tuple[Expr, list[cuda.Descriptor]]:
        return self.keys.take(self.keys.position)

    def take_values(self) -> tuple[Expr, list[cuda.Descriptor]]:
        return self.values.take(self.values.position)

    def multiply_keys(self, n: Expr) -> Expr:
        (stage, (keys,)), query = self.take_keys(n), self._query
        with self.qk.group():
            for k in range(query.k // self.qk.k):
                self.qk.multiply(self.scores, query, keys, k, fresh=k == 0)
        return stage

    def multiply_values(self) -> Expr:
        stage, (values,) = self.take_values()
        with self.pv.group(self.acc, self.probabilities):
            for k in range(len(self.probabilities) // 4):
                self.pv.multiply(self.acc, list(self.probabilities)[4 * k : 4 * k + 4], values, k)
        return stage

    def await_scores(self, stage: Expr, n: Expr, masked: bool, pending: int) -> None:
        """The mask and a bias may wait for memory, so they are evaluated while the product runs.
        After the last, the next tile's queries can start to arrive."""
        block = self.block
        self._here = self.at.moved(columns=block.first_key(n))
        self._bias = block.logits.bias(self.fragments, self._here)
        self._seen = cuda.FragmentMask(self.fragments, block.heads.scores, self.scores, self._here)
        if masked:
            block.mask(self._seen, n)
        self.qk.wait(pending, self.scores)
        self.keys.release(stage)
        with cuda.when(n == self.last):
            self.queries.release(self._query_stage)

    def absorb(self, n: Expr, masked: bool, into: Callable[..., None]) -> None:
        block, scores, at, qk = self.block, self.scores, self._here, self.block.heads.scores
        offsets = block.logits.apply(
            self.fragments, scores, at, self._bias, block.is_whole or not masked
        )
        self._seen.fill(-inf)
        # Where the tail is known, plain comparisons let the compiler drop all the work past it.
        for i in range(len(scores) if masked and block.has_fixed_tail else 0):
            exists = self.fragments.index(at, i)[1] < qk.n.size
            scores[i] = cuda.select(exists, scores[i], lang.cast(-inf, "float32"))
        into(scores, offsets)
        if block.keep is not None:
            for i, keep in enumerate(self.fragments.values(block.keep, qk.total, scores, at)):
                scores[i] *= keep

    def round_probabilities(self) -> None:
        """They become the A of the next product: four words for each 16 keys."""
        for i, word in enumerate(self.block.grid.pack(self.pv.a, list(self.scores))):
            self.probabilities[i] = word
