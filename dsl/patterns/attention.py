"""Reading a declaration as attention: the pieces that an online softmax puts in another order.

    score   = sum over d of query * key     logit       = f(score), or -inf where it is masked
    row max = max over j of logit           probability = exp(logit - max(lowest, row max))
    total   = sum over j of probability     sum         = sum over j of probability * keep * value
    dst     = result(sum, total)

The operands, f, dropout's factor `keep` and the result are free. Any other difference is refused.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from math import inf, prod

import tvm_ffi
from tvm import sym, te, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Mutator,
    Tensor,
    Var,
    all_of,
    analyzer_for,
    as_read,
    cast,
    constant_of,
    element,
    guarded,
    index,
    inline,
    is_reduction,
    let,
    map_reads,
    reads_in,
    shape_of,
    simplify,
    substitute,
    term_in,
    type_of,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.extremes import maximum
from tilewright.dsl.expr.ragged import boundaries, segments
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.dsl.patterns import logits
from tilewright.dsl.patterns.block_mask import BlockMask
from tilewright.dsl.patterns.contraction import Axes, Factor, factor_of
from tilewright.dsl.patterns.matching import axes, matched, require, same, term_of, unguarded
from tilewright.problems.custom import Custom
from tilewright.problems.dtypes import DType
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import Size


@dataclass(frozen=True)
class Attention:
    """Attention, as the pieces that an online softmax puts in another order.

    They are expressions in `at` (sample, head, query, channel), `d` and `j`, which read arguments
    only. `logit` is in terms of `score`, and `result` of `sum` and `total`. Each `group` of
    neighbouring heads reads the same keys and values. The result goes to its `place` in the
    `output`. Under dropout, `keep` multiplies each probability in the `sum`, but not the `total`.

    Read by sequence, they may also read `tables`, which a schedule must store first, and `scalars`:
    names for the integers that a sample reads, such as its length. In a packed batch, a sample is
    a segment: it has the queries from its own `starts` to the next one's.
    """

    problem: Problem
    extents: Mapping[Var, int]
    at: Sequence[Var]
    d: Var
    j: Var
    group: int
    query: Expr
    key: Expr
    value: Expr
    score: Var
    logit: Expr
    sum: Var
    total: Var
    result: Expr
    output: str
    place: list[Expr]
    keep: Expr | None = None
    tables: Sequence[Tensor] = ()
    scalars: Mapping[Var, Expr] = field(default_factory=dict)
    starts: Tensor | None = None
    key_scale: Expr | None = None
    value_scale: Expr | None = None
    maximum = tirx.Max
    """The greater of two logits, which also serves as the reducer of a row's."""

    @classmethod
    def of(cls, declaration: Declaration, by_sequence: bool = False) -> "Attention":
        """Recognise attention, or refuse the declaration with the reason.

        A schedule that reads it `by_sequence` also makes the declaration's `scatters`.
        """
        problem = declaration.problem
        is_own = isinstance(problem, Custom)
        by_sequence &= not is_own
        reductions = [tensor for tensor in declaration.tensors() if is_reduction(tensor)]
        tables = [tensor for tensor in reductions if by_sequence and tensor.dtype == "int32"]
        reductions = [tensor for tensor in reductions if tensor not in tables]
        require(by_sequence or not declaration.scatters, "nothing is appended to")
        require(len(reductions) == 4, f"attention has 4 reductions, not {len(reductions)}")
        require(len(declaration.outputs) == 1, "attention has one output")
        ranks = {(t.ndim, len(t.op.reduce_axis), t.dtype == "float32") for t in reductions}
        require(
            ranks == {(4, 1, True)}, "each reduction is of floats, [B, H, L, *], along one axis"
        )
        ((output, dst),), (scores, maxima, *last) = declaration.outputs.items(), reductions
        totals, sums = sorted(last, key=_sums_products)
        b, h, i, e, d, j = (tirx.Var(name, INDEX) for name in "bhiedj")
        (head_size,), keys = extents_of(scores.op.body[0]).values(), shape_of(scores)[3]
        head_size = head_size if is_own else problem.inputs["key"].shape[2]
        starts, owners = _packing(problem, tables)
        sizes = (*shape_of(sums if is_own else dst), head_size, keys)
        extents, row = dict(zip((b, h, i, e, d, j), sizes, strict=True)), [b, h, i, index(0)]
        if starts is not None:
            extents[b], row[0] = shape_of(starts)[0] - 1, index(0)
        scalars: dict[Var, Expr] = {}
        score, row_max, total, sum = (
            tirx.Var(n, "float32") for n in ("score", "row_max", "total", "sum")
        )
        places: dict[Tensor, Sequence[Expr]] = {scores: [*row[:3], j], sums: [*row[:3], e]}
        places |= {maxima: row, totals: row}

        def named(value: Expr, names: Mapping[Tensor, Var]) -> Expr:
            def name(tensor: Tensor, at: list[Expr]) -> Expr | None:
                if tensor == owners:
                    require(at[0].same_as(i), "a query reads only its own segment")
                    return cast(b, "int32")
                if by_sequence and tensor.dtype == "int32" and len(at) == 1:
                    return _scalar(scalars, tensor(*at)) if variables(at) <= {b} else None
                if is_reduction(tensor):
                    own = tensor in names and same(tensor(*at), tensor(*places[tensor]), extents)
                    require(own, f"only the softmax of its own row reads {tensor.name}")
                return names.get(tensor)

            return map_reads(value, name)

        product = named(term_of(scores, places[scores], {d: head_size}), {})
        greater = maximum if is_own else tirx.Max  # NaN reaches the result with either.
        logit = named(term_of(maxima, row, {j: keys}, greater), {scores: score})
        power, weighted = (
            named(term_of(t, places[t], {j: keys}), {scores: score, maxima: row_max})
            for t in (totals, sums)
        )
        place = _place(dst, sums, (b, h, i, e)) if is_own else list(places[sums])
        result = named(inline(dst(*place)), {sums: sum, totals: total})
        product = matched(product, tirx.Mul, f"{scores.name} sums query x key")
        require(
            same(power, cls.power(logit, row_max), extents), "a probability is exp(logit - row max)"
        )
        weighted = matched(weighted, tirx.Mul, what := f"{sums.name} adds up probability x value")
        weight, keep = weighted.a, None
        if "dropout_seed" in problem.inputs and isinstance(weight, tirx.Mul):
            keep = weight.b
            weight = weight.a
            require(not {score, row_max} & variables(keep), "dropout ignores the scores")
        require(same(weight, power, extents), what)
        terms = product.a, product.b, weighted.b, score, logit, sum, total, result
        group = 1 if is_own else extents[h] // problem.inputs["key"].shape[1]
        op = cls(problem, extents, (b, h, i, e), d, j, group, *terms, output, place)
        op = op._in_largest_groups() if is_own else op
        require(j not in variables(op.query), "the query is the same for every key")
        for name, operand in (("key", op.key), ("value", op.value)):
            require(op._is_shared(operand), f"the {name} is the same for all queries of a group")
        require(not {score, row_max} & variables(op.value), "no value depends on the scores")
        return replace(op, keep=keep, tables=tables, scalars=scalars, starts=starts)

    @staticmethod
    def power(logit: Expr, row_max: Expr) -> Expr:
        """A logit's probability, not yet normalized. Of an earlier row max, the rescale factor."""
        return tirx.exp(logit - tirx.Max(tirx.min_value("float32"), row_max))

    @classmethod
    def flushed_power(cls, logit: Expr, row_max: Expr) -> Expr:
        """`power`, or 0 below e^-70. A CPU is many times slower over an exponential that
        underflows, as a masked key's does, and over products with denormal numbers."""
        least = tirx.const(-70, "float32")

        def flushed(x: Expr) -> Expr:
            return tirx.Select(x < least, tirx.const(0, "float32"), tirx.exp(tirx.Max(least, x)))

        return let(logit - tirx.Max(tirx.min_value("float32"), row_max), flushed)

    @property
    def masks(self) -> tuple[Expr, Expr | None, Expr | None]:
        """The logit without the masks that let a schedule skip keys, the `length` of the mask
        `j < length`, and the offset of the causal mask `j <= query + offset`."""
        logit, length = self._unmasked(self.logit, tirx.LT, self.j)
        if length is not None and not sym.Analyzer().can_prove(length <= self.extents[self.j]):
            return self.logit, None, None
        logit, offset = self._unmasked(logit, tirx.LE, self.j - self.at[2])
        return logit, length, offset

    def sparse(self, mixes_heads: bool) -> tuple["Attention", BlockMask | None]:
        """The same without an author's mask, and that mask, by which a schedule may skip blocks.

        One that is simply causal stays, among the `masks`. If the schedule `mixes_heads`, a block's
        rows come from all the heads of a group.
        """
        if not isinstance(self.problem, Custom):
            return self, None
        (_, h, i, _), (logit, tests) = self.at, logits.without_masks(self.logit, self.score)
        logit = logits.narrowed(logits.folded(logit, self.score), self.extents)
        if (condition := all_of(t for t in tests if constant_of(t) != 1)) is None:
            return replace(self, logit=logit), None
        if (offset := logits.causal_offset(condition, i, self.j)) is not None:
            hidden = tirx.const(-inf, "float32")
            return replace(self, logit=tirx.Select(self.j <= i + offset, logit, hidden)), None
        mask = BlockMask.of(condition, [h, i] if mixes_heads and self.group > 1 else [i], self.j)
        condition = logits.narrowed(condition, self.extents)
        return replace(self, logit=logit), replace(mask, condition=condition)

    def stored_type(self, operand: Expr) -> DType | None:
        """The type of the argument whose element the query, the key or the value is, at most times
        a scale that can leave its sum. None if the operand is computed."""
        step = self.j if operand is self.value else self.d
        factor = factor_of(operand, Axes({step: self.extents[step]}), self.problem)
        varies = factor.scale is not None and {step, self.j} & variables(factor.scale)
        return factor.type if factor.zero is factor.inside is None and not varies else None

    def keys_seen(self) -> Expr:
        """How many keys a query can see. No earlier query sees more."""
        _, length, offset = self.masks
        bounds = [
            index(self.extents[self.j]),
            length,
            None if offset is None else self.at[2] + offset + 1,
        ]
        return reduce(tirx.min, (bound for bound in bounds if bound is not None))

    def unscaled(self) -> "Attention":
        """The same with elements of arguments as operands, so that narrow matrix instructions
        round nothing. What multiplied them multiplies the score or the sum.

        A scale for each key is left to the schedule: `key_scale` must multiply the score, and
        `value_scale` the probability, as `keep` does. If an author's attention has an operand with
        no `stored_type`, it stays as it is, to be multiplied in f32.
        """
        is_own = isinstance(self.problem, Custom)
        if is_own and None in map(self.stored_type, (self.query, self.key, self.value)):
            return self
        (key, key_scale), (value, value_scale) = map(self._per_key, (self.key, self.value))
        given = {"query": self.query, "key": key, "value": value}
        operands = []
        scaled: dict[Var, Expr] = {self.score: self.score, self.sum: self.sum}
        uses = {"query": (self.d, self.score), "key": (self.d, self.score)}
        for name, (step, total) in (uses | {"value": (self.j, self.sum)}).items():
            factor = factor_of(given[name], Axes({step: self.extents[step]}), self.problem)
            plain = is_own or factor.type is self.problem.inputs[name].type
            plain &= factor.zero is None
            if factor.scale is not None:
                plain &= step not in variables(factor.scale)
                scaled[total] = tirx.Mul(scaled[total], factor.scale)
            require(plain, f"the {name} is an element of that argument, at most scaled")
            operands.append(guarded(factor.inside, factor.quantized.astype("float32")))
        logit, result = substitute(self.logit, scaled), substitute(self.result, scaled)
        query, key, value = operands
        op = replace(self, query=query, key=key, value=value, logit=logit, result=result)
        return replace(op, key_scale=key_scale, value_scale=value_scale)

    def factor(self, operand: Expr, inside: Expr | None) -> Factor:
        """The key or the value as a factor of a product, with zeros where `inside` fails."""
        exists, value = unguarded(operand)
        inside = all_of([inside, exists])
        if (found := as_read(value.value if isinstance(value, tirx.Cast) else value)) is None:
            return Factor(value, None, inside=inside)
        tensor, at = found
        type = self.problem.inputs[tensor.name].type
        return Factor(tensor(*map(simplify, at)), type, inside=inside)

    def normalized(self, mean: Var) -> Expr:
        """The result in terms of the weighted mean of the values, `sum / max(1, total)`."""
        result = self._with_mean(mean)
        left = {self.sum, self.total} & variables(result)
        require(not left, "the result is a function of sum / max(1, total)")
        return result

    @property
    def undivided(self) -> Expr:
        """The result with one reciprocal for a row, in place of a division for each channel."""
        return self._with_mean(self.sum * (1.0 / self._divisor))

    @property
    def _divisor(self) -> Expr:
        return tirx.Max(tirx.const(1, "float32"), self.total)

    def _with_mean(self, mean: Expr) -> Expr:
        def divided(node: tirx.Div, mutator: Mutator) -> Expr:
            if same(node.b, self._divisor, {}) and multipliers(node.a, self.sum) is not None:
                return substitute(node.a, {self.sum: mean})
            return mutator.default_mutate(node)

        rules: list[tuple[type, Callable[..., Expr]]] = [
            (te.Tensor, lambda t, _: t),
            (tirx.Div, divided),
        ]
        return tvm_ffi.structural_mutate(self.result, rules)

    def _per_key(self, operand: Expr) -> tuple[Expr, Expr | None]:
        """The operand without a scale that is the same along each key, and that scale."""
        inside, value = unguarded(operand)
        if isinstance(value, tirx.Mul):
            varying = variables(value.b)
            if self.j in varying and not varying & {self.d, self.at[3]}:
                return guarded(inside, value.a), guarded(inside, value.b)
        return operand, None

    def _in_largest_groups(self) -> "Attention":
        heads = self.extents[self.at[1]]
        require(not isinstance(heads, Size), "the number of heads is fixed")
        each = (replace(self, group=n) for n in range(heads, 1, -1) if heads % n == 0)
        return next((op for op in each if op._is_shared(op.key) and op._is_shared(op.value)), self)

    def _is_shared(self, operand: Expr) -> bool:
        (_, h, i, _), (first, member) = self.at, (tirx.Var(name, INDEX) for name in "sg")
        extents = {**self.extents, first: self.extents[h] // self.group, member: self.group}
        own, leader = (substitute(operand, {h: first * self.group + n}) for n in (member, 0))
        return i not in variables(operand) and same(own, leader, extents)

    def _unmasked(
        self, logit: Expr, test: type[tirx.LT | tirx.LE], of: Expr
    ) -> tuple[Expr, Expr | None]:
        """The logit without an outer mask of the form `test(of, limit)`, and that limit."""
        if not isinstance(logit, tirx.Select) or getattr(logit.false_value, "value", 0) != -inf:
            return logit, None
        if isinstance(logit.condition, test) and type_of(logit.condition.a) == INDEX:
            limit = simplify(logit.condition.b - logit.condition.a + of)
            own = {self.at[0], *self.scalars} if self.scalars or self.tables else set()
            if variables(limit) <= own:
                return logit.true_value, limit
        return logit, None


def multipliers(value: Expr, var: Var) -> list[Expr] | None:
    """What a variable is multiplied by, if the value is just such a product."""
    if isinstance(value, tirx.Mul):
        for rest, other in ((value.a, value.b), (value.b, value.a)):
            if var not in variables(other) and (found := multipliers(rest, var)) is not None:
                return [*found, other]
    return [] if value.same_as(var) else None


def _scalar(scalars: dict[Var, Expr], read: Expr) -> Var:
    """The name of an element, which is added to the `scalars` if it is new."""
    for var, known in scalars.items():
        if same(known, read, {}):
            return var
    scalars[var := tirx.Var("scalar", type_of(read))] = read
    return var


def _packing(problem: Problem, tables: list[Tensor]) -> tuple[Tensor | None, Tensor | None]:
    """The tables of where each segment of queries starts, and of each query's segment."""
    if not tables or "query_offsets" not in problem.inputs:
        return None, None
    total, found = problem.outputs["dst"].shape[2], {table.name: table for table in tables}
    starts = boundaries(placeholders(problem)["query_offsets"], total)
    for wanted in (starts, owners := segments(starts, total)):
        require(wanted.name in found, what := "query_offsets cuts the queries into segments")
        at, k, reduction = [tirx.Var("i", INDEX)], tirx.Var("k", INDEX), element(wanted, [0])
        over = {k: next(iter(extents_of(reduction).values()))}
        a, b = (term_of(t, at, over, reducer_of(reduction)) for t in (wanted, found[wanted.name]))
        require(same(a, b, {}), what)
    return found[starts.name], found[owners.name]


def _sums_products(reduction: Tensor) -> bool:
    return isinstance(inline(term_in(reduction.op.body[0])), tirx.Mul)


def _place(output: Tensor, sums: Tensor, at: Sequence[Var]) -> list[Expr]:
    """Where each sum goes, in an output that may permute their dimensions or merge two."""
    own, what = axes("o", shape_of(output)), "the output has each of attention's results once"
    found = [where for tensor, where in reads_in(inline(output(*own))) if tensor == sums]
    require(found and prod(own.values()) == prod(shape_of(sums)), what)
    place, extents = dict.fromkeys(own, index(0)), dict(zip(at, shape_of(sums), strict=True))
    for position, var in zip(found[0], at, strict=True):
        for axis in variables(position) & own.keys():
            place[axis] += var * position.b if isinstance(position, tirx.FloorDiv) else var
    analyzer = analyzer_for(extents, list(place.values()))
    require(all(analyzer.can_prove(place[axis] < size) for axis, size in own.items()), what)
    return list(place.values())
