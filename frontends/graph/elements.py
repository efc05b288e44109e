"""A graph's operations on single elements. A number or a size may stand for any operand."""

import math
from collections.abc import Sequence
from functools import partial
from math import prod

from tilewright.frontends.graph.programs import unexpanded, uniform
from tilewright.frontends.graph.tensor import (
    BOOLEAN,
    Operand,
    Tensor,
    applied,
    axis_of,
    broadcast_shape,
    checked,
    computed,
    floats,
    made,
    moved,
    number,
    pointwise,
    promoted,
    ranked,
    regroups_rows,
    reshaped,
    stored_as,
    stored_type,
)
from tilewright.problems import descriptors, post_ops, sizes, terms, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.terms import Term, apply
from tilewright.problems.typed import is_boolean, shape_from, type_from

_FUNCTIONS = ("sin", "cos", "erf", "floor", "ceil")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_DIVISIONS = ("floordiv", "mod", "truncdiv", "fmod")


class Elements:
    def full(self, shape: Sequence[int], value: int | float, dtype: object = None) -> Tensor:
        """By default of s64 for an integer or a size, and else of f32."""
        one = applied(lambda term: term, value)
        one = one if dtype is None else self.cast(one, dtype)
        return self.expand(one, shape)

    def arange(self, start: int, end: int | None = None, step: int = 1) -> Tensor:
        """Of s64, from `start` up to `end`, or from 0 up to `start`. Both may be sizes."""
        given = (0, start, step) if end is None else (start, end, step)
        start, end, step = (
            int(n) if type(n) is not sizes.Size and n % 1 == 0 else n for n in given
        )
        if number(start).is_real or number(end).is_real or number(step).is_real or step == 0:
            raise InputError("arange takes whole numbers, and a step other than 0")
        if sizes.greatest(count := sizes.larger(-((start - end) // step), 0)) == 0:
            raise InputError(f"there is no number from {start} up to {end}")
        return computed(
            (count,), DType.S64, apply("add", apply("mul", terms.index(0), step), start)
        )

    def positions(self, src: Tensor, dim: int) -> Tensor:
        """The index of each element along a dimension, in a shape that broadcasts to src's."""
        axis = axis_of(src, dim)
        shape = tuple(size if d == axis else 1 for d, size in enumerate(src.shape))
        return computed(shape, DType.S64, terms.index(axis))

    def expand(self, src: Tensor, shape: Sequence[int]) -> Tensor:
        """Repeated along its dimensions of size 1, and new leading ones. -1 keeps a size."""
        x = ranked(checked(src), len(shape))
        wanted = [own if size == -1 else size for own, size in zip(x.shape, shape, strict=False)]
        if (whole := shape_from("shape", wanted) if wanted else ()) == x.shape:
            return x
        if len(whole) != len(x.shape) or descriptors.broadcast(x.shape, whole) != whole:
            raise InputError(f"{src} cannot be expanded to {list(shape)}")
        x = unexpanded(x)
        return computed(whole, x.type, terms.load(0, x.type, terms.aligned(x.shape)), [x])

    def eltwise(self, alg: str, src: Tensor, alpha: float = 0, beta: float = 0) -> Tensor:
        """One of oneDNN's eltwise algorithms; `divide`, which divides by alpha; or `sin`, `cos`,
        `erf`, `floor` or `ceil`."""
        if (alg := values.word(str(alg), (*post_ops.ELTWISE, *_FUNCTIONS))) in _FUNCTIONS:
            return applied(partial(apply, alg), floats(src), alg=alg)
        operation = post_ops.eltwise(alg, values.real(str(alpha)), values.real(str(beta)))
        return pointwise("eltwise", src, floats(src).type, post_op=operation)

    def binary(self, alg: str, src0: Operand, src1: Operand) -> Tensor:
        """One of oneDNN's binary algorithms, `power`, or a division of integers: `floordiv` and
        `mod` round down, and `truncdiv` and `fmod` towards 0. Shapes broadcast, and types promote.
        """
        alg = values.word(str(alg), (*post_ops.BINARY, *_DIVISIONS, "power"))
        tensors = [x for x in (src0, src1) if isinstance(x, Tensor)]
        if alg in _DIVISIONS:
            return applied(partial(_divided, alg), src0, src1)
        if alg == "power" or all(x.type.is_integer for x in tensors):
            return applied(partial(apply, alg), src0, src1)
        shape, type = broadcast_shape(*tensors), promoted(*tensors)
        for x, other, is_first in ((src0, src1, True), (src1, src0, False)):
            value = uniform(other) if isinstance(other, Tensor) else number(other).value
            fits = isinstance(x, Tensor) and x.type == type and prod(x.shape) == prod(shape)
            if (
                fits
                and value == _NEUTRAL.get(alg)
                and value is not None
                and (is_first or alg in ("add", "mul"))
            ):
                return reshaped(checked(x), shape)
            if fits and (how := _as_eltwise(alg, value, is_first)):
                return reshaped(self.eltwise(how[0], checked(x), *how[1:]), shape)
        if len(tensors) < 2:
            return applied(partial(apply, alg), src0, src1, type=type)
        x, y = (stored_as(t, type) if t.type.is_integer else t for t in tensors)
        x = unexpanded(x) if broadcast_shape(unexpanded(x), y) == shape else x
        y = unexpanded(y) if broadcast_shape(x, unexpanded(y)) == shape else y
        rank = max(1, len(shape))
        return reshaped(self._of_floats(alg, ranked(x, rank), ranked(y, rank)), shape)

    def compare(self, alg: str, src0: Operand, src1: Operand) -> Tensor:
        """`eq`, `ne`, `lt`, `le`, `gt` or `ge`, as a boolean: a u8 that holds 0 or 1."""
        alg = values.word(str(alg), terms.COMPARISONS)
        return applied(partial(apply, alg), src0, src1, type=BOOLEAN)

    def logical(self, alg: str, *operands: Operand) -> Tensor:
        """`and`, `or` or `xor` of two operands, or `not` of one. All that is not 0 is true."""
        alg = values.word(str(alg), ("and", "or", "xor", "not")).replace("xor", "ne")
        return applied(lambda *each: apply(alg, *map(_truth, each)), *operands, type=BOOLEAN)

    def absolute(self, src: Tensor) -> Tensor:
        if checked(src).type.is_integer:
            return applied(lambda x: apply("max", x, apply("sub", 0, x)), src)
        return self.eltwise("abs", src)

    def isnan(self, src: Tensor) -> Tensor:
        return applied(partial(apply, "isnan"), src, type=BOOLEAN, alg="isnan")

    def where(self, condition: Tensor, src0: Operand, src1: Operand) -> Tensor:
        """src0 where the condition is not 0, and elsewhere src1."""
        kinds = [x for x in (src0, src1) if isinstance(x, Tensor)]
        is_real = any(not isinstance(x, Tensor) and number(x).is_real for x in (src0, src1))
        type = promoted(*kinds) if kinds else DType.S64
        type = DType.F32 if is_real and type.is_integer else type
        operands = checked(condition), src0, src1
        return applied(_chosen, *operands, type=type, alg="where")

    def cast(self, src: Tensor, dtype: object) -> Tensor:
        """A narrowing cast of floats rounds, even within a fused kernel. One to an integer drops
        the fraction, or the high bits."""
        if is_boolean(dtype):
            return self.compare("ne", checked(src), 0)
        if (type := stored_type(dtype)) == checked(src).type or type.is_integer:
            return stored_as(src, type)
        if src.type.is_integer:
            return self.cast(stored_as(src, type if type is DType.F64 else DType.F32), type)
        return pointwise("cast", src, type, rounds=type.bits <= src.type.bits)

    def quantize(
        self, src: Tensor, dtype: object, scales: Tensor, zero_points: Tensor | None = None
    ) -> Tensor:
        """`src / scales + zero_points`, rounded and saturated. Both broadcast."""
        sources = {"src": floats(src), **_quantizers("dst", src, scales, zero_points)}
        return made("quantize", src.shape, type_from(dtype), sources)

    def dequantize(
        self, src: Tensor, scales: Tensor, zero_points: Tensor | None = None, dtype: object = "f32"
    ) -> Tensor:
        """`(src - zero_points) * scales`. A convolution or matmul reads src itself.

        Both broadcast or, along the last two dimensions, have a value for each group of src.
        """
        sources = {"src": checked(src), **_quantizers("src", src, scales, zero_points)}
        return floats(made("dequantize", src.shape, type_from(dtype), sources))

    def permute(self, src: Tensor, dims: Sequence[int]) -> Tensor:
        order = tuple(axis_of(checked(src), dim) for dim in dims)
        if sorted(order) != list(range(len(src.shape))):
            raise InputError(f"{list(dims)} does not name each dimension of {src} once")

        def permuted(t: Tensor) -> Tensor:
            x, inner = (t.src, t.options["order"]) if t.op == "permute" else (t, sorted(order))
            if (whole := tuple(inner[d] for d in order)) == tuple(sorted(order)):
                return x
            return made("permute", (x.shape[d] for d in whole), x.type, {"src": x}, order=whole)

        return moved(src, permuted)

    def _of_floats(self, alg: str, x: Tensor, y: Tensor) -> Tensor:
        shape, rank = broadcast_shape(x, y), len(x.shape)
        for t in (x, y):  # Before the permutation, it can join the kernel that computes t.
            if t.op == "permute" and t.shape == shape and regroups_rows(t.src):
                order = t.options["order"]
                back = [order.index(dim) for dim in range(rank)]
                a, b = (t.src if each is t else self.permute(each, back) for each in (x, y))
                return self.permute(self._of_floats(alg, a, b), order)
        type = promoted(x, y)
        full = [t.src for t in (x, y) if t.shape == shape and regroups_rows(t)]
        if full and all(t.shape == shape or prod(t.shape[:-1]) == 1 for t in (x, y)):
            inner = max(full, key=lambda t: t.number).shape
            row = (1,) * (len(inner) - 1)
            x, y = (reshaped(t, inner if t.shape == shape else (*row, t.shape[-1])) for t in (x, y))
            return reshaped(made("binary", inner, type, {"src0": x, "src1": y}, alg=alg), shape)
        return made("binary", shape, type, {"src0": x, "src1": y}, alg=alg)


def _truth(term: Term) -> Term:
    return apply("ne", term, 0)


def _chosen(condition: Term, x: Term, y: Term) -> Term:
    return apply("where", _truth(condition), x, y)


def _divided(alg: str, x: Term, y: Term) -> Term:
    if alg in ("floordiv", "mod"):
        return apply(alg, x, y)
    inexact = apply("ne", apply("mod", x, y), 0)
    rises = apply("and", inexact, apply("ne", apply("lt", x, 0), apply("lt", y, 0)))
    quotient = apply("add", apply("floordiv", x, y), rises)
    return quotient if alg == "truncdiv" else apply("sub", x, apply("mul", quotient, y))


def _as_eltwise(alg: str, c: float | None, is_first: bool) -> tuple[str, float, float] | None:
    """The algorithm, alpha and beta for `x alg c`, or unless x `is_first`, for `c alg x`."""
    if c is None or isinstance(c, sizes.Size) or math.isnan(c):
        return None
    if alg == "div" and is_first and 2**-126 < abs(c) < 2**126:
        has_exact_inverse = abs(math.frexp(c)[0]) == 0.5
        return ("linear", 1 / c, 0) if has_exact_inverse else ("divide", c, 0)
    if alg == "div" and c == 1:
        return "pow", 1, -1
    return {
        "add": ("linear", 1, c),
        "sub": ("linear", 1, -c) if is_first else ("linear", -1, c),
        "mul": ("linear", c, 0),
        "min": ("clip", -math.inf, c),
        "max": ("clip", c, math.inf),
    }.get(alg)


def _quantizers(
    name: str, src: Tensor, scales: Tensor, zero_points: Tensor | None
) -> dict[str, Tensor]:
    given = {f"{name}_scales": floats(scales), f"{name}_zero_points": zero_points}
    found = {key: ranked(checked(t), len(src.shape)) for key, t in given.items() if t is not None}
    for key, t in found.items():
        own, whole = list(t.shape), src.shape
        for d in (-2, -1) if name == "src" and len(own) == len(whole) > 1 else ():
            own[d] = (
                1 if not sizes.ranges_in([whole[d], own[d]]) and not whole[d] % own[d] else own[d]
            )
        if len(own) > len(whole) or descriptors.broadcast(tuple(own), whole) != whole:
            raise InputError(f"{given[key]} does not broadcast to {src}")
    return found
