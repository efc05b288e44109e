"""The gradients of attention as contractions for the tensor cores."""

from dataclasses import dataclass, replace

from tilewright.dsl.expr import Expr, map_reads, simplify, substitute
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.gpu.heads import Heads
from tilewright.dsl.patterns.attention_gradient import AttentionGradient
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor


@dataclass(frozen=True)
class HeadGradients:
    """The gradients of attention, as four contractions beside those of the forward pass's `heads`.

    `diffs` is diff_dst x values, the gradient of the probabilities p. With their `mean` in a row
    under p, that of the logits is `p * (diffs * keep - mean)`. That is the A of `query` and of
    `key`, and `p * keep` is the A of `value`. Those two have keys for rows, and sum over the
    queries of a `group` of heads.
    """

    heads: Heads
    diffs: Contraction
    query: Contraction
    key: Contraction
    value: Contraction
    group: int

    @classmethod
    def of(cls, declaration: Declaration) -> "HeadGradients":
        """Recognise them, or refuse the declaration with the reason."""
        op = AttentionGradient.of(declaration)
        heads, forward = Heads.of(op.forward, packed=False), op.forward
        scores, output = heads.scores, heads.output
        (b, samples), (s, sets), (g, group) = scores.batch.extents.items()
        (_, h, i, e), d, j, head = forward.at, forward.d, forward.j, output.at[1]
        computed, moves = Factor(scores.epilogue, None), {h: head, op.shared: s}
        element = map_reads(
            substitute(op.diff, moves), lambda t, at: t(*(simplify(x, scores.extents) for x in at))
        )
        diff = Factor(element, declaration.problem.inputs["diff_dst"].type)
        diffs = replace(scores, k=output.n, a=diff, b=output.b, epilogue=scores.total)

        def result(name: str, at: list[Expr], total: Expr, *roles: Axes, b: Factor) -> Contraction:
            epilogue = substitute(op.results[name], moves | {op.sum: total})
            batch, m, n, k = roles
            return Contraction(
                scores.problem, name, at, batch, m, n, k, computed, b, op.sum, epilogue
            )

        total = op.sum * op.slope
        batch, rows, keys = (
            Axes({b: samples, s: sets}),
            Axes({g: group, **scores.m.extents}),
            scores.n,
        )
        query = result(
            "diff_query", [b, head, i, d], total, scores.batch, scores.m, scores.k, keys, b=scores.b
        )
        key = result("diff_key", [b, s, d, j], total, batch, keys, scores.k, rows, b=scores.a)
        value = result("diff_value", [b, s, j, e], op.sum, batch, keys, output.n, rows, b=diff)
        return cls(heads, diffs, query, key, value, group)
