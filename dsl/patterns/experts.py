"""Reading a grouped matmul as one contraction, whose batch index is the group of each row."""

from dataclasses import dataclass

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    as_read,
    cast,
    inline,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    variable,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.patterns.contraction import Axes, Contraction, factors_of
from tilewright.dsl.patterns.matching import axes, require, same, term_of


@dataclass(frozen=True)
class GroupedContraction(Contraction):
    """A contraction in which each row belongs to just one batch index, its group.

    Group `g` has the rows from `offsets[g - 1]` up to `offsets[g]`, and the last has all the rest.
    """

    @classmethod
    def of(cls, declaration: Declaration) -> "GroupedContraction":
        """Recognise the declaration of a grouped matmul, or refuse it."""
        problem, output = declaration.problem, declaration.outputs["dst"]
        (i, j), (rows, columns) = axes("i", shape_of(output)), shape_of(output)
        groups, terms, _ = problem.inputs["wei"].shape
        g, k = variable("group"), Axes(axes("k", [terms]))

        def by_group(tensor: Tensor, at: list[Expr]) -> Expr | None:
            return tensor(g, *at[1:]) if at and is_own_group(declaration, at[0], i) else None

        value = map_reads(inline(output(i, j)), by_group)
        sums = [(tensor, at) for tensor, at in reads_in(value) if is_reduction(tensor)]
        one = sums and all(same(tensor(*at), sums[0][0](*sums[0][1]), {}) for tensor, at in sums)
        require(one, "a result reads only its own sum and its own group")
        term = map_reads(term_of(*sums[0], k.extents), by_group)
        require(not any(is_reduction(t) for t, _ in reads_in(term)), "a row reads its own group")
        a, b = factors_of(term, k, problem)
        apart = j not in variables(a.value()) and i not in variables(b.value())
        require(apart, "only A varies along the rows, and only B along the columns")
        total = variable("total", str(sums[0][0].dtype))
        epilogue = map_reads(value, lambda tensor, _: total if is_reduction(tensor) else None)
        batch, m, n = Axes({g: groups}), Axes({i: rows}), Axes({j: columns})
        return cls(problem, "dst", [i, j], batch, m, n, k, a, b, total, epilogue)

    @property
    def end(self) -> Expr:
        """A group's element of `offsets`, in terms of the batch axis."""
        return placeholders(self.problem)["offsets"](*self.batch.extents)


def is_own_group(declaration: Declaration, at: Expr, row: Expr) -> bool:
    """Whether an index counts the groups that have ended before a row."""
    found = as_read(at.value if isinstance(at, tirx.Cast) else at)
    if found is None or not is_reduction(found[0]):
        return False
    offsets = placeholders(declaration.problem)["offsets"]
    ended = axes("g", [shape_of(offsets)[0] - 1])
    has_ended = tirx.Select(offsets(*ended) <= cast(row, "int32"), 1, 0)
    return same(term_of(*found, ended), has_ended, {})
