"""From a declaration's indices to the fewest, longest loops that go through memory in order.

dst[n, c, h, w] = src[n, c, h, w] * scale[c]        both aBcd16b

split    c -> (c1, c0), wherever a layout or a group divides an index
order    n, c1, h, w, c0, by the strides of one access
merge    (h, w) -> hw, since every access steps through both as through one
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Var,
    called,
    constant_of,
    find,
    index,
    map_reads,
    simplify,
    stride_of,
    substitute,
)
from tilewright.targets.sizes import ceil_div

Extents = Mapping[Var, int]

SHORTEST_RUN = 8
"""Neighbours in memory are not split into runs shorter than this, for the sake of an operand."""
TASKS_PER_THREAD = 8
"""With so many each, it hardly matters that some threads have one task more."""

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)


def variables_for(shape: Sequence[int]) -> dict[Var, int]:
    return {tirx.Var(f"i{d}", INDEX): size for d, size in enumerate(shape)}


def _is_index(node: Expr) -> bool:
    return isinstance(node.ty, ir.PrimType) and str(node.ty.dtype) == INDEX


def analyzer_for(extents: Extents) -> Any:
    analyzer = sym.Analyzer()
    for var, extent in extents.items():
        analyzer.bind(var, ir.Range(index(0), index(extent)))
    return analyzer


def tidied(node: Any, extents: Extents) -> Any:
    """Indices simplified, and the guards that the extents settle taken away."""
    analyzer = analyzer_for(extents)
    node = substitute(node, {var: index(0) for var, extent in extents.items() if extent == 1})

    def arithmetic(node: Expr, mutator: Any) -> Expr:
        return analyzer.simplify(node) if _is_index(node) else mutator.default_mutate(node)

    def guard(call: Expr, mutator: Any) -> Expr:
        if called(call) == "tensor_load":
            return call.args[0](*(mutator.mutate(i) for i in call.args[1:]))
        if called(call) == "if_then_else":
            # TVM's simplifier cannot hash a read of a tensor.
            blind = map_reads(call.args[0], lambda tensor, _: tirx.Var("element", tensor.dtype))
            holds = constant_of(analyzer.simplify(blind))
            if holds is not None:
                return mutator.mutate(call.args[1 if holds else 2])
        return mutator.default_mutate(call)

    def renamed(named: Expr, mutator: Any) -> Expr:  # TVM lets no two copies share a name
        name = tirx.Var(named.var.name, named.var.ty)
        body = substitute(named.body, {named.var: name})
        return tirx.Let(name, mutator.mutate(named.value), mutator.mutate(body))

    callbacks = [(_ARITHMETIC, arithmetic), (ir.Call, guard), (tirx.Let, renamed)]
    return tvm_ffi.structural_mutate(node, callbacks)


def divisions(node: Any, extents: Extents) -> Iterator[tuple[Var, int]]:
    """Each variable that is itself divided, and by what."""
    for division in find(node, (tirx.FloorDiv, tirx.FloorMod)):
        by = constant_of(division.b)
        if isinstance(division.a, tirx.Var) and by and by < extents.get(division.a, 0):
            yield division.a, by


def _indices(node: Any) -> list[Expr]:
    """Every index expression that is not part of a larger one."""
    found = []

    def visit(value: Expr) -> Any:
        if not _is_index(value):
            return None
        found.append(value)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(node, [((*_ARITHMETIC, tirx.Var), visit)], order="pre")
    return found


def step_of(offset: Expr, var: Var) -> int:
    """How far the first step of a variable moves an offset; very far if a table decides that."""
    moved = substitute(offset, {var: index(1)}) - substitute(offset, {var: index(0)})
    step = constant_of(simplify(moved))
    return 1 << 62 if step is None else abs(step)


@dataclass(frozen=True)
class Walk:
    """`dims` run from outermost to innermost, and `nodes` are in terms of their indices.

    `inner` are those that stand for the second set of variables, the ones a reduction runs over.
    """

    dims: Sequence[Dim]
    inner: Sequence[Dim]
    nodes: Sequence[Any]

    @property
    def outer(self) -> list[Dim]:
        return [dim for dim in self.dims if dim not in self.inner]

    @classmethod
    def of(
        cls, guide: Expr, nodes: Sequence[Any], outer: Extents, inner: Extents | None = None
    ) -> "Walk":
        """Follow the offset `guide`. There is always an outer dimension, if only of size 1."""
        extents, is_inner = {**outer, **(inner or {})}, set(inner or ())
        guide, *nodes = tidied([guide, *nodes], extents)
        extents = {var: extent for var, extent in extents.items() if extent != 1}
        while cut := _next_split(guide, nodes, extents):
            var, by = cut
            high = tirx.Var(var.name, INDEX)
            extents |= {high: extents[var] // by, var: by}
            is_inner |= {high} if var in is_inner else set()
            guide, *nodes = tidied(substitute([guide, *nodes], {var: high * by + var}), extents)

        indices = _indices(nodes)
        runs: list[list[Var]] = []
        for var in sorted(extents, key=lambda var: -step_of(guide, var)):
            above = runs[-1][-1] if runs else None
            alike = above is not None and (var in is_inner) == (above in is_inner)
            if alike and all(_continues(i, above, var, extents[var]) for i in indices):
                runs[-1].append(var)
            else:
                runs.append([var])
        dims = [Dim(f"d{i}", prod(extents[var] for var in run)) for i, run in enumerate(runs)]
        values = dict.fromkeys(extents, index(0))
        values |= {run[-1]: dim.index for run, dim in zip(runs, dims, strict=True)}
        summed = [dim for run, dim in zip(runs, dims, strict=True) if run[0] in is_inner]
        spare = [Dim("d", 1)] if summed == dims else []
        return cls([*spare, *dims], summed, list(substitute(list(nodes), values)))


def _next_split(guide: Expr, nodes: Sequence[Any], extents: Extents) -> tuple[Var, int] | None:
    for var, by in divisions([guide, *nodes], extents):
        if extents[var] % by == 0 and (by >= SHORTEST_RUN or stride_of(guide, var) != 1):
            return var, by
    return None


def _continues(offset: Expr, outer: Var, inner: Var, extent: int) -> bool:
    step = stride_of(offset, inner)
    return step is not None and stride_of(offset, outer) == step * extent


def shared_out(
    dims: Sequence[Dim],
    threads: int,
    steps: Mapping[Dim, int],
    longest: Mapping[Dim, int] | None = None,
) -> dict[Dim, int]:
    """A block size for each dimension: cut the outermost, just enough to load threads evenly.

    Blocks are multiples of `steps`, and not much above `longest`.
    """
    blocks, tasks = {}, 1
    for dim in dims:
        step = steps.get(dim, 1)
        count = ceil_div(dim.bound, step)
        wanted = 1 if tasks >= TASKS_PER_THREAD * threads else threads // gcd(tasks, threads)
        if count % wanted and count < TASKS_PER_THREAD * wanted and dim is not dims[-1]:
            wanted = count
        wanted *= ceil_div(dim.bound, wanted * (longest or {}).get(dim, dim.bound))
        blocks[dim] = ceil_div(count, wanted) * step
        tasks *= ceil_div(dim.bound, blocks[dim])
    return blocks


class LoopNest:
    """Dimensions as parallel `blocks`, and the `steps` through one: elements, or whole `tiles`."""

    def __init__(self, blocks: Mapping[Dim, int], tiles: Mapping[Dim, int] | None = None) -> None:
        self.blocks: dict[Dim, Axis] = {}
        self.steps: dict[Dim, Axis] = {}
        for dim, size in blocks.items():
            name, tile = dim.index.name, (tiles or {}).get(dim)
            units = {f"{name}_block": size, name: tile or 1}
            self.blocks[dim], self.steps[dim] = dim.split(name if tile else None, **units)

    @property
    def axes(self) -> list[Axis]:
        return [*self.blocks.values(), *self.steps.values()]
