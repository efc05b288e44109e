"""Attention in one pass over the keys, with the scores never leaving registers.

producer, for each tile of queries:  TMA loads it, and then each block of keys and of values
consumers, for 64 queries each, and each block n of keys from the last to the first:
    scores = q x keys[n]             and, behind it,  acc += probabilities x values[n + 1]
    probabilities = online softmax(scores), while that second product runs;  rescale acc
dst = epilogue(acc / row sum)

The few blocks at an edge, which need masking, thus come before the loop over the rest. For
decoding, a cluster can split the keys. Under an author's mask, n counts through a list of the
blocks that the tile sees, in which those that need masking also come last.

New keys are first appended to their cache. In a packed batch over a cache, one launch then takes
the sequences that have few queries, and another the rest.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from tilewright.dsl import lang
from tilewright.dsl.lang import cuda
from tilewright.problems.dtypes import DType
from tilewright.problems.sizes import greatest, least, typical
from tilewright.schedules.cuda.attention.blocks import Block, Tiles
from tilewright.schedules.cuda.attention.mainloop import Mainloop
from tilewright.schedules.cuda.attention.sequences import CacheMainloop, SequenceBlock
from tilewright.schedules.cuda.attention.space import CudaAttentionSpace
from tilewright.targets.cuda.hardware import owners, usable_processors
from tilewright.targets.sizes import round_up


def plan(space: CudaAttentionSpace, loops: cuda.Loops, c: lang.Config) -> None:
    cache = cuda.SequenceHeads.read(loops.declaration) if space.by_token else None
    loops.scatter()
    heads = cache or loops.attention(space.packed).for_halves()
    keys = heads.scores.n.size
    if least(keys) == 0:  # TMA cannot load from an empty tensor.
        with loops.only_if(1 - keys):
            dst = loops.place(heads.output.output)
            loops.store_elements(lang.compute(dst.spec.shape, lambda *_: 0.0, "zeros"), dst)
    with loops.only_if(keys):
        if not isinstance(heads, cuda.SequenceHeads):
            attend(space, loops, c, heads, space.type)
            return
        blocks = [SequenceBlock(loops, heads, space, c)]
        if short := space.decoding():
            blocks.insert(0, SequenceBlock(loops, heads, short, short.default()))
            blocks[1].fewest = blocks[0].step
        for block in blocks:
            _split_if_few(loops, block, block.operands, space.type, CacheMainloop)


def attend(
    space: CudaAttentionSpace, loops: cuda.Loops, c: lang.Config, heads: cuda.Heads, type: DType
) -> None:
    """Queries and keys are multiplied as that `type`, and values as that of the space."""
    head_size = round_up(space.head_size, loops.wgmma(type, type, c.columns).k)
    q = loops.operand(heads.scores, "a", type, head_size, copy=True)
    k = loops.operand(heads.scores, "b", type, head_size, copy=True)
    v = loops.operand(heads.output, "b", space.type, c.columns, copy=True)
    k.trimmed &= heads.length is None
    _split_if_few(loops, Block(loops, heads, space, c), (q, k, v), type, Mainloop)


def _split_if_few(loops: cuda.Loops, block: Block, *rest: Any) -> None:
    """A call with more tiles than the sample point has fills the GPU with a smaller split."""
    c, fewest = block.c, 0
    for split in block.space.smaller_splits(c):
        most = max(typical(block.items), usable_processors(loops.machine, split) // split)
        is_last = split == 1 or greatest(block.items) <= most
        block.c = lang.Config({**c, "split": split})
        with (
            loops.only_if(block.items - fewest) if fewest else nullcontext(),
            nullcontext() if is_last else loops.only_if(most + 1 - block.items),
        ):
            if most > fewest or is_last:
                _launch(loops, block, *rest)
        if is_last:
            return
        fewest = most


def _launch(
    loops: cuda.Loops,
    block: Block,
    operands: Sequence[cuda.Operand],
    type: DType,
    mainloop_of: Callable[..., Mainloop],
) -> None:
    (q, k, v), space, c = operands, block.space, block.c
    qk, pv = loops.wgmma(type, type, c.columns), loops.wgmma(space.type, space.type, space.width)
    groups = c.warpgroups
    threads = cuda.WarpSpecialization.threads(groups, trades=groups > 1)
    with loops.launch(
        block.items * c.split, threads, cluster=c.split, persistent=c.split == 1, early=True
    ) as grid:
        keys = Tiles(grid, {k: c.columns}, c.stages, groups)
        values = Tiles(grid, {v: space.width}, c.stages, groups)
        queries = Tiles(grid, {q: block.rows}, space.query_stages(c), groups)
        epilogue = block.prepare(grid, space.width // owners(space.width, c.split))
        order = cuda.OrderedBarrier(grid, groups) if c.team == "pingpong" else None
        cuda.init_pipelines(grid, keys, values, queries)
        roles = cuda.WarpSpecialization(grid, groups)
        turn = partial(order.turn, roles.group) if order else nullcontext

        with roles.producer(cluster_syncs=3 * (c.split > 1)):
            block.read_scalars(grid)
            with block.each_tile(is_producer=True) as at:
                first, _, end = block.key_blocks(at)
                keys.load(keys.position, (at.batch, block.first_key(end - 1), 0))
                queries.load(queries.position, (at.batch, at.row, 0))
                with cuda.loop(0, end - first) as count:
                    n = end - 1 - count
                    with cuda.when(n > first):
                        keys.load(keys.position, (at.batch, block.first_key(n - 1), 0))
                    values.load(values.position, (at.batch, 0, block.first_key(n)))

        with roles.consumers():
            block.read_scalars(grid)
            with block.each_tile() as at:
                first, edge, end = block.key_blocks(at)
                mainloop = mainloop_of(block, qk, pv, queries, keys, values, at, roles.group, first)
                mainloop.begin(end - 1)
                if block.is_ragged:
                    with cuda.loop(0, end - 1 - edge) as count:
                        mainloop.step(end - 2 - count, turn(), masked=True)
                with cuda.loop(0, edge - first) as count:
                    mainloop.step(edge - 1 - count, turn(), masked=False)
                acc, at, stores = mainloop.end(), mainloop.at, None
                if c.split > 1:
                    (acc,), column, stores = cuda.cluster_reduce(
                        grid, [acc], cuda.WARPGROUP, keys[0]
                    )
                    at = at.moved(columns=column)
                with cuda.when(stores):
                    epilogue.store(acc, at)
            epilogue.drain()
