"""Reading a grouped matmul as the same product for each group of rows."""

from collections.abc import Sequence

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
    simplify,
    substitute,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.patterns.matching import axes, require, same, term_of
from tilewright.problems.problem import Problem


def one_group(whole: Declaration, model: Problem) -> Declaration:
    """A grouped matmul's declaration for the rows of one group, over the arguments of `model`."""
    specs, inputs, shape = whole.problem.inputs, placeholders(model), model.outputs["dst"].shape
    (i, j), (row, _) = axes("i", shape), axes("row", shape)
    over, ended = axes("k", specs["src"].shape[1:]), axes("g", [specs["wei"].shape[0] - 1])
    has_ended = tirx.Select(
        placeholders(whole.problem)["offsets"](*ended) <= cast(i, "int32"), 1, 0
    )

    def is_own_group(at: Expr) -> bool:
        found = as_read(at.value if isinstance(at, tirx.Cast) else at)
        if found is None or not is_reduction(found[0]):
            return False
        return same(term_of(*found, ended), has_ended, {})

    def argument(tensor: Tensor, at: list[Expr]) -> Expr | None:
        if is_reduction(tensor):
            return None
        name, (first, *rest), by_group = tensor.name, at, tensor.name.startswith(("wei", "bia"))
        broadcasts = specs[name].shape[0] == 1 and constant_of(simplify(first)) == 0
        own = broadcasts or (is_own_group(first) if by_group else first.same_as(i))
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
