"""Reading a declaration as a matrix product whose sum runs over the entries of a sparse row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    element,
    inline,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    term_in,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.dsl.patterns.matching import axes, matched, require, same, unguarded


@dataclass(frozen=True)
class SparseProduct:
    """`output[at] = finish(the sum of term)`, over the axes `over`, both given with their extents.

    The last summed axis counts a row's entries, and only its first `length` steps add anything.
    `term` and `length` read arguments, and any `tables` of where each row's entries start.
    """

    output: Tensor
    at: Mapping[Var, int]
    over: Mapping[Var, int]
    term: Expr
    length: Expr
    tables: Sequence[Tensor]

    @classmethod
    def of(cls, declaration: Declaration, columns: int) -> "SparseProduct":
        """Recognise it, given the columns of the sparse matrix, or refuse the declaration."""
        tensors, output = declaration.tensors(), declaration.outputs["dst"]
        tables = [tensor for tensor in tensors if tensor.name.startswith("starts")]
        total, at = next(filter(is_reduction, tensors)), axes("i", shape_of(output))
        reduction = element(total, list(at))
        sums = [t(*i) for t, i in reads_in(inline(output(*at))) if is_reduction(t)]
        own = all(same(each, total(*at), {}) for each in sums)
        require(own and reducer_of(reduction) is tirx.Add, "a result reads only its own sum")
        exists, term = unguarded(inline(term_in(reduction), lambda t: t in tables))
        exists = matched(exists, tirx.LT, "only entries add to the sum")
        *_, (entry, most) = (over := extents_of(reduction)).items()
        require(
            exists.a.same_as(entry) and most == columns, "the sum runs over all of a row's entries"
        )
        return cls(output, at, over, term, exists.b, tables)

    def scattered(self) -> tuple[Expr, Expr, Expr]:
        """Where B is the sparse one: an entry's column, its value, and the element of A for it."""
        (i, j), (_, entry), (chosen, product) = self.at, self.over, unguarded(self.term)
        chosen = matched(chosen, tirx.EQ, "only entries add to the sum")
        product = matched(product, tirx.Mul, what := "a term is an entry x src")
        scatters = chosen.b.same_as(j) and not {i, j} & variables([chosen.a, product.a])
        require(scatters and not {j, entry} & variables(product.b), what)
        return chosen.a, product.a, product.b

    def finish(self, at: Sequence[Expr], total: Expr) -> Expr:
        """The value of an element of the output, given its sum."""
        return map_reads(inline(self.output(*at)), lambda t, _: total if is_reduction(t) else None)
