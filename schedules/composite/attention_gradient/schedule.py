"""Attention's backward pass, in memory that grows with the sequence and not with its square.

for each sample and head of keys, shared among threads:
    pack K, V' and K'
    for each head of queries that reads them, and each block of its queries:
        P = softmax(Q K);  dS = f(P, dO V');  dQ = dS K';  dK += Q' dS;  dV' += dO' P

Under a causal mask the blocks fall into a few runs, each of which leaves out the keys that it
cannot see. Every run has kernels of its own, so more runs would take longer to compile.
"""

from collections.abc import Iterator
from functools import partial
from itertools import groupby

from tilewright.dsl.lang import Call, Config, Each, Slice, View, cast, compute
from tilewright.kernels.backward import sdpa
from tilewright.kernels.sdpa import causal_offset, row_of
from tilewright.problems.drivers.softmax import Softmax
from tilewright.problems.dtypes import DType
from tilewright.problems.places import PER_THREAD, SHARED, Formula
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.schedules.composite.attention_gradient.space import AttentionGradientSpace
from tilewright.schedules.composite.composer import Composer

_CAUSAL_RUNS = 4
_TASK, _MEMBER, _BLOCK = Formula("task"), Formula("member"), Formula("block")


def plan(space: AttentionGradientSpace, kernel: Composer, c: Config) -> None:
    heads = _Heads(space, kernel, c.rows, alone=c.heads == "apart")
    body = [*heads.start(), *(step for run in heads.runs() for step in heads.run(*run))]
    body += heads.finish()
    threads = min(space.tasks, space.machine.threads)
    kernel.run += [Each(_TASK, space.tasks, body, threads)] if heads.alone else body


