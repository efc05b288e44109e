"""Reading a declaration of attention: the pieces that an online softmax puts in another order."""

from collections.abc import Mapping, Sequence
from functools import reduce
from math import inf
from typing import Any

import tvm_ffi
from tvm import te, tirx

from tilewright.dsl.contraction import Factor
from tilewright.dsl.declaration import Declaration
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    as_read,
    called,
    element,
    index,
    inline,
    is_reduction,
    map_reads,
    simplify,
    substitute,
)
from tilewright.problems.errors import UnsupportedError


class Parts:
    """The four reductions, in order: scores over `d`; and over the keys `j`, the peak of the
    logits, the total of their powers, and the sums of values weighted by those.

    Pieces are expressions in `at` (sample, head, query, channel), `d` and `j`.
    """

    def __init__(self, declaration: Declaration) -> None:
        self.problem = declaration.problem
        reductions = [tensor for tensor in declaration.tensors() if is_reduction(tensor)]
        if len(reductions) != 4:
            raise UnsupportedError(f"attention has 4 reductions, not {len(reductions)}")
        self._scores, self._peak, *last = reductions
        self._total, self._sums = sorted(
            last, key=lambda t: isinstance(t.op.body[0].source[0], tirx.Mul)
        )
        self.at = [tirx.Var(name, INDEX) for name in "bhie"]
        self.d, self.j = tirx.Var("d", INDEX), tirx.Var("j", INDEX)
        row = [*self.at[:3], index(0)]
        self._logit = inline(self._over(self._peak, row, self.j))
        self._power = inline(self._over(self._total, row, self.j))
        self._result = inline(declaration.outputs["dst"](*self.at))
        product = inline(self._over(self._scores, [*self.at[:3], self.j], self.d))
        weighted = inline(self._over(self._sums, self.at, self.j))
        if not isinstance(product, tirx.Mul) or not _same(weighted.a, self._power):
            raise UnsupportedError("attention sums query x key, and then powers x value")
        self.query, self._key, self._value = product.a, product.b, weighted.b

    def key(self, at: Mapping[Var, Expr]) -> Factor:
        return self._factor(substitute(self._key, at))

    def value(self, at: Mapping[Var, Expr]) -> Factor:
        return self._factor(substitute(self._value, at))

    def logit(self, score: Expr) -> Expr:
        return _reading(self._logit, {self._scores: score})

    def power(self, logit: Expr, peak: Expr) -> Expr:
        """The weight of a logit. Of an earlier peak, it is what sums made under that must lose."""
        return _reading(_replace(self._power, self._logit, logit), {self._peak: peak})

    def result(self, sum: Expr, total: Expr) -> Expr:
        return _reading(self._result, {self._sums: sum, self._total: total})

    def keys_seen(self, keys: int) -> Expr:
        """How many keys a query can see, by masks of the form `j < n` or `j <= n`."""
        bounds, logit = [index(keys)], self._logit
        while isinstance(logit, tirx.Select) and getattr(logit.false_value, "value", 0) == -inf:
            test, logit = logit.condition, logit.true_value
            if isinstance(test, tirx.LT | tirx.LE) and test.a.same_as(self.j):
                bounds.append(test.b + int(isinstance(test, tirx.LE)))
        return reduce(tirx.min, bounds)

    def _over(self, reduction: Tensor, at: Sequence[Expr], step: Var) -> Expr:
        summed = element(reduction, at)
        return substitute(summed.source[0], {summed.axis[0].var: step})

    def _factor(self, value: Expr) -> Factor:
        inside = None
        if called(value) == "if_then_else" and getattr(value.args[2], "value", None) == 0:
            inside, value = value.args[:2]
        codes = value.value if isinstance(value, tirx.Cast) else value
        if (found := as_read(codes)) is None:
            return Factor(value, None, inside=inside)
        tensor, at = found
        type = self.problem.inputs[tensor.name].type
        return Factor(tensor(*(simplify(i) for i in at)), type, inside=inside)


def _reading(value: Expr, tensors: Mapping[Tensor, Expr]) -> Expr:
    return map_reads(value, lambda tensor, _: tensors.get(tensor))


def _same(a: Expr, b: Expr) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def _replace(value: Expr, old: Expr, new: Expr) -> Expr:
    def visit(node: Expr, mutator: Any) -> Expr:
        return new if _same(node, old) else mutator.default_mutate(node)

    return tvm_ffi.structural_mutate(value, [(te.Tensor, lambda t, _: t), (type(old), visit)])
