"""Reading a declaration of attention as two contractions around a softmax."""

from dataclasses import dataclass
from math import inf
from typing import Any

from tvm import ir, tirx

from tilewright.dsl.contraction import Axes, Contraction, Factor
from tilewright.dsl.declaration import Declaration
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    as_read,
    element,
    find,
    index,
    inline,
    is_reduction,
    map_reads,
    simplify,
    variables,
)
from tilewright.dsl.reductions import extents_of, reducer_of
from tilewright.problems.errors import UnsupportedError


@dataclass(frozen=True)
class Heads:
    """The epilogue of `scores` gives the logits, and the left factor of `output` is their softmax.

    If logits are just scores times a positive constant, that is the `gain`. With a `lag`, query i
    sees keys up to i + lag; with a `length`, only so many are in use. A row is a query, of one head
    or of each that shares the keys.
    """

    scores: Contraction
    output: Contraction
    gain: float | None
    lag: Expr | None
    length: Expr | None
    queries: int

    @classmethod
    def of(cls, declaration: Declaration, packed: bool) -> "Heads":
        """If `packed`, the heads that share keys count as rows, and otherwise as batch."""
        problem: Any = declaration.problem
        samples, heads, queries, width = problem.dst.shape
        shared = problem.keys.shape[1]
        b, h, g, i, e = (tirx.Var(name, INDEX) for name in "bhgie")
        batch, group, rows = {b: samples, h: shared}, {g: heads // shared}, {i: queries}
        roles = (Axes(batch), Axes(group | rows)) if packed else (Axes(batch | group), Axes(rows))
        extents, at = batch | group | rows, [b, h * group[g] + g, i, e]

        def factor(node: Expr, name: str) -> Factor:
            reads = (as_read(call) for call in find(inline(node), ir.Call))
            tensor, indices = next(read for read in reads if read and read[0].name == name)
            codes = tensor(*(simplify(each, extents) for each in indices))
            return Factor(codes, problem.inputs[name].type)

        reductions = [tensor for tensor in declaration.tensors() if is_reduction(tensor)]
        peak = next(t for t in reductions if reducer_of(t.op.body[0]) is tirx.Max)
        weighted = element(next(t for t in reductions if _reads(t, "value")), at)
        greatest, total, sums = element(peak, [*at[:3], index(0)][: peak.ndim]), _float("total"), []

        def name_total(tensor: Tensor, indices: list[Expr]) -> Expr | None:
            if is_reduction(tensor):
                sums.append(element(tensor, indices))
            return total if is_reduction(tensor) else None

        keys = extents_of(greatest)
        logit = map_reads(inline(greatest.source[0]), name_total)
        logit, length = _unmasked(logit, tirx.LT, next(iter(keys)), others={*extents})
        logit, lag = _unmasked(logit, tirx.LE, next(iter(keys)) - i, others={*extents, *keys})
        product = inline(sums[0].source[0])
        if not (isinstance(product, tirx.Mul) and as_read(product.a) and as_read(product.b)):
            raise UnsupportedError("scores must be plain sums of products of query and key")
        query, key = factor(product, "query"), factor(product, "key")
        value, depth = factor(weighted.source[0], "value"), Axes(extents_of(sums[0]))
        scores = Contraction(problem, "", [], *roles, Axes(keys), depth, query, key, total, logit)
        columns, depth, powers = Axes({e: width}), Axes(extents_of(weighted)), Factor(logit, None)
        output = Contraction(
            problem, "dst", at, *roles, columns, depth, powers, value, total, total
        )
        return cls(scores, output, _gain(logit, total), lag, length, queries)

    def position(self, row: Expr) -> Expr:
        """Which query of its head a row is."""
        return row if self.scores.rows.size == self.queries else row % self.queries

    def positions(self, first: Expr, rows: int) -> tuple[Expr, Expr]:
        """Bounds on the least and greatest position among some rows."""
        if self.scores.rows.size == self.queries:
            return first, tirx.min(first + rows, self.queries) - 1
        return tirx.const(0, "int32"), tirx.const(self.queries - 1, "int32")


def _float(name: str) -> Var:
    return tirx.Var(name, "float32")


def _reads(reduction: Tensor, name: str) -> bool:
    reads = (as_read(call) for call in find(inline(reduction.op.body[0].source[0]), ir.Call))
    return any(read and read[0].name == name for read in reads)


def _unmasked(logit: Expr, test: Any, of: Expr, others: set[Var]) -> tuple[Expr, Expr | None]:
    """The logit without an outer mask of the form `test(of, limit)`, and that limit."""
    masked = isinstance(logit, tirx.Select) and getattr(logit.false_value, "value", 0) == -inf
    if masked and isinstance(logit.condition, test):
        limit = simplify(logit.condition.b - logit.condition.a + of)
        if not variables(limit) & (others | variables(of)):
            return logit.true_value, limit
    return logit, None


def _gain(logit: Expr, total: Var) -> float | None:
    if isinstance(logit, tirx.Mul):
        for score, gain in ((logit.a, logit.b), (logit.b, logit.a)):
            if score.same_as(total) and isinstance(gain, tirx.FloatImm) and gain.value > 0:
                return float(gain.value)
    return 1.0 if logit.same_as(total) else None
