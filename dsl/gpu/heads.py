"""Attention as two contractions for the tensor cores, around a softmax."""

from dataclasses import dataclass
from math import prod

from tvm import tirx

from tilewright.dsl.expr import INDEX, Expr, Var, map_reads, simplify, substitute
from tilewright.dsl.patterns.attention import Attention, multipliers
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor, factor_of
from tilewright.dsl.patterns.matching import require, same

# Beyond these, a scale that is fused into the exponent could underflow, or magnify its rounding.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-64, 4.0


@dataclass(frozen=True)
class Heads:
    """Attention as two contractions. The epilogue of `scores` gives the logits, and the A of
    `output` is their softmax.

    If logits are just scores times a positive constant, that is the `scale`. With a
    `causal_offset`, query i sees keys up to i plus that offset. With a `length`, only so many keys
    are in use. A row is a query, of one head or of each head that shares the keys. Under dropout,
    `keep` multiplies each probability once it has been added to its row's total.
    """

    scores: Contraction
    output: Contraction
    scale: float | None
    causal_offset: Expr | None
    length: Expr | None
    queries: int
    keep: Expr | None

    @classmethod
    def of(cls, attention: Attention, packed: bool) -> "Heads":
        op, h, g = attention.unscaled(), tirx.Var("h", INDEX), tirx.Var("g", INDEX)
        (b, head, i, e), problem, sizes = op.at, op.problem, op.extents
        batch, group = {b: sizes[b], h: sizes[head] // op.group}, {g: op.group}
        rows, k, keys, columns = (Axes({var: sizes[var]}) for var in (i, op.d, op.j, e))
        roles = (Axes(batch | group), rows)
        if packed:
            roles = (Axes(batch), Axes({**group, **rows.extents}))
        extents, at = {**batch, **group, **rows.extents}, [b, h * op.group + g, i, e]
        logit, length, causal_offset = op.masks
        require(length is None or "key_length" in problem.inputs, "only key_length ends the keys")

        def by_group(node: Expr) -> Expr:
            return substitute(node, {head: at[1]})

        def factor(operand: Expr, over: Axes) -> Factor:
            found = factor_of(by_group(operand), over, problem)
            unread = length is not None and over is keys  # No loop passes the length.
            whole = found.inside is None or (unread and same(found.inside, op.j < length, {}))
            require(whole, "no operand has a mask of its own")
            quantized = map_reads(
                found.quantized, lambda t, at: t(*(simplify(x, extents) for x in at))
            )
            return Factor(quantized, found.type)

        logit, mean = by_group(logit), tirx.Var("total", "float32")
        factors = factor(op.query, k), factor(op.key, k)
        scores = Contraction(problem, "", [], *roles, keys, k, *factors, op.score, logit)
        factors, result = (
            (Factor(logit, None), factor(op.value, keys)),
            by_group(op.normalized(mean)),
        )
        output = Contraction(problem, "dst", at, *roles, columns, keys, *factors, mean, result)
        keep = None if op.keep is None else by_group(op.keep)
        return cls(scores, output, _scale(logit, op.score), causal_offset, length, sizes[i], keep)

    def position(self, row: Expr) -> Expr:
        """Which query of its head a row is."""
        return row if self.scores.m.size == self.queries else row % self.queries

    def positions(self, first: Expr, rows: int) -> tuple[Expr, Expr]:
        """Bounds on the least and greatest position among some rows."""
        if self.scores.m.size == self.queries:
            return first, tirx.min(first + rows, self.queries) - 1
        return tirx.const(0, "int32"), tirx.const(self.queries - 1, "int32")


def _scale(logit: Expr, score: Var) -> float | None:
    found = multipliers(logit, score)
    if found is None or not all(isinstance(each, tirx.FloatImm) for each in found):
        return None
    scale = float(prod(each.value for each in found))
    return scale if _LEAST_SCALE <= scale <= _GREATEST_SCALE else None
