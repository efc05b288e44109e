"""Reading a declaration as a contraction: an epilogue over a sum of products of two factors."""

from collections.abc import Callable, Mapping, Sequence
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
    expect,
    find,
    guarded,
    index,
    inline,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    simplify,
    substitute,
    term_in,
    type_of,
    unflatten,
    variable,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.dsl.patterns.formats import Format
from tilewright.dsl.patterns.matching import axes, refusal, unguarded
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem

Prepare = Callable[[Expr, int, Sequence[Tensor]], Expr]
"""As `Loops.precompute`: stores what a value reads, but for some tensors, and inlines the rest."""


@dataclass(frozen=True)
class Axes:
    """Declared axes that play one role, outermost first, taken together as one flat index."""

    extents: Mapping[Var, int]

    @property
    def size(self) -> int:
        """The product of the extents."""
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
    """One side of the product: `(quantized - zero) * scale` where `inside` holds, and 0 elsewhere.

    `zero` and `scale` stay the same over runs of the summed axis, so they can leave the inner
    loop. `type` is the argument's where `quantized` is just an element of one, and otherwise None.
    """

    quantized: Expr
    type: DType | None
    zero: Expr | None = None
    scale: Expr | None = None
    inside: Expr | None = None

    @property
    def is_integer(self) -> bool:
        """Whether its values are integers, before any scale."""
        return type_of(self.quantized) == "int32"

    def unscaled(self) -> Expr:
        """`quantized - zero`, padded with zeros."""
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
        quantized, *rest = substitute([self.quantized, self.zero, self.scale, self.inside], values)
        return Factor(expect(quantized, Expr), self.type, *rest)


@dataclass(frozen=True)
class Contraction:
    """`output[at] = epilogue(the sum over k of a * b)`.

    `at` holds the output's axes. Only `b` varies along `n` (at most one axis), and only `a` along
    `m`; the others are `batch`. In `epilogue`, the variable `total` is the sum.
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
        """Recognise a declaration that is one sum of products and an epilogue, or refuse it."""
        (name, output), *others = declaration.outputs.items()
        sums = [tensor for tensor in declaration.tensors() if is_reduction(tensor)]
        if others or len(sums) != 1:
            raise UnsupportedError(
                f"a contraction has one sum and one output, not {len(sums)} and {len(others) + 1}"
            )
        at, term = axes("i", shape_of(output)), inline(term_in(sums[0].op.body[0]))
        return recognised(declaration.problem, name, at, inline(output(*at)), sums[0], term)

    @property
    def extents(self) -> dict[Var, int]:
        """The extent of each axis that is not summed: those of the batch, of M and of N."""
        return {**self.batch.extents, **self.m.extents, **self.n.extents}

    @property
    def output_axes(self) -> dict[Var, int]:
        """The `extents` in the order of `at`, where each of the output's axes stands as one."""
        return {var: self.extents[var] for var in (expect(i, Var) for i in self.at)}

    def transposed(self) -> "Contraction":
        """The same sum, with the roles of A and B exchanged, and so those of M and N."""
        return replace(self, m=self.n, n=self.m, a=self.b, b=self.a)

    def moved(self, values: Mapping[Var, Expr]) -> "Contraction":
        """With these values in place of some axes. Giving the new axes their roles is left open."""
        epilogue, *at = substitute([self.epilogue, *self.at], values)
        (where,) = substitute([self.where], values)
        a, b = self.a.moved(values), self.b.moved(values)
        return replace(self, at=at, a=a, b=b, epilogue=epilogue, where=where)

    def run_of(self, *values: Expr | None) -> int:
        """Over how many steps of the summed axis all the values stay the same; 0 if over all."""
        return gcd(*(_run(value, self.k) for value in values if value is not None))

    @property
    def format(self) -> Format | None:
        """Not public. B's quantized values as a function of narrow codes, if they are one."""
        extents = {**self.extents, **self.k.extents}
        return Format.of(self.b.quantized, self.run_of, extents, self.problem)

    def finish(self, total: Expr) -> Expr:
        """The output's value, given the sum."""
        return tirx.Let(self.total, cast(total, type_of(self.total)), self.epilogue)


