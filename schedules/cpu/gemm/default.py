"""The config that the GEMM has untuned."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu.gemm.shape import k_varies, n_varies
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from tilewright.schedules.cpu.gemm.space import GemmSpace

MANY_ROWS = 1536
"""Where M is known only at run time, blocks are chosen as for so many rows."""

USUAL_LENGTH = 256
"""Where N or K is known only at run time, tiles and blocks are chosen as for this length."""


def for_range(space: "GemmSpace") -> Config:
    """Few configs serve all sizes: one for a single tile of rows, and one for any more.

    Weights that are decoded, or come from beyond L2, have a third for a few tiles.
    """
    many = for_shape(_with_rows(space, MANY_ROWS))
    useful = int(space.useful_threads(many))
    threads = space.nearest({**many, "threads": useful}).threads
    if n_varies(space.ranged) or k_varies(space.ranged):  # Their code is long, so one serves all.
        return _for_any_shape(space, many, threads)
    far = many.wei == "panel" or space.weight_bytes > space.machine.l2
    counts = (many.rows, *[max(32, 2 * many.rows)] * far)
    rows = next((n for n in counts if space.shape.m <= n), MANY_ROWS)
    some = _with_rows(space, min(rows, 3 * many.rows))
    c = for_shape(_with_rows(space, rows), threads, lambda c: some.balance(c) ** 0.25)
    few = {"m_block": min(c.m_block, round_up(rows, c.rows)), "threads": threads}
    return space.nearest({**c, **few})


def _for_any_shape(space: "GemmSpace", many: Config, threads: int) -> Config:
    """Where K varies, a block's sums wait in L1 for the next block of K."""
    wanted = {**many, "threads": threads, "order": "rows", "n_block": USUAL_LENGTH}
    wanted |= {"m_block": 96, "prefetch": 0, "lookahead": 0, "fetch_dst": 0}
    if many.wei == "panel":
        wanted["wei"] = "step" if space.types[1].bits == MMAS[many.dot].b.bits == 32 else "packed"
    return space.nearest(wanted)


def _with_rows(space: "GemmSpace", rows: int) -> "GemmSpace":
    resized = copy(space)
    resized.shape = replace(space.shape, m=rows)
    return resized


def for_shape(
    space: "GemmSpace", threads: int | None = None, merit: Callable[[Config], float] = lambda _: 1
) -> Config:
    wanted: dict[str, Value] = {"dot": space.usual_mma(), "lookahead": 1}
    wanted["unroll"] = space.usual_unroll(wanted["dot"])
    # Weights that come from beyond L2 arrive no faster in a wider panel.
    distant = space.weight_bytes > space.machine.l2
    widest = 8 if not distant else 2 if MMAS[str(wanted["dot"])].has_tile_registers else 4
    tiles = [
        space.nearest(wanted | {"vectors": vectors, "rows": rows})
        for vectors in list(space.vectors.values(space, space.nearest(wanted)))[:widest]
        for rows in space.rows.values(space, space.nearest(wanted | {"vectors": vectors}))
    ]
    c = min(tiles, key=space.tile_cost)
    wanted |= {"vectors": c.vectors, "rows": c.rows}
    if space.compression(c) > 1 or space.variable_weights:
        wanted["wei"] = "panel" if space.shape.m > 3 * c.rows else "step"
    if space.shape.m <= 2 and space.transposes(c):  # each column is a stream of its own
        wanted["vectors"] = 1
    unaided = space.machine.streams_unaided and space.compression(c) == 1
    ahead = 4096 if space.machine.streams_unaided else 16384
    wanted["prefetch"] = ahead if distant and space.shape.m <= c.rows and not unaided else 0
    wide = space.shape.n > 4 * c.vectors * space.lanes(c)
    if (wide and not space.src_is_operand(c)) or not space.shape.a_along_k:
        wanted["src"] = "copy"
    if space.weight_bytes <= space.shape.batch * 2 * space.machine.l1:  # so write whole rows
        wanted["order"] = "rows"
    if MMAS[c.dot].has_tile_registers:
        wanted |= space.for_tiles(c, distant) | {"lookahead": int(not space.variable_weights)}
        wanted["src"] = "place" if space.spares_copy(c) else "copy"
    elif space.stores_bind:
        wanted["fetch_dst"] = 2
    c = space.nearest(wanted)
    # A panel takes a quarter of L2, which leaves room for the next one and for the rows.
    panel = c.vectors * space.lanes(c) * space.k_block_bytes(c) / c.k_block
    reused = space.shape.m > c.rows
    k_block = space.machine.l2 / 4 / panel if reused else space.shape.k
    if reused and not space.shape.a_along_k:  # Its copy reads a line of every step.
        k_block = min(k_block, 8192 // MMAS[c.dot].a.bits)
    if MMAS[c.dot].uses_tiles and space.compression(c) > 2 and space.shape.m <= 8:
        k_block = space.machine.l1 / 3 / panel  # Few rows would wait for what is decoded into L2.
    blocks = ceil_div(space.shape.k, max(1, int(k_block)))
    wanted["k_block"] = ceil_div(space.shape.k, blocks)
    wanted["threads"] = threads or max(1, int(space.useful_threads(c)))
    c = space.nearest(wanted)

    def split(columns: Value, rows: Value) -> Config:
        blocks = Config({**c, "n_block": columns, "m_block": rows})
        orders = (o for o in space.order.values(space, blocks) if o == wanted.get("order"))
        return Config({**blocks, "order": next(orders, "columns")})

    splits = (
        split(columns, rows)
        for columns in space.n_block.values(space, c)
        for rows in space.m_block.values(space, Config({**c, "n_block": columns}))
    )
    best = min(splits, key=lambda c: space.block_cost(c) / merit(c))
    return space.nearest(wanted | {"n_block": best.n_block, "m_block": best.m_block})
