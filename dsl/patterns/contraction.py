"""Reading a declaration as a contraction: an epilogue over a sum of products of two factors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd, prod

from tvm import tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    all_of,
    as_read,
    cast,
    constant_of,
    element,
    find,
    guarded,
    index,
    inline,
    is_reduction,
    map_reads,
    simplify,
    substitute,
    type_of,
    unflatten,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.matching import refusal, unguarded
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem


@dataclass(frozen=True)
class Axes:
    """Declared axes that play one role, outermost first, taken together as one flat index."""

    extents: Mapping[Var, int]

    @property
    def size(self) -> int:
        return prod(self.extents.values())

    def flat(self) -> Expr:
        """The flat index, in terms of the axes."""
        position = index(0)
        for var, extent in self.extents.items():
            position = position * extent + var
        return position

    def at(self, flat: Expr) -> dict[Var, Expr]:
        """The value of each axis at a flat index, ready for `substitute`."""
        moving = {var: extent for var, extent in self.extents.items() if extent != 1}
        values = zip(moving, unflatten(flat, list(moving.values())), strict=True)
        return dict.fromkeys(self.extents, index(0)) | dict(values)


@dataclass(frozen=True)
class Factor:
    """One side of the product: `(codes - zero) * scale` where `inside` holds, and 0 elsewhere.

    `zero` and `scale` stay the same over runs of the summed axis, so they can leave the inner
    loop. `type` is the argument's where `codes` is just an element of one, and otherwise None.
    """

    quantized: Expr
    type: DType | None
    zero: Expr | None = None
    scale: Expr | None = None
    inside: Expr | None = None

    @property
    def is_integer(self) -> bool:
        return type_of(self.quantized) == "int32"

    def unscaled(self) -> Expr:
        """`codes - zero`, padded with zeros."""
        return guarded(
            self.inside, self.quantized if self.zero is None else self.quantized - self.zero
        )

    def value(self) -> Expr:
        """The factor as it was declared."""
        if self.scale is None:
            return self.unscaled()
        return cast(self.unscaled(), type_of(self.scale)) * self.scale

    def source(self) -> tuple[Tensor, list[Expr]]:
        """The tensor that it reads, and the indices. A factor that computes more is refused."""
        if (found := as_read(self.quantized)) is None:
            raise refusal("each factor is an element of a tensor")
        return found

    def moved(self, values: Mapping[Var, Expr]) -> "Factor":
        """The factor with these values in place of some axes."""
        parts = self.quantized, self.zero, self.scale, self.inside
        quantized, *rest = substitute(list(parts), values)
        return Factor(quantized, self.type, *rest)


@dataclass(frozen=True)
class Contraction:
    """`output[at] = epilogue(sum over depth of left * right)`.

    `at` holds the output's axes. Only `right` varies along `columns` (at most one axis), only
    `left` along `rows`; the others are `batch`. In `epilogue`, the variable `total` is the sum.
    Expressions read arguments only: everything computed between has been inlined.

    An output axis that reads the sum by quotient and remainder, as channels in groups do, stands
    as two axes. If they overshoot its end, an output exists only `where` a condition holds.
    """

    problem: Problem
    output: str
    at: Sequence[Expr]
    batch: Axes
    m: Axes
    n: Axes
    k: Axes
    a: Factor
    b: Factor
    total: Var
    epilogue: Expr
    where: Expr | None = None

    @classmethod
    def of(cls, declaration: Declaration) -> "Contraction":
        problem = declaration.problem
        (name, output), *others = declaration.outputs.items()
        sums = [tensor for tensor in declaration.tensors() if is_reduction(tensor)]
        if others or len(sums) != 1:
            raise UnsupportedError(
                f"a contraction has one sum and one output, not {len(sums)} and {len(others) + 1}"
            )
        at = [tirx.Var(f"i{d}", INDEX) for d in range(output.ndim)]
        total, sum_at = tirx.Var("total", str(sums[0].dtype)), []

        def name_total(tensor: Tensor, indices: list[Expr]) -> Expr | None:
            if not is_reduction(tensor):
                return None
            sum_at.append(indices)
            return total

        epilogue = map_reads(inline(output(*at)), name_total)
        reduction = sums[0].op.body[0]
        if not sum_at or not isinstance(reduction.combiner.result[0], tirx.Add):
            raise UnsupportedError(f"{sums[0].name} is not a sum that the output reads")
        if any(str(other) != str(sum_at[0]) for other in sum_at):
            raise UnsupportedError(f"the output reads more than one element of {sums[0].name}")
        sizes = dict(zip(at, (int(size) for size in output.shape), strict=True))
        extents, pairs, where = _split_axes(sizes, sum_at[0])
        if pairs:
            at, epilogue = [pairs.get(var, var) for var in at], substitute(epilogue, pairs)
            ranges = {var: extent for var, extent in extents.items() if extent > 1}
            sum_at = [[simplify(substitute(i, pairs), ranges) for i in sum_at[0]]]
        summed = element(sums[0], sum_at[0])
        depth = Axes({axis.var: int(axis.dom.extent) for axis in summed.axis})
        left, right = factors_of(inline(summed.source[0]), depth, problem)

        in_left, in_right = variables(left.value()), variables(right.value())
        moving = [var for var in extents if extents[var] != 1]
        columns = [var for var in moving if var not in in_left][-1:]
        rows = [var for var in moving if var in in_left and var not in in_right]
        batch = [var for var in extents if var not in {*rows, *columns}]
        roles = (Axes({var: extents[var] for var in role}) for role in (batch, rows, columns))
        batch_axes, row_axes, column_axes = roles
        return cls(
            problem,
            name,
            at,
            batch_axes,
            row_axes,
            column_axes,
            depth,
            left,
            right,
            total,
            epilogue,
            where,
        )

    @property
    def extents(self) -> dict[Var, int]:
        """The extent of each axis that is not summed: those of the batch, of M and of N."""
        return {**self.batch.extents, **self.m.extents, **self.n.extents}

    def moved(self, values: Mapping[Var, Expr]) -> "Contraction":
        """With these values in place of some axes. Giving the new axes their roles is left open."""
        epilogue, where, *at = substitute([self.epilogue, self.where, *self.at], values)
        a, b = self.a.moved(values), self.b.moved(values)
        return replace(self, at=at, a=a, b=b, epilogue=epilogue, where=where)

    def along(self, row: Var) -> "Contraction":
        """The same with this one axis for its rows, whatever its extent, and the rest as batch."""
        others = {**self.batch.extents, **self.m.extents}
        extent = others.pop(row)
        return replace(self, batch=Axes(others), m=Axes({row: extent}))

    def run_of(self, *values: Expr | None) -> int:
        """Over how many steps of the summed axis all the values stay the same; 0 if over all."""
        return gcd(*(_run(value, self.k) for value in values if value is not None))

    def finish(self, total: Expr) -> Expr:
        """The output's value, given the sum."""
        return tirx.Let(self.total, cast(total, type_of(self.total)), self.epilogue)


