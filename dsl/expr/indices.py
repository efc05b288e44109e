"""Index variables, and what their extents settle about the expressions that use them."""

from collections.abc import Iterator, Mapping, Sequence

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Mutator,
    Node,
    Tree,
    Var,
    analyzer_for,
    as_read,
    constant_of,
    find,
    index,
    is_call,
    map_reads,
    reads_in,
    simplify,
    size_in,
    sized_stride_of,
    substitute,
)
from tilewright.problems.sizes import generic, greatest

Extents = Mapping[Var, int]

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)


def variables_for(shape: Sequence[int]) -> dict[Var, int]:
    """A new index variable for each dimension of a shape, with its extent."""
    return {tirx.Var(f"i{d}", INDEX): size for d, size in enumerate(shape)}


def _is_index(node: Expr) -> bool:
    return isinstance(node.ty, ir.PrimType) and str(node.ty.dtype) == INDEX


def tidied(node: Tree, extents: Extents) -> Tree:
    """Indices simplified, and the guards that the extents settle taken away."""
    analyzer = analyzer_for(extents, node)
    node = substitute(node, {var: index(0) for var, extent in extents.items() if extent == 1})

    def arithmetic(node: Expr, mutator: Mutator) -> Expr:
        is_plain = _is_index(node) and not reads_in(node)
        return analyzer.simplify(node) if is_plain else mutator.default_mutate(node)

    def guard(call: Expr, mutator: Mutator) -> Expr:
        if found := as_read(call):
            return found[0](*map(mutator.mutate, found[1]))
        if is_call(call, "if_then_else"):
            # TVM's simplifier cannot hash a read of a tensor.
            blind = map_reads(call.args[0], lambda tensor, _: tirx.Var("element", tensor.dtype))
            holds = constant_of(analyzer.simplify(blind))
            if holds is not None:
                return mutator.mutate(call.args[1 if holds else 2])
        return mutator.default_mutate(call)

    def renamed(named: tirx.Let, mutator: Mutator) -> Expr:  # TVM lets no two copies share a name
        name = tirx.Var(named.var.name, named.var.ty)
        body = substitute(named.body, {named.var: name})
        return tirx.Let(name, mutator.mutate(named.value), mutator.mutate(body))

    callbacks = [(_ARITHMETIC, arithmetic), (ir.Call, guard), (tirx.Let, renamed)]
    return tvm_ffi.structural_mutate(node, callbacks)


def divisions(node: Node, extents: Extents) -> Iterator[tuple[Var, int]]:
    """Each variable that is itself divided, and by what."""
    for division in find(node, (tirx.FloorDiv, tirx.FloorMod)):
        by = constant_of(division.b)
        if isinstance(division.a, tirx.Var) and by and by < greatest(extents.get(division.a, 0)):
            yield division.a, by


def indices_in(node: Node) -> list[Expr]:
    """Every index expression that is not part of a larger one."""
    found = []

    def visit(value: Expr) -> tvm_ffi.WalkResult | None:
        if not _is_index(value):
            return None
        found.append(value)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(node, [((*_ARITHMETIC, tirx.Var), visit)], order="pre")
    return found


def step_of(offset: Expr, var: Var) -> int:
    """How far the first step of a variable moves an offset; very far if a table decides that."""
    moved = substitute(offset, {var: index(1)}) - substitute(offset, {var: index(0)})
    step = size_in(simplify(moved))
    step = sized_stride_of(offset, var) if step is None else step
    return 1 << 400 if step is None else abs(generic(step))


def recombined(offset: Expr) -> Expr:
    """`x // n * n + x % n` as `x`, which TVM misses if n is a size, or a stride holds one."""
    while True:
        for rest in find(offset, tirx.FloorMod):
            whole = tirx.FloorDiv(rest.a, rest.b)
            q, r = tirx.Var("q", INDEX), tirx.Var("r", INDEX)
            named = _replaced(offset, [(rest, r), (whole, q)])
            step, outer = sized_stride_of(named, r), sized_stride_of(named, q)
            by = size_in(rest.b)
            if step and by and outer == step * by:
                offset = substitute(named, {q: index(0), r: rest.a})
                break
        else:
            return offset


def _replaced(node: Expr, pairs: Sequence[tuple[Expr, Var]]) -> Expr:
    def visit(division: Expr, mutator: Mutator) -> Expr:
        found = (var for value, var in pairs if ir.prim.expr_deep_equal(division, value))
        var = next(found, None)
        return mutator.default_mutate(division) if var is None else var

    return tvm_ffi.structural_mutate(node, ((tirx.FloorDiv, tirx.FloorMod), visit))
