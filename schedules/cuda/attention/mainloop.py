"""A warpgroup's products and softmax, one block of keys after another."""

from contextlib import AbstractContextManager
from math import inf

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.schedules.cuda.attention.blocks import Block, Tiles
from tilewright.schedules.cuda.attention.masks import hide
from tilewright.schedules.cuda.attention.softmax import OnlineSoftmax


class Mainloop:
    """One warpgroup's way through the keys, for the 64 queries `at` an origin."""

    def __init__(
        self,
        block: Block,
        qk: cuda.Wgmma,
        pv: cuda.Wgmma,
        keys: Tiles,
        values: Tiles,
        at: cuda.TileOrigin,
    ) -> None:
        self.block, self.qk, self.pv, self.keys, self.values, self.at = (
            block,
            qk,
            pv,
            keys,
            values,
            at,
        )
        self.scores, self.acc = qk.accumulator(), pv.accumulator(fill=0)
        self.probabilities = cuda.Registers(len(self.scores) // 2, "uint32")
        self.softmax = OnlineSoftmax(block.grid, block.heads.scale)
        self.fragments = cuda.Fragments(block.grid, block.heads.scores)

    def begin(self, query: cuda.Descriptor, n: Expr) -> None:
        stage = self.multiply_keys(query, n)
        self.look_ahead(n, masked=True)
        self.qk.wait(0, self.scores)
        self.keys.release(stage)
        self.absorb(n, masked=True)
        self.round_probabilities()

    def step(
        self, query: cuda.Descriptor, n: Expr, turn: AbstractContextManager[None], masked: bool
    ) -> None:
        with turn:
            key_stage = self.multiply_keys(query, n)
            value_stage = self.multiply_values()
        self.look_ahead(n, masked)
        self.qk.wait(1, self.scores)
        self.keys.release(key_stage)
        self.absorb(n, masked)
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

    def multiply_keys(self, query: cuda.Descriptor, n: Expr) -> Expr:
        stage, (keys,) = self.take_keys(n)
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

    def look_ahead(self, n: Expr, masked: bool) -> None:
        """An author's mask may wait for memory, so it is evaluated while the products run."""
        if lists := self.block.lists:
            self._first_key = lists.first_key(n)
            if masked:
                at = self.at.moved(columns=self._first_key)
                self._seen = lists.seen(self.fragments, self.scores, at)

    def absorb(self, n: Expr, masked: bool) -> None:
        block, scores, qk = self.block, self.scores, self.block.heads.scores
        at = self.at.moved(columns=self._first_key if block.lists else block.first_key(n))
        offsets = block.logits.apply(self.fragments, scores, at)
        if masked and block.lists:
            hide(scores, self._seen)
        for i in range(len(scores) if masked else 0):
            if (seen := block.sees(n, *self.fragments.index(at, i))) is not None:
                scores[i] = cuda.select(seen, scores[i], lang.cast(-inf, "float32"))
        self.softmax.absorb(scores, offsets)
        if block.keep is not None:
            for i, keep in enumerate(self.fragments.values(block.keep, qk.total, scores, at)):
                scores[i] *= keep

    def round_probabilities(self) -> None:
        """They become the A of the next product: four words for each 16 keys."""
        for i, word in enumerate(self.block.grid.pack(self.pv.a, list(self.scores))):
            self.probabilities[i] = word