def _split_axes(
    sizes: Mapping[Var, int], indices: Sequence[Expr]
) -> tuple[dict[Var, int], dict[Var, Expr], Expr | None]:
    """The axes once those that the indices divide are split, what those become, and their ends."""
    divisors = {i.a: int(i.b) for i in indices if isinstance(i, tirx.FloorDiv) and i.a in sizes}
    extents: dict[Var, int] = {}
    pairs, ends = {}, []
    for var, size in sizes.items():
        if divisor := divisors.get(var):
            outer, inner = (tirx.Var(f"{var.name}{part}", INDEX) for part in "qr")
            extents |= {outer: -(-size // divisor), inner: divisor}
            pairs[var] = outer * divisor + inner
            ends.append(pairs[var] < size if size % divisor else None)
        else:
            extents[var] = size
    return extents, pairs, all_of(ends)


def _run(value: Expr, depth: Axes) -> int:
    uses = [var for var in find(value, tirx.Var) if var in depth.extents]
    groups = [
        constant_of(division.b) or 1
        for division in find(value, tirx.FloorDiv)
        if isinstance(division.a, tirx.Var) and division.a in depth.extents
    ]
    if len(uses) > len(groups) or (uses and len(depth.extents) > 1):
        return 1
    return gcd(*groups)


def _scales(value: Expr, depth: Axes) -> tuple[Expr, list[Expr]]:
    """Split off the multipliers that do not change at every step of the sum."""
    if isinstance(value, tirx.Mul) and type_of(value).startswith("float"):
        for rest, scale in ((value.a, value.b), (value.b, value.a)):
            if _run(scale, depth) != 1:
                rest, scales = _scales(rest, depth)
                return rest, [*scales, scale]
    if isinstance(value, tirx.Cast) and type_of(value).startswith("float"):
        return _scales(value.value, depth)
    return value, []


def factors_of(term: Expr, depth: Axes, problem: Problem) -> tuple[Factor, Factor]:
    product, scales = _scales(term, depth)
    if not isinstance(product, tirx.Mul):
        raise UnsupportedError(
            f"a contraction sums a product of two factors, not a {type(product).__name__}"
        )
    return factor_of(product.a, depth, problem), factor_of(product.b, depth, problem, scales)


def factor_of(value: Expr, depth: Axes, problem: Problem, outer: Sequence[Expr] = ()) -> Factor:
    """A value as a factor of a sum over `depth`, times any `outer` scales."""
    value, scales = _scales(value, depth)
    zero, (inside, value) = None, unguarded(value)
    value, inner = _scales(value, depth)
    scales += inner
    if isinstance(value, tirx.Sub) and _run(value.b, depth) != 1:
        value, zero = value.a, value.b
    found = as_read(value)
    spec = problem.inputs.get(found[0].name) if found else None
    type = spec.type if spec else None
    scales += outer
    return Factor(value, type, zero, reduce(tirx.Mul, scales) if scales else None, inside)
