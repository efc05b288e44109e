"""Finding the contraction in an operator that a user has written, and the format of its weights."""

from dataclasses import replace
from functools import reduce
from math import prod

from tvm import te, tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    as_read,
    cast,
    constant_of,
    element,
    inline,
    is_argument,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    term_in,
    type_of,
    variable,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.indices import tidied
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor, Prepare, recognised
from tilewright.dsl.patterns.matching import axes
from tilewright.problems.custom import Custom
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.sizes import ranges_in

_LEAST_SCALED = 16
"""The shortest group whose scale is applied to its sum, and not to each of its weights."""


class EmbeddedContraction:
    """The sum of products `total` among any other reductions, as in operators that users write.

    The output is `fused` with it if each result reads only its own sum. B may be `constant`.
    """

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        sums = list(filter(is_reduction, declaration.tensors()))
        products = {tensor: sides for tensor in sums if (sides := _sides(tensor))}
        if len(products) != 1:
            found = ", ".join(tensor.name for tensor in products or sums) or "no reduction"
            why = "give each an operator" if products else "none is like x[i, k] * y[k, j], summed"
            raise UnsupportedError(f"a contraction has one sum of products. It has {found}: {why}")
        ((self.total, (self._a, self._b)),) = products.items()
        output, *others = declaration.outputs.values()
        at = list(axes("i", shape_of(output)))
        reads = reads_in(inline(output(*at)))
        own = all(list(map(str, at)) == list(map(str, i)) for t, i in reads if t == self.total)
        after = any(self.total in _upstream(tensor) for tensor in sums)
        self.fused = own and not (others or after) and shape_of(output) == shape_of(self.total)
        constants = declaration.problem.constants
        self.constant = all(is_argument(t) and t.name in constants for t, _ in reads_in(self._b))

    def contraction(self, prepare: Prepare = lambda value, *_: inline(value)) -> Contraction:
        """Its output is the declaration's if that is fused, and otherwise the sum itself."""
        total, size = self.total, prod(shape_of(self.total))
        at, uses = axes("i", shape_of(total)), size * prod(extents_of(total.op.body[0]).values())
        a = prepare(self._a, uses, ())
        term = _over_stored(a * (self._b if self.constant else prepare(self._b, uses, ())))
        name, value = total.name, total(*at)
        if self.fused:
            ((name, output),) = self._declaration.outputs.items()
            value = _over_stored(prepare(element(output, list(at)), size, [total]), total)
        op = recognised(self._declaration.problem, name, at, value, total, term)
        exact = type_of(op.total) == "int32"
        op = replace(op, a=_plain(op.a, exact, False), b=_plain(op.b, exact, True))
        # An author's own schedule has not been written for groups along the sum.
        is_stock = not (isinstance(op.problem, Custom) and op.problem.operator.written)
        is_computed = not op.b.type or len(reads_in(op.b.quantized)) > 1
        return (_in_format(op) if self.constant and is_stock and is_computed else None) or op


def _upstream(tensor: Tensor) -> set[Tensor]:
    sources = [] if is_argument(tensor) else list(tensor.op.input_tensors)
    return {*sources}.union(*map(_upstream, sources))


def _sides(tensor: Tensor) -> list[Expr] | None:
    """The two factors of a sum, if only the second varies along its last axis."""
    body, last = tensor.op.body[0], tensor.op.axis[-1].var
    term = inline(term_in(body))
    if reducer_of(body) is not tirx.Add or not isinstance(term, tirx.Mul):
        return None
    kept = {axis.var for axis in tensor.op.axis}
    for factors in ([term.a, term.b], _multiplied(term)):
        groups = [[f for f in factors if (last in variables(f)) == is_b] for is_b in (False, True)]
        is_regrouped = len(factors) > 2 and len(kept) > 1
        if all(variables(group) & extents_of(body).keys() for group in groups) and not (
            is_regrouped and kept <= variables(groups[1])
        ):
            return [reduce(tirx.Mul, group) for group in groups]
    return None


