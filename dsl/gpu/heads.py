"""Attention as two contractions for the tensor cores, around a softmax."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod

from tvm import tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Tree,
    Var,
    cast,
    map_reads,
    reads_in,
    simplify,
    substitute,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.attention import Attention, multipliers
from tilewright.dsl.patterns.block_mask import BlockMask
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor, factor_of
from tilewright.dsl.patterns.logits import around_tanh, linear_bias
from tilewright.dsl.patterns.matching import require, same
from tilewright.problems.custom import Custom

# Beyond these, a scale that is fused into the exponent could underflow, or magnify its rounding.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-64, 4.0
_GREATEST_CAP = 1024.0  # The same for the scale of a tanh, which is at most 1.


@dataclass(frozen=True)
class Heads:
    """Attention as two contractions. The epilogue of `scores` gives the logits, and the A of
    `output` is their softmax.

    If logits are just scores times a positive constant, that is the `scale`. With a
    `causal_offset`, query i sees keys up to i plus that offset. With a `length`, only so many keys
    are in use. A row is a query, of one head or of each head that shares the keys. Under dropout,
    `keep` multiplies each probability once it has been added to its row's total.

    An author's `mask` hides keys too. With `before_tanh`, the tanh of that function of the scores
    takes their place in the rest. A `bias` is added to them before the `scale`: it has its value,
    and how much that grows from one key to the next.
    """

    scores: Contraction
    output: Contraction
    scale: float | None
    causal_offset: Expr | None
    length: Expr | None
    queries: int
    keep: Expr | None
    mask: BlockMask | None = field(default=None, kw_only=True)
    before_tanh: Expr | None = field(default=None, kw_only=True)
    bias: tuple[Expr, Expr] | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, attention: Attention, packed: bool) -> "Heads":
        attention, mask = attention.sparse(mixes_heads=packed)
        op, h, g = attention.unscaled(), tirx.Var("h", INDEX), tirx.Var("g", INDEX)
        (b, head, i, e), problem, sizes = op.at, op.problem, op.extents
        batch, group = {b: sizes[b], h: sizes[head] // op.group}, {g: op.group}
        rows, k, keys, columns = (Axes({var: sizes[var]}) for var in (i, op.d, op.j, e))
        roles = (Axes(batch | group), rows)
        if packed:
            roles = (Axes(batch), Axes({**group, **rows.extents}))
        extents, member = {**batch, **group, **rows.extents}, {head: h * op.group + g}
        at, mask = substitute(op.place, member), mask and mask.moved(member)
        logit, length, causal_offset = op.masks
        require(op.key_scale is None and op.value_scale is None, "no key has a scale of its own")
        require(length is None or "key_length" in problem.inputs, "only key_length ends the keys")

        def by_group(node: Expr) -> Expr:
            return substitute(node, member)

        def factor(operand: Expr, over: Axes) -> Factor:
            found = factor_of(by_group(operand), over, problem)
            if isinstance(problem, Custom) and not found.quantized.same_as(found.value()):
                found = Factor(by_group(operand), None)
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
        output = Contraction(problem, op.output, at, *roles, columns, keys, *factors, mean, result)
        keep = None if op.keep is None else by_group(op.keep)
        scale = _scale(logit, op.score)
        return cls(scores, output, scale, causal_offset, length, sizes[i], keep, mask=mask)

    def for_halves(self) -> "Heads":
        """With `before_tanh` or a `bias` where those apply. Both cost the logits a few bits that
        probabilities of 16 bits do not keep."""
        score, (key,), logit = self.scores.total, self.scores.n.extents, self.scores.epilogue
        inner, logit = around_tanh(logit, score) or (None, logit)
        greatest = _GREATEST_SCALE if inner is None else _GREATEST_CAP
        scale, bias = _scale(logit, score, greatest), None
        if (found := linear_bias(logit, score, key)) and (
            scale := _scale(found[0], score, greatest)
        ):
            logit, bias = found[0], (found[1] * (1 / scale), found[2] * (1 / scale))
        scores = replace(self.scores, epilogue=logit)
        return replace(self, scores=scores, scale=scale, before_tanh=inner, bias=bias)

    def position(self, row: Expr) -> Expr:
        """Which query of its head a row is."""
        return row if self.scores.m.size == self.queries else row % self.queries

    def positions(self, first: Expr, rows: int) -> tuple[Expr, Expr]:
        """Bounds on the least and greatest position among some rows."""
        if self.scores.m.size == self.queries:
            return first, tirx.min(first + rows, self.queries) - 1
        return tirx.const(0, "int32"), cast(self.queries - 1, "int32")


@dataclass(frozen=True)
class SequenceHeads(Heads):
    """For caches and packed batches. The batch is a sample and a set of keys, and the rows go query
    by query through the `group` of heads that share those.

    The `length` and the `causal_offset` depend on the sample, and may read `tables`, which must be
    stored first. `starts`, `key_scale` and `value_scale` are as in `Attention`.
    """

    group: int
    tables: Sequence[Tensor]
    starts: Tensor | None
    key_scale: Expr | None
    value_scale: Expr | None

    @classmethod
    def read(cls, declaration: Declaration) -> "SequenceHeads":
        """Recognise them, or refuse the declaration with the reason."""
        op = Attention.of(declaration, by_sequence=True).unscaled()
        (b, head, i, e), sizes, (logit, length, offset) = op.at, op.extents, op.masks
        h, g, mean = tirx.Var("h", INDEX), tirx.Var("g", INDEX), tirx.Var("total", "float32")
        roles = Axes({b: sizes[b], h: sizes[head] // op.group}), Axes({i: sizes[i], g: op.group})
        k, keys, columns = (Axes({var: sizes[var]}) for var in (op.d, op.j, e))

        def placed(node: Tree, member: Expr | int = g) -> Tree:
            return substitute(node, {**op.scalars, head: h * op.group + member})

        def factor(operand: Expr, over: Axes, member: Expr | int) -> Factor:
            found = factor_of(operand, over, op.problem)
            require(
                found.inside is None or _is_below(found.inside, op.j, length),
                "no operand has a mask of its own",
            )
            return Factor(placed(found.quantized, member), found.type)

        require(op.keep is None, "there is no dropout")
        logit, factors = placed(logit), (factor(op.query, k, g), factor(op.key, k, 0))
        scores = Contraction(op.problem, "", [], *roles, keys, k, *factors, op.score, logit)
        factors, result = (
            (Factor(logit, None), factor(op.value, keys, 0)),
            placed(op.normalized(mean)),
        )
        at = placed(op.place)
        output = Contraction(op.problem, "dst", at, *roles, columns, keys, *factors, mean, result)
        numbers = placed([offset, length, op.key_scale, op.value_scale], 0)
        wanted = [op.starts, *(t for read in op.scalars.values() for t, _ in reads_in(read))]
        tables = [table for table in op.tables if table in wanted]
        plain = scores, output, _scale(logit, op.score), *numbers[:2], sizes[i], None
        return cls(*plain, op.group, tables, op.starts, *numbers[2:])

    def position(self, row: Expr) -> Expr:
        """Which query a row is."""
        return row // self.group

    def positions(self, first: Expr, rows: int) -> tuple[Expr, Expr]:
        """Bounds on the least and greatest position among some rows."""
        return first // self.group, first // self.group + rows // self.group - 1


def _is_below(test: Expr, var: Var, limit: Expr | None) -> bool:
    if limit is None or not isinstance(test, tirx.LT):
        return False
    return test.a.same_as(var) and same(simplify(test.b - test.a + var), limit, {})


def _scale(logit: Expr, score: Var, greatest: float = _GREATEST_SCALE) -> float | None:
    found = multipliers(logit, score)
    if found is None or not all(isinstance(each, tirx.FloatImm) for each in found):
        return None
    scale = float(prod(each.value for each in found))
    return scale if _LEAST_SCALE <= scale <= greatest else None
