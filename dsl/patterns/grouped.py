"""Reading a grouped matmul as the same product for each group of rows, or as one contraction."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    as_read,
    cast,
    compute,
    constant_of,
    inline,
    is_reduction,
    map_reads,
    read,
    reads_in,
    shape_of,
    simplify,
    substitute,
    variable,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.patterns.contraction import Axes, Contraction, factors_of
from tilewright.dsl.patterns.matching import axes, require, same, term_of
from tilewright.problems.problem import Problem


def one_group(whole: Declaration, model: Problem) -> Declaration:
    """A grouped matmul's declaration for the rows of one group, over the arguments of `model`."""
    specs, inputs, shape = whole.problem.inputs, placeholders(model), model.outputs["dst"].shape
    (i, j), (row, _) = axes("i", shape), axes("row", shape)
    over = axes("k", specs["src"].shape[1:])

    def argument(tensor: Tensor, at: list[Expr]) -> Expr | None:
        if is_reduction(tensor):
            return None
        name, (first, *rest), by_group = tensor.name, at, tensor.name.startswith(("wei", "bia"))
        broadcasts = specs[name].shape[0] == 1 and constant_of(simplify(first)) == 0
        own = broadcasts or (_is_own_group(whole, first, i) if by_group else first.same_as(i))
        require(own and name in inputs, f"a row reads only its own part of {name}")
        lead = [] if name.startswith("wei") else [0 if by_group or broadcasts else row]
        return read(inputs[name], *lead, *rest)

    def own_sum(tensor: Tensor, at: list[Expr]) -> Expr | None:
        if not is_reduction(tensor):
            return None
        term = local(term_of(tensor, at, over))

        def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
            return substitute(term, dict(zip((row, j, *over), (*at, *k), strict=True)))

        if tensor not in sums:
            sums[tensor] = summed(shape, list(over.values()), product), at
        require(same(tensor(*at), tensor(*sums[tensor][1]), {}), "a result reads only its own sum")
        return sums[tensor][0](row, j)

    def local(value: Expr) -> Expr:
        value = map_reads(map_reads(value, argument), own_sum)
        require(i not in variables(value), "the rows of a group are computed alike")
        return value

    sums: dict[Tensor, tuple[Tensor, list[Expr]]] = {}
    value = local(inline(whole.outputs["dst"](i, j)))
    result = compute(shape, lambda *at: substitute(value, {row: at[0], j: at[1]}), "result")
    return Declaration(model, {"dst": result})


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
            return tensor(g, *at[1:]) if at and _is_own_group(declaration, at[0], i) else None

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


def _is_own_group(declaration: Declaration, at: Expr, row: Expr) -> bool:
    """Whether an index counts the groups that have ended before a row."""
    found = as_read(at.value if isinstance(at, tirx.Cast) else at)
    if found is None or not is_reduction(found[0]):
        return False
    offsets = placeholders(declaration.problem)["offsets"]
    ended = axes("g", [shape_of(offsets)[0] - 1])
    has_ended = tirx.Select(offsets(*ended) <= cast(row, "int32"), 1, 0)
    return same(term_of(*found, ended), has_ended, {})
