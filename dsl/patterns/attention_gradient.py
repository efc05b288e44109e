"""Reading a declaration as the gradients of attention.

    p = the probabilities, which add up to 1        diff p = sum over e of diff * value
    mean = sum over e of diff * dst                 diff score = p * (diff p * keep - mean) * slope
    query's sum = sum over j of diff score * key    key's sum = sum over rows of diff score * query
    value's sum = sum over rows of p * keep * diff

The logit, the constant slope and what each output makes of its sum are free. The operands are
elements of arguments. Any other difference is refused.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    as_read,
    compute,
    index,
    inline,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    substitute,
    term_in,
    variable,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.attention import Attention
from tilewright.dsl.patterns.matching import axes, matched, require, same, term_of
from tilewright.problems.gradient import Gradient


@dataclass(frozen=True)
class AttentionGradient:
    """`diff` is the element of `diff_dst` at the `forward` pass's `at`. `results` has each output
    in terms of those variables, of its `sum`, and of the head of keys `shared`."""

    forward: Attention
    diff: Expr
    slope: Expr
    shared: Var
    sum: Var
    results: Mapping[str, Expr]

    @classmethod
    def of(cls, declaration: Declaration) -> "AttentionGradient":
        """Recognise them, or refuse the declaration with the reason."""
        problem, outputs = declaration.problem, declaration.outputs
        reductions = [tensor for tensor in declaration.tensors() if is_reduction(tensor)]
        require(len(reductions) == 9, f"attention's gradient has 9 sums, not {len(reductions)}")
        sums = {name: _sum_of(name, output) for name, output in outputs.items()}
        inner = [t for t in reductions if t not in sums.values() and _reads(t, "diff_dst")]
        require(len(inner) == 2, "only two sums come between diff_dst and the outputs' sums")
        diffs, means = sorted(inner, key=lambda tensor: not _reads(tensor, "value"))
        assert isinstance(problem, Gradient)
        shape, what = problem.forward.dst.shape, f"{means.name} sums diff_dst x dst"

        def product(*at: Var) -> tirx.Mul:
            term = term_of(means, [*at[:3], index(0)], {at[3]: shape[3]})
            return matched(term, tirx.Mul, what)

        own = axes("i", shape)
        dst = product(*own).b
        result = compute(shape, lambda *at: substitute(dst, dict(zip(own, at, strict=True))), "dst")
        forward = Declaration(problem.forward, {"dst": result})
        op = Attention.of(forward)
        (b, h, i, e), d, j, shared, member = op.at, op.d, op.j, variable("s"), variable("g")
        sizes = {**op.extents, shared: op.extents[h] // op.group, member: op.group}
        scores, maxima, *last = filter(is_reduction, forward.tensors())
        totals, one = min(last, key=lambda t: _reads(t, "value")), tirx.const(1, "float32")
        require(same(op.result, op.sum / tirx.Max(one, op.total), {}), "dst is the weighted mean")
        diff, row = product(b, h, i, e).a, (b, h, i, index(0))
        operands = op.query, op.key, op.value, diff
        require(all(map(as_read, operands)), "the operands are elements of arguments")
        term = term_of(diffs, [b, h, i, j], {e: sizes[e]})
        require(same(term, diff * op.value, sizes), f"{diffs.name} sums diff_dst x value")

        def kept(x: Expr) -> Expr:
            return x if op.keep is None else x * op.keep

        logit = substitute(op.logit, {op.score: scores(b, h, i, j)})
        p = op.power(logit, maxima(*row)) / tirx.Max(one, totals(*row))
        what = "the gradient of a score is p x (the gradient of p - their mean) x a constant"
        term = term_of(sums["diff_query"], [b, h, i, d], {j: sizes[j]})
        slope = matched(matched(term, tirx.Mul, what).a, tirx.Mul, what).b
        require(not variables(slope) and not _sums_in(slope), what)
        diff_score = tirx.Mul(p * (kept(diffs(b, h, i, j)) - means(*row)), slope)
        total, rows, results = variable("total", "float32"), (member, i), {}
        for name, at, over, wanted in (
            ("diff_query", [b, h, i, d], (j,), diff_score * op.key),
            ("diff_key", [b, shared, d, j], rows, diff_score * op.query),
            ("diff_value", [b, shared, j, e], rows, kept(p) * diff),
        ):
            term = term_of(sums[name], at, {var: sizes[var] for var in over})
            wanted = substitute(wanted, {h: shared * op.group + member} if over is rows else {})
            require(same(term, wanted, sizes), f"{sums[name].name} is the usual sum for {name}")
            results[name] = _in_terms_of(total, inline(outputs[name](*at)), at, sizes)
        return cls(op, diff, slope, shared, total, results)


def _sums_in(value: Expr) -> list[Tensor]:
    return list(dict.fromkeys(tensor for tensor, _ in reads_in(value) if is_reduction(tensor)))


def _sum_of(name: str, output: Tensor) -> Tensor:
    found = _sums_in(inline(output(*axes("i", shape_of(output)))))
    require(len(found) == 1, f"{name} reads one sum")
    return found[0]


def _reads(reduction: Tensor, name: str) -> bool:
    return any(t.name == name for t, _ in reads_in(inline(term_in(reduction.op.body[0]))))


def _in_terms_of(total: Var, value: Expr, own: Sequence[Expr], sizes: Mapping[Var, int]) -> Expr:
    def named(tensor: Tensor, at: list[Expr]) -> Expr | None:
        if not is_reduction(tensor):
            return None
        require(same(tensor(*at), tensor(*own), sizes), f"a result reads its own {tensor.name}")
        return total

    return map_reads(value, named)