def is_product(tensor: Tensor) -> bool:
    """Whether a reduction is a sum of products that a contraction's schedules take."""
    return _sides(tensor) is not None


def _multiplied(value: Expr) -> list[Expr]:
    """The factors of a product of floats."""
    if isinstance(value, tirx.Mul) and "float" in type_of(value):
        return [*_multiplied(value.a), *_multiplied(value.b)]
    return [value]


def _over_stored(value: Expr, leave: Tensor | None = None) -> Expr:
    """With each computed tensor, but for one to `leave`, read as an argument of its name."""

    def stored(tensor: Tensor, at: list[Expr]) -> Expr | None:
        if is_argument(tensor) or (leave is not None and tensor == leave):
            return None
        return te.placeholder(tensor.shape, tensor.dtype, tensor.name)(*at)

    return map_reads(value, stored)


def _plain(factor: Factor, exact: bool, may_be_integer: bool) -> Factor:
    """An argument's elements keep their type. Whatever is computed is multiplied as a float."""
    bare = factor.type is not None and factor.zero is factor.scale is factor.inside is None
    narrow = factor.type is not None and factor.type.bits == 8
    if exact and not (bare and narrow):
        raise UnsupportedError("a sum of integers must multiply 8-bit arguments; or use real()")
    if bare and (exact or not factor.is_integer or (may_be_integer and narrow)):
        return factor
    return Factor(cast(factor.value(), "float32"), None)


def _in_format(op: Contraction) -> Contraction | None:
    """If B has a format: with one summed axis, and the scales of long groups set apart."""
    if ranges_in([op.k.size, op.n.size]):
        return None
    k = Axes({variable("k"): op.k.size})
    op, extents = replace(op.moved(op.k.at(k.flat())), k=k), op.extents | dict(k.extents)
    a = replace(op.a, quantized=tidied(op.a.quantized, extents))
    b = Factor(tidied(cast(op.b.quantized, "float32"), extents), None)
    if not (format := (op := replace(op, a=a, b=b)).format):
        return None
    factors, step = _multiplied(b.quantized), max(_LEAST_SCALED, 32 // format.bits)
    rest = reduce(tirx.Mul, [each for each in factors if op.run_of(each) % step])
    scales = [each for each in factors if not op.run_of(each) % step]
    if not variables(scales) <= variables(rest):
        return op
    scale = reduce(tirx.Mul, scales) if scales else None
    return replace(op, b=_as_built_in(op, rest, scale) or Factor(rest, None, scale=scale))


def _as_built_in(op: Contraction, value: Expr, scale: Expr | None) -> Factor | None:
    """`(element - zero) * scale` beside an A of 16 bits, which narrower instructions multiply."""

    def whole(node: Expr) -> Expr:
        if isinstance(node, tirx.FloatImm) and node.value.is_integer() and abs(node.value) < 256:
            return cast(int(node.value), "int32")
        return (
            whole(node.value)
            if isinstance(node, tirx.Cast) and "int32" in type_of(node.value)
            else node
        )

    def stored(node: Expr) -> DType | None:
        return op.problem.inputs[found[0].name].type if (found := as_read(node)) else None

    value, zero = whole(value), None
    if isinstance(value, tirx.Sub):
        zero, value = whole(value.b), whole(value.a)
    type, group = stored(value), op.run_of(scale, zero)
    if not (type and op.a.type and op.a.type.bits == 16) or group % 32 or op.k.size % (group or 1):
        return None
    if zero is not None:
        number = constant_of(zero)
        fits = (
            stored(zero) is type
            if number is None
            else type.is_integer and type.limits[0] <= number <= type.limits[1]
        )
        if not (type.is_integer and fits and variables(zero) <= variables(value)):
            return None
    return Factor(value, type, zero, scale) if type.bits <= 8 and type is not DType.E8M0 else None
