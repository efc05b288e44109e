"""Reductions that one pass can take together, and the outputs that they end in."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    compute,
    constant_of,
    element,
    index,
    inline,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    simplify,
    substitute,
    variable,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.patterns.matching import require


@dataclass(frozen=True)
class Column:
    """One reduction: `tensor` combines `term` by `combiner`, and outputs read it as `total`."""

    tensor: Tensor
    term: Expr
    combiner: Expr
    total: Var


@dataclass(frozen=True)
class Columns:
    """`reductions` of one shape, at the indices `at`, that all run over the variables `over`.

    `kept` has the extent of each variable among the indices. `outputs` has the indices and value of
    each output whose elements need only their own totals, and tensors that are already stored.
    """

    reductions: Sequence[Column]
    at: Sequence[Expr]
    kept: Mapping[Var, int]
    over: Mapping[Var, int]
    outputs: Mapping[str, tuple[list[Expr], Expr]]

    @classmethod
    def of(cls, declaration: Declaration, first: Tensor, stored: Collection[object]) -> "Columns":
        """A reduction of a declaration, with the others like it that read only what is `stored`."""

        def needs(value: Expr) -> tuple[Expr, list[tuple[Tensor, list[Expr]]]]:
            value = inline(value, lambda t: is_reduction(t) or t in stored)
            return value, [
                (t, i) for t, i in reads_in(value) if is_reduction(t) and t not in stored
            ]

        shape, steps = shape_of(first), list(extents_of(first.op.body[0]).values())
        kept = {variable(f"i{d}", INDEX): n for d, n in enumerate(shape) if n != 1}
        over, at = {variable(f"k{d}", INDEX): n for d, n in enumerate(steps)}, _spread(kept, shape)
        columns = {}
        for tensor in filter(is_reduction, declaration.tensors()):
            extents = extents_of(tensor.op.body[0])
            if tensor not in stored and (shape_of(tensor), [*extents.values()]) == (shape, steps):
                node = element(tensor, at)
                plain = len(node.source) == 1 and isinstance(node.condition, tirx.IntImm)
                require(plain, f"{tensor.name} combines one value at every step")
                moved = dict(zip(extents_of(node), over, strict=True))
                term, waits = needs(substitute(node.source[0], moved))
                if not waits:
                    total = variable(tensor.name, str(tensor.dtype))
                    columns[tensor] = Column(tensor, term, node.combiner, total)
        require(first in columns, f"{first.name} reads no reduction that is yet to be stored")

        outputs = {}
        for name, output in declaration.outputs.items():
            if [n for n in shape_of(output) if n != 1] == list(kept.values()):
                value, reads = needs(output(*(where := _spread(kept, shape_of(output)))))
                if reads and all(t in columns and _coincide(i, at, kept) for t, i in reads):
                    value = map_reads(
                        value, lambda t, _: columns[t].total if t in columns else None
                    )
                    outputs[name] = where, value
        return cls(list(columns.values()), at, kept, over, outputs)

    def rfactor(self, parts: int) -> tuple["Columns", "Columns"]:
        """Two passes. The first is to store `parts` partial results, and the second combines them.

        The one variable that the second runs `over` is the first index at which the first stores.
        """
        at = [part := variable("part", INDEX), *self.kept]
        shape = [parts, *self.kept.values()]
        first, second = [], []
        for each in self.reductions:
            (identity,) = each.combiner.identity_element
            partial = compute(shape, lambda *_, start=identity: start, f"{each.tensor.name}_parts")
            first.append(replace(each, tensor=partial))
            second.append(replace(each, term=partial(*at)))
        return (
            replace(self, reductions=first, at=at, outputs={}),
            replace(self, reductions=second, over={part: parts}),
        )


def _spread(kept: Mapping[Var, int], shape: Sequence[int]) -> list[Expr]:
    """The variables in turn, with 0 for each dimension of size 1."""
    remaining = iter(kept)
    return [index(0) if n == 1 else next(remaining) for n in shape]


def _coincide(a: Sequence[Expr], b: Sequence[Expr], extents: Mapping[Var, int]) -> bool:
    return all(constant_of(simplify(x - y, extents)) == 0 for x, y in zip(a, b, strict=True))
