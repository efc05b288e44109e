"""Finding the contraction inside any declaration, for the operators that users write."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from tvm import te, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    cast,
    compute,
    element,
    inline,
    is_argument,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    substitute,
    type_of,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.dsl.patterns.contraction import Contraction, Factor
from tilewright.problems.errors import UnsupportedError

Prepare = Callable[[Expr, int, Sequence[Tensor]], Expr]
"""`Passes.prepared`: stores what a value reads, other than some tensors, and inlines the rest."""


class EmbeddedContraction:
    """The sum of products `total`, and whether the output can be `fused` with it."""

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        sums = list(filter(is_reduction, declaration.tensors()))
        products = [tensor for tensor in sums if _sides(tensor)]
        if len(products) != 1:
            found = ", ".join(tensor.name for tensor in products or sums) or "no reduction"
            why = "give each an operator" if products else "none is like x[i, k] * y[k, j], summed"
            raise UnsupportedError(f"a contraction has one sum of products. It has {found}: {why}")
        (self.total,) = products
        output, *others = declaration.outputs.values()
        at = [tirx.Var(f"i{d}", INDEX) for d in range(output.ndim)]
        reads = reads_in(inline(output(*at)))
        own = all(list(map(str, at)) == list(map(str, i)) for t, i in reads if t == self.total)
        after = any(self.total in _upstream(tensor) for tensor in sums)
        self.fused = own and not (others or after) and shape_of(output) == shape_of(self.total)
        right = (tensor for tensor, _ in reads_in((_sides(self.total) or [])[1]))
        self.constant = all(
            is_argument(t) and t.name in declaration.problem.constants for t in right
        )

    def contraction(self, prepare: Prepare = lambda value, *_: inline(value)) -> Contraction:
        """Its output is the declaration's if that is fused, and otherwise the sum itself."""
        total, shape = self.total, shape_of(self.total)
        body, at = total.op.body[0], [axis.var for axis in total.op.axis]
        uses = prod(shape) * prod(extents_of(body).values())
        left, right = _sides(total) or []
        term = prepare(left, uses, ()) * (right if self.constant else prepare(right, uses, ()))
        summed = tirx.Reduce(body.combiner, [_over_stored(term)], body.axis, body.condition, 0)
        alone = compute(shape, lambda *i: _moved(summed, at, i), total.name)
        name, value = total.name, alone(*at)
        if self.fused:
            ((name, output),) = self._declaration.outputs.items()
            value = _over_stored(prepare(element(output, at), prod(shape), [total]), total, alone)
        result = compute(shape, lambda *i: _moved(value, at, i), "result")
        op = Contraction.of(Declaration(self._declaration.problem, {name: result}))
        exact = type_of(op.total) == "int32"
        return replace(op, a=_plain(op.a, exact, False), b=_plain(op.b, exact, True))


def _moved(value: Expr, old: Sequence[Expr], new: Sequence[Expr]) -> Expr:
    return substitute(value, dict(zip(old, new, strict=True)))


def _upstream(tensor: Tensor) -> set[Tensor]:
    sources = [] if is_argument(tensor) else list(tensor.op.input_tensors)
    return {*sources}.union(*map(_upstream, sources))


def _sides(tensor: Tensor) -> list[Expr] | None:
    """The two factors of a sum, if only the second varies along its last axis."""
    body, last = tensor.op.body[0], tensor.op.axis[-1].var
    term = inline(body.source[0])
    if reducer_of(body) is not tirx.Add or not isinstance(term, tirx.Mul):
        return None
    sides = sorted((term.a, term.b), key=lambda side: last in variables(side))
    summed = all(variables(side) & extents_of(body).keys() for side in sides)
    return (
        sides if summed and [last in variables(side) for side in sides] == [False, True] else None
    )


def _over_stored(value: Expr, old: Tensor | None = None, new: Tensor | None = None) -> Expr:
    """With each computed tensor read as an argument of its name, but `old`, which becomes `new`."""

    def stored(tensor: Tensor, at: list[Expr]) -> Expr | None:
        if new is not None and tensor == old:
            return new(*at)
        return te.placeholder(tensor.shape, tensor.dtype, tensor.name)(*at)

    return map_reads(value, lambda tensor, at: None if is_argument(tensor) else stored(tensor, at))


def _plain(factor: Factor, exact: bool, may_be_integer: bool) -> Factor:
    """An argument's elements keep their type. Whatever is computed is multiplied as a float."""
    bare = factor.type is not None and factor.zero is factor.scale is factor.inside is None
    narrow = factor.type is not None and factor.type.bits == 8
    if exact and not (bare and narrow):
        raise UnsupportedError("a sum of integers must multiply 8-bit arguments; or use real()")
    if bare and (exact or not factor.is_integer or (may_be_integer and narrow)):
        return factor
    return Factor(cast(factor.value(), "float32"), None)
