"""Split-K within a cluster: partial sums meet in distributed shared memory."""

from collections.abc import Sequence

from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.expr import Expr
from tilewright.dsl.gpu.statements import Registers, bind
from tilewright.targets.cuda.hardware import owners


def cluster_reduce(
    grid: Grid, slabs: Sequence[Registers], threads: int, scratch: Expr
) -> tuple[list[Registers], Expr, Expr]:
    """Add up, over the blocks of a cluster, the accumulators that their first `threads` hold.

    `scratch` is shared memory that is no longer needed, such as a drained pipeline's. It takes two
    cluster syncs, and always adds in the same order. The columns are dealt out among the blocks: it
    returns this block's sums, the column where they start, and whether it has any.
    """
    split, rank = grid.cluster, bind(grid.block % grid.cluster)
    takers = owners(2 * len(slabs[0]), split)
    count = len(slabs[0]) // takers

    def slot(sender: Expr, slab: int, first: int) -> Expr:
        return (((sender * len(slabs) + slab) * count + first) // 4 * threads + grid.thread) * 16

    grid.sync_cluster()
    for taker in range(takers):
        there = bind(grid.in_block(scratch + slot(rank, 0, 0), taker))
        for s, sums in enumerate(slabs):
            for first in range(0, count, 4):
                words = [sums[taker * count + first + i] for i in range(4)]
                grid.store("shared::cluster", there + (s * count + first) * threads * 4, words)
    grid.sync_cluster()
    totals = [Registers(count, sums.type, 0) for sums in slabs]
    for sender in range(split):
        for s, total in enumerate(totals):
            for first in range(0, count, 4):
                sent = grid.load("shared", scratch + slot(sender, s, first), 4, total.type)
                for i in range(4):
                    total[first + i] += sent[i]
    return totals, bind(rank * 2 * count), rank < takers if takers < split else None
