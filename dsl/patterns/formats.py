"""Reading weights as a format: a function of narrow codes, and of values that groups of them share.

table[bytes[j, k // 2] >> k % 2 * 4 & 15] * scale[j, k // 64]    ->    table[code] * scale[...]
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite

import tvm_ffi
from tvm import ir, te

from tilewright.dsl.expr import Expr, Var, as_read, reads_in, type_of, variable, variables
from tilewright.dsl.expr.indices import Extents
from tilewright.dsl.expr.intervals import Terms, operands_of, spans_of
from tilewright.dsl.expr.reads import stray_read
from tilewright.problems.dtypes import DType
from tilewright.problems.problem import Problem

_MOST_BITS, _LEAST_GROUP = 8, 8


@dataclass(frozen=True)
class Code:
    """An integer from `low` to `high`, or else the bits of an element of a narrow float `type`."""

    value: Expr
    low: int
    high: int
    type: DType | None = None

    @property
    def bits(self) -> int:
        return (self.high - self.low).bit_length()


@dataclass(frozen=True)
class Format:
    """A weight is `value`, with a variable for each of its `codes`.

    All else that it reads stays the same over groups along the sum, or is looked up by a code.
    """

    codes: dict[Var, Code]
    value: Expr

    @property
    def bits(self) -> int:
        """Of all of a weight's codes, rounded up so that they fill a word."""
        return 1 << (sum(code.bits for code in self.codes.values()) - 1).bit_length()

    @classmethod
    def of(
        cls, weight: Expr, run_of: Callable[[Expr], int], extents: Extents, problem: Problem
    ) -> "Format | None":
        """The one with the fewest bits, if a byte holds those. `run_of` is a contraction's."""
        specs = problem.inputs
        if not all(tensor.name in problem.constants for tensor, _ in reads_in(weight)):
            return None
        terms = Terms({name: s.type.limits for name, s in specs.items() if s.type.is_integer})

        def whole(node: Expr) -> Code | None:
            if (found := as_read(node)) and not (type := specs[found[0].name].type).is_integer:
                return Code(node, 0, (1 << type.bits) - 1, type)
            low, high = terms.of(node, spans_of(extents)).interval()
            is_whole = "float" not in type_of(node) and isfinite(low + high) and low < high
            return Code(node, int(low), int(high)) if is_whole and reads_in(node) else None

        def codes_in(node: Expr) -> list[Code] | None:
            if not 0 < run_of(node) < _LEAST_GROUP:
                return []
            inner = [codes_in(operand) for operand in operands_of(node)]
            choices = [[own]] if (own := whole(node)) else []
            if inner and None not in inner:
                choices.append(_distinct([code for each in inner for code in each or ()]))
            return min(
                (each for each in choices if _bits(each) <= _MOST_BITS), key=_bits, default=None
            )

        if not (found := codes_in(weight)):
            return None
        codes = {variable("code", type_of(code.value)): code for code in found}
        value = _named(weight, codes)
        # Packing reads these whatever the conditions around them.
        early = [
            t(*at)
            for t, at in reads_in(value)
            if not any(map(reads_in, at)) and codes.keys().isdisjoint(variables(at))
        ]
        if any(stray_read(each, extents, terms) for each in [*early, *(c.value for c in found)]):
            return None
        return cls(codes, value)


def _bits(codes: list[Code]) -> int:
    return sum(code.bits for code in codes)


def _distinct(codes: list[Code]) -> list[Code]:
    def is_new(i: int) -> bool:
        return not any(tvm_ffi.structural_equal(codes[i].value, c.value) for c in codes[:i])

    return [code for i, code in enumerate(codes) if is_new(i)]


def _named(value: Expr, codes: dict[Var, Code]) -> Expr:
    def visit(node: Expr, mutator: tvm_ffi.StructuralMutator) -> Expr:
        same = (var for var, code in codes.items() if tvm_ffi.structural_equal(node, code.value))
        return mutator.default_mutate(node) if (var := next(same, None)) is None else var

    return tvm_ffi.structural_mutate(
        value, [(te.Tensor, lambda tensor, _: tensor), (ir.Expr, visit)]
    )