class _Heads:
    """The work on one head of keys if it is done `alone`, and otherwise on all at once."""

    def __init__(
        self, space: AttentionGradientSpace, kernel: Composer, rows: int, alone: bool
    ) -> None:
        self.p, self.kernel, self.rows, self.alone = space.forward, kernel, rows, alone
        self.scope, self.keys = PER_THREAD if alone else SHARED, space.keys
        samples, heads, self.queries, head_size = self.p.src.shape
        self.group = heads // space.kv_heads
        self.sample = Slice(_TASK // space.kv_heads, 1) if alone else Slice(0, samples)
        self.head = Slice(_TASK % space.kv_heads, 1) if alone else Slice(0, space.kv_heads)
        self.outer = self.sample.size, self.head.size
        self.dk = self._allocate((head_size, self.keys), DType.F32)
        self.dv = self._allocate((self.p.dst.shape[3], self.keys), DType.F32)
        types = DType.F32, DType.F32, self.p.src.type, self.p.src.type
        self.blocks = [self._allocate((rows, self.keys), type) for type in types]
        self.offset, self.last = causal_offset(self.p, self.keys), None
        if (offset := self.offset) is not None:
            self.last = last = kernel.allocate((self.queries,), DType.S32)
            table = compute(last.shape, lambda i: cast(i + offset, "int32"), "last")
            kernel.append(
                kernel.elementwise("last key", {"last": last}, {}, lambda _: {"last": table})
            )
        self.numbers = None
        if self.p.attributes.dropout:
            self.numbers = view = kernel.allocate((samples, heads, self.queries, 1), DType.S32)
            numbers = compute(view.shape, lambda *at: cast(row_of(self.p, at), "int32"), "rows")
            kernel.append(
                kernel.elementwise("rows", {"rows": view}, {}, lambda _: {"rows": numbers})
            )

    def start(self) -> Iterator[Call]:
        return (self.kernel.clear(sums, self.alone) for sums in (self.dk, self.dv))

    def finish(self) -> Iterator[Call]:
        yield self.kernel.copy(self._of_keys("diff_key"), self.dk, self.alone)
        yield self.kernel.copy(self._of_keys("diff_value"), self.dv.transposed(), self.alone)

    def runs(self) -> Iterator[tuple[int, int, int, int]]:
        """Blocks that are alike: the first query, how many blocks, their queries and their keys."""
        offset, grain = self.offset, -(-self.keys // _CAUSAL_RUNS // 64) * 64

        def sizes(first: int) -> tuple[int, int]:
            rows = min(self.rows, self.queries - first)
            seen = self.keys if offset is None else max(1, first + rows + offset)
            return rows, min(self.keys, -(-seen // max(grain, 256)) * max(grain, 256))

        for (rows, keys), alike in groupby(range(0, self.queries, self.rows), sizes):
            firsts = list(alike)
            yield firsts[0], len(firsts), rows, keys

    def run(self, first: int, count: int, rows: int, keys: int) -> list[Call | Each]:
        kernel, alone, packing = self.kernel, self.alone, list[Call | Each]()
        queries = Slice(_BLOCK * rows + first, rows)
        q, do, dq = (
            self._of_queries(kernel.arguments[name], queries)
            for name in ("query", "diff_dst", "diff_query")
        )
        k, v = self._of_keys("key")[:, :, :, :keys], self._of_keys("value")[:, :, :keys]
        shape = (*self.outer, rows, keys)
        s, logits, p, ds = (View(b.at, TensorSpec.plain(shape, b.spec.type)) for b in self.blocks)

        def by_packed(result: View, a: View, b: View) -> Call:
            reused = count * self.group > 1 and not kernel.machine.target.backend.on_device
            call = kernel.product(result, a, b, packed=reused, alone=alone)
            packs, call = kernel.packed(call, self.scope)
            packing.extend(packs)
            return call

        scale = {name: view for name, view in kernel.arguments.items() if name == "sm_scale"}
        masks = scale | ({"last": self.last[queries]} if self.last else {})
        if "mask" in kernel.arguments:
            masks["mask"] = self._of_queries(kernel.arguments["mask"], queries)[:, :, :, :keys]
        softmax = Softmax(logits.spec, p.spec, "softmax_inf_as_zero", 3)
        masked, differences = (partial(f, self.p) for f in (sdpa.logits, sdpa.diff_scores))
        both = {"probabilities": p, "diff_probabilities": s, **scale}
        dropout = []
        if self.numbers:
            drawn = {n: view for n, view in kernel.arguments.items() if n.startswith("dropout")}
            drawn |= {"probabilities": p, "rows": self._of_queries(self.numbers, queries)}
            dropout = [kernel.elementwise("weights", {"weights": ds}, drawn, sdpa.weights, alone)]
            both |= drawn
        weights = ds if dropout else p
        block = [
            by_packed(s, q, k),
            kernel.elementwise("logits", {"logits": logits}, {"scores": s, **masks}, masked, alone),
            kernel.call(softmax, {"src": logits, "dst": p}, alone),
            *dropout,
            kernel.product(
                self.dv[:, :, :, :keys], do.transposed(), weights, add=True, alone=alone
            ),
            by_packed(s, do, v.transposed()),
            kernel.elementwise("diff_scores", {"diff_scores": ds}, both, differences, alone),
            by_packed(dq, ds, k.transposed()),
            kernel.product(self.dk[:, :, :, :keys], q.transposed(), ds, add=True, alone=alone),
        ]
        if alone or kernel.machine.target.backend.on_device:
            return [*packing, Each(_MEMBER, self.group, [Each(_BLOCK, count, block)])]
        steps = ({_MEMBER: m, _BLOCK: b} for m in range(self.group) for b in range(count))
        return [*packing, *(call.at_step(step) for step in steps for call in block)]

    def _allocate(self, shape: Shape, type: DType) -> View:
        return self.kernel.allocate((*self.outer, *shape), type, self.scope)

    def _of_keys(self, name: str) -> View:
        return self.kernel.arguments[name][self.sample, self.head]

    def _of_queries(self, whole: View, queries: Slice) -> View:
        """Those of one member of each group. A mask may be the same along any dimension."""
        heads = Slice(self.head.start * self.group + _MEMBER, self.head.size, self.group)
        cuts = zip((self.sample, heads, queries), whole.shape, strict=False)
        return whole[tuple(cut if size > 1 else Slice(0, 1) for cut, size in cuts)]
