"""A reorder that changes the innermost axis, reading and writing whole cache lines.

for each tile of `rows` x `columns`, with a block:
    load it along the columns, as src lies, into shared memory
    compute and store it along the rows, as dst lies
"""

from collections.abc import Iterator

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, gpu
from tilewright.schedules.gpu.transpose.space import TransposeSpace

Known = dict[Expr, Expr]


def plan(space: TransposeSpace, loops: gpu.Loops, c: lang.Config) -> None:
    dst, extents = loops.place("dst"), lang.variables_for(loops.place("dst").spec.shape)
    at = list(extents)
    read = lang.placeholders(loops.problem)["src"](*at)
    held = lang.variable("held", lang.type_of(read))

    def from_tile(tensor: lang.Tensor, index: list[Expr]) -> Expr | None:
        own = tensor.name == "src" and all(i.same_as(var) for i, var in zip(index, at, strict=True))
        return held if own else None

    value = lang.map_reads(lang.inline(loops.declaration.outputs["dst"](*at)), from_tile)
    lang.require(held in lang.variables(value), "each element of dst reads that of src")
    tensors = loops.declaration.tensors()
    lang.require(not any(map(lang.is_reduction, tensors)), "nothing is a reduction")
    others = [d for d in dst.spec.order if d not in (*space.down, *space.across)]
    batch, rows, columns = (
        lang.Axes({at[d]: extents[at[d]] for d in dims})
        for dims in (others, space.down, space.across)
    )
    counts = [batch.size, gpu.ceil_div(rows.size, c.rows), gpu.ceil_div(columns.size, c.columns)]

    with loops.launch(counts[0] * counts[1] * counts[2], c.threads, early=True) as grid:
        evaluate, pitch = grid.evaluate, c.columns + 1  # A column then lies in all the banks.
        tile = grid.shared(4 * c.rows * pitch)
        image, *corner = map(
            gpu.bind, lang.unflatten(lang.cast(grid.block, evaluate.index_type), counts)
        )

        def vectors(along: lang.Axes, lanes: int) -> Iterator[tuple[Expr, list[Known], list[Expr]]]:
            """For each of a thread's vectors: whether it exists, its lanes, and their slots."""
            var, down = list(along.extents)[-1], along is rows
            length, lines = (c.rows, c.columns) if down else (c.columns, c.rows)
            for first in range(0, length * lines, c.threads * lanes):
                line, step = lang.unflatten(grid.thread * lanes + first, [lines, length])
                i, j = (step, line) if down else (line, step)
                row, column = (
                    gpu.bind(corner[0] * c.rows + i),
                    gpu.bind(corner[1] * c.columns + j),
                )
                known = batch.at(image) | rows.at(row) | columns.at(column)
                slot, apart = tile + 4 * (i * pitch + j), 4 * pitch if down else 4
                yield (
                    lang.all_of([row < rows.size, column < columns.size]),
                    [known | {var: known[var] + lane} for lane in range(lanes)],
                    [slot + apart * lane for lane in range(lanes)],
                )

        grid.admit_next()
        grid.await_inputs()
        loaded = [  # All are in flight together.
            (evaluate.preload([read], each, at[space.across[-1]], exists), slots)
            for exists, each, slots in vectors(columns, space.load_lanes)
        ]
        for each, slots in loaded:
            for lane, slot in zip(each, slots, strict=True):
                grid.store("shared", slot, [lane[read]])
        grid.sync()
        for exists, each, slots in vectors(rows, space.store_lanes):
            with gpu.when(exists):
                each = evaluate.preload([value], each, at[space.down[-1]])
                xs = [grid.load("shared", slot, 1, lang.type_of(held))[0] for slot in slots]
                pairs = zip(each, xs, strict=True)
                values = [gpu.bind(evaluate(value, lane | {held: x})) for lane, x in pairs]
                evaluate.store_lanes(dst, at, each, at[space.down[-1]], values)