def recognised(
    problem: Problem, name: str, sizes: Mapping[Var, int], value: Expr, sums: Tensor, term: Expr
) -> Contraction:
    """`name[*sizes] = value`, which reads one element of `sums`, whose own axes `term` is in."""
    reads = [indices for tensor, indices in reads_in(value) if tensor == sums]
    if not reads or reducer_of(sums.op.body[0]) is not tirx.Add:
        raise UnsupportedError(f"{sums.name} is not a sum that the output reads")
    if any(str(other) != str(reads[0]) for other in reads):
        raise UnsupportedError(f"the output reads more than one element of {sums.name}")
    total, sum_at = variable("total", str(sums.dtype)), reads[0]
    epilogue = map_reads(value, lambda tensor, _: total if tensor == sums else None)
    extents, pairs, where = _split_axes(sizes, sum_at)
    if pairs:
        ranges = {var: extent for var, extent in extents.items() if extent != 1}
        sum_at = [simplify(substitute(i, pairs), ranges) for i in sum_at]
    at, epilogue = [pairs.get(var, var) for var in sizes], substitute(epilogue, pairs)
    k = Axes(extents_of(sums.op.body[0]))
    term = substitute(term, {axis.var: i for axis, i in zip(sums.op.axis, sum_at, strict=True)})
    a, b = factors_of(term, k, problem)

    in_a, in_b = variables(a.value()), variables(b.value())
    moving = [var for var in extents if extents[var] != 1]
    n = [var for var in moving if var not in in_a][-1:]
    m = [var for var in moving if var in in_a and var not in in_b]
    others = [var for var in extents if var not in {*m, *n}]
    batch, rows, columns = (Axes({var: extents[var] for var in role}) for role in (others, m, n))
    return Contraction(problem, name, at, batch, rows, columns, k, a, b, total, epilogue, where)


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


def _run(value: Expr, k: Axes) -> int:
    uses = [var for var in find(value, tirx.Var) if var in k.extents]
    groups = [
        constant_of(division.b) or 1
        for division in find(value, tirx.FloorDiv)
        if isinstance(division.a, tirx.Var) and division.a in k.extents
    ]
    if len(uses) > len(groups) or (uses and len(k.extents) > 1):
        return 1
    return gcd(*groups)


def _scales(value: Expr, k: Axes) -> tuple[Expr, list[Expr]]:
    """Split off the multipliers that do not change at every step of the sum."""
    if isinstance(value, tirx.Mul) and type_of(value).startswith("float"):
        for rest, scale in ((value.a, value.b), (value.b, value.a)):
            if _run(scale, k) != 1:
                rest, scales = _scales(rest, k)
                return rest, [*scales, scale]
    if isinstance(value, tirx.Cast) and type_of(value).startswith("float"):
        return _scales(value.value, k)
    return value, []


def factors_of(term: Expr, k: Axes, problem: Problem) -> tuple[Factor, Factor]:
    product, scales = _scales(term, k)
    if not isinstance(product, tirx.Mul):
        raise UnsupportedError(
            f"a contraction sums a product of two factors, not a {type(product).__name__}"
        )
    return factor_of(product.a, k, problem), factor_of(product.b, k, problem, scales)


def factor_of(value: Expr, k: Axes, problem: Problem, outer: Sequence[Expr] = ()) -> Factor:
    """A value as a factor of a sum over `k`, times any `outer` scales."""
    value, scales = _scales(value, k)
    zero: Expr | None = None
    inside, value = unguarded(value)
    value, inner = _scales(value, k)
    scales += inner
    if isinstance(value, tirx.Sub) and _run(value.b, k) != 1:
        zero, value = value.b, value.a
    found = as_read(value)
    spec = problem.inputs.get(found[0].name) if found else None
    type = spec.type if spec else None
    scales += outer
    return Factor(value, type, zero, reduce(tirx.Mul, scales) if scales else None, inside)
