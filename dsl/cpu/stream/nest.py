"""From a declaration's indices to the fewest, longest loops that go through memory in order.

dst[n, c, h, w] = src[n, c, h, w] * scale[c]        both aBcd16b

split    c -> (c1, c0), wherever a layout or a group divides an index
order    n, c1, h, w, c0, by the strides of one access
merge    (h, w) -> hw, since every access steps through both as through one
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from tvm import tirx

from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Node,
    Var,
    index,
    sized_stride_of,
    stride_of,
    substitute,
)
from tilewright.dsl.expr.indices import Extents, divisions, indices_in, step_of, tidied
from tilewright.targets.sizes import ceil_div

SHORTEST_RUN = 8
"""Neighbours in memory are not split into runs shorter than this, for the sake of an operand."""
WIDEST_STEP = 64
"""The most elements that an inner loop takes at a time."""
LARGE_STEP = 16384
"""So many elements in one step of a dimension are worth sharing among threads."""
TASKS_PER_THREAD = 8
"""With so many each, it hardly matters that some threads have one task more."""


@dataclass(frozen=True)
class LoopNest:
    """Loops in the order of memory, from `Loops.loop_nest`. `dims` run from outermost to innermost.

    A reduction runs over those that are `reduced`. `nodes` are the expressions and stores that were
    given, now in terms of the indices of `dims`.
    """

    dims: Sequence[Dim]
    reduced: Sequence[Dim]
    nodes: Sequence[Any]

    @property
    def kept(self) -> list[Dim]:
        """The dimensions that are not reduced. There is always one, if only of size 1."""
        return [dim for dim in self.dims if dim not in self.reduced]

    @classmethod
    def of(
        cls, guide: Expr, nodes: Sequence[Any], kept: Extents, reduced: Extents | None = None
    ) -> "LoopNest":
        """Order the loops by their strides in the offset `guide`."""
        extents, is_reduced = {**kept, **(reduced or {})}, set(reduced or ())
        guide, *nodes = tidied([guide, *nodes], extents)
        extents = {var: extent for var, extent in extents.items() if extent != 1}
        while cut := _next_split(guide, nodes, extents):
            var, by = cut
            high = tirx.Var(var.name, INDEX)
            extents |= {high: extents[var] // by, var: by}
            is_reduced |= {high} if var in is_reduced else set()
            guide, *nodes = tidied(substitute([guide, *nodes], {var: high * by + var}), extents)

        indices = indices_in(nodes)
        runs: list[list[Var]] = []
        for var in sorted(extents, key=lambda var: -step_of(guide, var)):
            above = runs[-1][-1] if runs else var
            alike = runs and (var in is_reduced) == (above in is_reduced)
            if alike and all(_continues(i, above, var, extents[var]) for i in indices):
                runs[-1].append(var)
            else:
                runs.append([var])
        dims = [Dim(f"d{i}", prod(extents[var] for var in run)) for i, run in enumerate(runs)]
        values = dict.fromkeys(extents, index(0))
        values |= {run[-1]: dim.index for run, dim in zip(runs, dims, strict=True)}
        summed = [dim for run, dim in zip(runs, dims, strict=True) if run[0] in is_reduced]
        spare = [Dim("d", 1)] if summed == dims else []
        return cls([*spare, *dims], summed, list(substitute(list(nodes), values)))

    def tile(self, threads: int, tiles: Mapping[Dim, int]) -> "Tiling":
        """Split the kept dimensions into blocks for the threads, and some of them into tiles.

        for i, j    ->    for i_block, j_block, i, j        (with {j: 16}, j steps by 16)
        """
        return Tiling(block_sizes(self.kept, threads, tiles), tiles)


def _next_split(guide: Expr, nodes: Sequence[Node], extents: Extents) -> tuple[Var, int] | None:
    for var, by in divisions([guide, *nodes], extents):
        if extents[var] % by == 0 and (by >= SHORTEST_RUN or stride_of(guide, var) != 1):
            return var, by
    return None


def _continues(offset: Expr, outer: Var, inner: Var, extent: int) -> bool:
    step = sized_stride_of(offset, inner)
    return step is not None and sized_stride_of(offset, outer) == step * extent


def block_sizes(
    dims: Sequence[Dim],
    threads: int,
    steps: Mapping[Dim, int],
    longest: Mapping[Dim, int] | None = None,
) -> dict[Dim, int]:
    """A block size for each dimension: cut the outermost, just enough to load threads evenly.

    Blocks are multiples of `steps`, and not much above `longest`.
    """
    blocks, tasks = {}, 1
    for position, dim in enumerate(dims):
        step = steps.get(dim, 1)
        size = max(1, dim.typical)
        count = ceil_div(size, step)
        wanted = 1 if tasks >= TASKS_PER_THREAD * threads else threads // gcd(tasks, threads)
        if dim.varies and threads > 1:  # Other sizes must share out well too.
            wanted = ceil_div(2 * TASKS_PER_THREAD * threads, tasks)
        if count % wanted and count < TASKS_PER_THREAD * wanted and dim is not dims[-1]:
            wanted = count
        wanted *= ceil_div(size, wanted * (longest or {}).get(dim, size))
        blocks[dim] = ceil_div(count, wanted) * step
        # A call may have one image where the sample point has several, so each must share out.
        if not dim.varies or prod(inner.typical for inner in dims[position + 1 :]) < LARGE_STEP:
            tasks *= ceil_div(size, blocks[dim])
    return blocks


class Tiling:
    """Two axes for each dimension: one over its parallel `blocks`, and the `steps` through a block.

    A step is a whole tile if the dimension is among `tiles`, and otherwise one element.
    Each call evens out the blocks of the longest dimension that varies, unless that is `reduced`.
    """

    def __init__(
        self,
        blocks: Mapping[Dim, int],
        tiles: Mapping[Dim, int] | None = None,
        reduced: Sequence[Dim] = (),
    ) -> None:
        self.blocks: dict[Dim, Axis] = {}
        self.steps: dict[Dim, Axis] = {}
        for dim, size in blocks.items():
            name, tile = dim.index.name, (tiles or {}).get(dim)
            units = {f"{name}_block": size, name: tile or 1}
            self.blocks[dim], self.steps[dim] = dim.split(name if tile else None, **units)
        if varying := [dim for dim in blocks if dim.varies and dim not in reduced]:
            dim = max(varying, key=lambda dim: (ceil_div(dim.typical, blocks[dim]), dim.typical))
            vectors = gcd(blocks[dim], WIDEST_STEP) if dim is list(blocks)[-1] else 1
            self.blocks[dim].even(self.blocks[dim].within("step", (tiles or {}).get(dim, vectors)))

    @property
    def axes(self) -> list[Axis]:
        """All the blocks, and then all the steps."""
        return [*self.blocks.values(), *self.steps.values()]
