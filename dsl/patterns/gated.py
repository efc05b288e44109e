"""A gated pair of products: two sums over the same A, which one epilogue combines."""

from dataclasses import replace

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    compute,
    inline,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    substitute,
    term_in,
    variable,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.dsl.patterns.matching import axes, require, same


def gated(declaration: Declaration, kind: type[Contraction]) -> tuple[Contraction, Contraction]:
    """The contraction whose epilogue also reads the gate's `total`, and the gate's bare sum."""
    output = declaration.outputs["dst"]
    shape, sums = shape_of(output), filter(is_reduction, declaration.tensors())
    found = [t for t in sums if any(r.name == "gate" for r, _ in reads_in(_term(t)))]
    require(len(found) == 1, "one sum reads the gate's weights")
    total, at = variable("gate", str(found[0].dtype)), axes("i", shape)

    def named(tensor: Tensor, where: list[Expr]) -> Expr | None:
        if tensor != found[0]:
            return None
        require(same(tensor(*where), tensor(*at), at), "a result reads only its own gate")
        return total

    value = map_reads(inline(output(*at)), named)
    rest = compute(shape, lambda *i: substitute(value, dict(zip(at, i, strict=True))), "result")
    op, gate = (
        kind.of(Declaration(declaration.problem, {"dst": tensor}))
        for tensor in (rest, compute(shape, found[0], "result"))
    )
    theirs, ours = (each.extents | dict(each.k.extents) for each in (gate, op))
    require([*theirs.values()] == [*ours.values()], "the gate's sum has the shape of the other")
    moved = substitute(gate.a.value(), dict(zip(theirs, ours, strict=True)))
    require(same(moved, op.a.value(), ours), "both products have the same A")
    require(gate.b.scale is None and gate.b.zero is None, "the gate's weights are read as they are")
    return op, replace(gate, total=total, epilogue=total)


def _term(reduction: Tensor) -> Expr:
    return inline(term_in(reduction.op.body[0]))
