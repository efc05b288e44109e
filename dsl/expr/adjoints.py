"""Reverse-mode differentiation of an operator's tensors. The result is more such tensors.

A tensor's adjoint is the gradient of the loss by it. Each read adds to the adjoint of its tensor
a sum over all the steps at which that element is read, which inverting its indices finds.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import product
from math import prod

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    all_of,
    as_read,
    cast,
    compute,
    element,
    expect,
    guarded,
    index,
    inline,
    is_argument,
    is_reduction,
    map_reads,
    read,
    reads_in,
    shape_of,
    simplify,
    substitute,
    term_in,
    type_of,
    unflatten,
    variable,
    variables,
)
from tilewright.dsl.expr.indices import Extents, variables_for
from tilewright.dsl.expr.inversion import Inverse, inverses
from tilewright.dsl.expr.recurrences import Scan, is_scan, scan
from tilewright.dsl.expr.reductions import extents_of, is_carried, reduced, reducer_of
from tilewright.dsl.expr.slopes import Slope, slopes, under
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.sizes import greatest

_MOST_UNROLLED = 4

Term = Callable[..., Expr]
"""A share of an adjoint, as a function of the element's indices."""


class Adjoints:
    """Those of the `wanted` arguments, given the `seeds`, which are those of some of the `tensors`.

    `tensors` are in the order of their making, and canonical. A gradient's own sums of products
    read `operands`, which are worth storing. It must be made within a trace.
    """

    def __init__(
        self, tensors: Sequence[Tensor], seeds: Mapping[Tensor, Tensor], wanted: Iterable[Tensor]
    ) -> None:
        self._moving, self._terms = set(wanted), defaultdict[Tensor, list[Term]](list)
        self.operands: dict[Tensor, Tensor] = {}
        self._count = 0
        for tensor in tensors:
            if not self._moving.isdisjoint(tensor.op.input_tensors):
                self._moving.update(
                    each for each in _values_of(tensor) if "float" in str(each.dtype)
                )
        for tensor, seed in seeds.items():
            self._terms[tensor].append(seed)
        for tensor in reversed([*dict.fromkeys(_values_of(each)[0] for each in tensors)]):
            if any(each in self._moving and self._terms[each] for each in _values_of(tensor)):
                try:
                    self._propagate(tensor)
                except UnsupportedError as reason:
                    raise UnsupportedError(f"in {tensor.name}, {reason}") from None

    def reaches(self, tensor: Tensor) -> bool:
        """Whether any derivative leads back to a tensor."""
        return bool(self._terms[tensor])

    def of(self, tensor: Tensor) -> Tensor:
        def total(*at: Expr) -> Expr:
            terms = [term(*at) for term in self._terms[tensor]]
            return reduce(tirx.Add, terms) if terms else cast(0, str(tensor.dtype))

        return compute(shape_of(tensor), total, self._name("adjoint"))

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{kind}_{self._count}"

    def _propagate(self, tensor: Tensor) -> None:
        at = variables_for(shape_of(tensor))
        body = element(tensor, list(at))
        if is_scan(tensor):
            self._through_scan(_values_of(tensor))
        elif not is_reduction(tensor):
            self._spread(body, read(self.of(tensor), *at), at)
        elif is_carried(tensor):
            self._through_fold(_values_of(tensor), expect(body, tirx.Reduce), at)
        elif (reducer := reducer_of(body)) is tirx.Add:
            extents, factors = at | extents_of(body), list[Tensor]()
            term = self._factored(term_in(body), extents, factors)
            self._spread(term, read(self.of(tensor), *at), extents)
            for factor in factors:
                self._propagate(factor)
        else:
            share = self._share_of_product if reducer is tirx.Mul else self._share_of_extreme
            self._spread(term_in(body), share(tensor, body, at), at | extents_of(body))

    def _factored(self, term: Expr, extents: Extents, factors: list[Tensor]) -> Expr:
        """A product with a tensor for each side, so that its gradients are plain products too."""

        def stored(side: Expr) -> Expr:
            own = {var: extent for var, extent in extents.items() if var in variables(side)}
            found = as_read(side)
            is_plain = found and len({*found[1]} & own.keys()) == len(found[1])
            if is_plain or len(own) in (0, len(extents)) or not slopes(side, self._moving):
                return side
            factors.append(self._tensor(own, side, "factor"))
            self._moving.add(factors[-1])
            return read(factors[-1], *own)

        return tirx.Mul(stored(term.a), stored(term.b)) if isinstance(term, tirx.Mul) else term

    def _share_of_extreme(self, tensor: Tensor, body: Expr, at: Extents) -> Expr:
        """Terms that tie share the adjoint evenly."""
        term, best, one = term_in(body), read(tensor, *at), cast(1, str(tensor.dtype))
        wins = term >= best if reducer_of(body) is tirx.Max else term <= best
        ties = self._tensor(at, guarded(wins, one), "ties", extents_of(body))
        return guarded(wins, read(self.of(tensor), *at) / tirx.Max(read(ties, *at), one))

    def _share_of_product(self, tensor: Tensor, body: Expr, at: Extents) -> Expr:
        """The product of the other terms, of which any may be 0."""
        term, over, one = term_in(body), extents_of(body), cast(1, str(tensor.dtype))
        is_zero = tirx.EQ(term, cast(0, str(tensor.dtype)))
        count, nonzero = guarded(is_zero, one), guarded(is_zero, one, term)
        zeros = read(self._tensor(at, count, "zeros", over), *at)
        rest = read(self._tensor(at, nonzero, "nonzero", over, tirx.Mul), *at)
        return guarded(zeros <= count, read(self.of(tensor), *at) * rest / nonzero)

    def _through_scan(self, values: Sequence[Tensor]) -> None:
        """The adjoints of the state follow a linear recurrence, from the last step to the first."""
        at = variables_for(shape := shape_of(values[0]))
        own = Scan.of(values[0], list(at))
        t, last = list(at)[own.axis], index(shape[own.axis] - 1)
        earlier, flipped = (substitute(list[Expr](at), {t: i}) for i in (t - 1, last - t))
        starts = zip(own.previous, values, own.first, strict=True)
        before = {var: guarded(t > 0, read(y, *earlier), first) for var, y, first in starts}
        steps = dict(zip(values, substitute(own.step, before), strict=True))
        state = [y for y in values if y in self._moving]
        adjoints = {y: read(self.of(y), *at) for y in state}
        carried = [slopes(steps[y], state) for y in state]

        def step(later: Sequence[Expr], *where: Expr) -> tuple[Expr, ...]:
            back = dict(zip(at, where, strict=True))
            here, following = back | {t: last - back[t]}, back | {t: last - back[t] + 1}
            totals = {y: substitute(adjoint, here) for y, adjoint in adjoints.items()}
            for adjoint, each in zip(later, carried, strict=True):
                for slope in each:
                    gain = substitute(slope.times(cast(1, type_of(adjoint))), following)
                    totals[slope.tensor] += adjoint * guarded(back[t] > 0, gain)
            return tuple(totals.values())

        totals = scan(shape, own.axis, (0.0,) * len(state), step, self._name("reverse"))
        self._moving.difference_update(values)
        for y, total in zip(state, totals, strict=True):
            self._spread(steps[y], read(total, *flipped), at)

    def _through_fold(self, values: Sequence[Tensor], body: tirx.Reduce, at: Extents) -> None:
        """It is the last element of a scan."""
        over, how = extents_of(body), body.combiner
        length = prod(over.values())

        def step(previous: Sequence[Expr], *where: Expr) -> tuple[Expr, ...]:
            place = [*where[:-1], *unflatten(where[-1], list(over.values()))]
            terms = substitute(list(body.source), dict(zip([*at, *over], place, strict=True)))
            operands = zip([*how.lhs, *how.rhs], [*previous, *terms], strict=True)
            return tuple(substitute(list(how.result), dict(operands)))

        first = tuple(how.identity_element)
        running = scan([*at.values(), length], -1, first, step, self._name("running"))
        for value, each in zip(values, running, strict=True):
            if value in self._moving:
                self._moving.add(each)
                self._terms[each].append(_at_end(self.of(value), length))
        self._through_scan(running)

    def _spread(self, value: Expr, adjoint: Expr, extents: Extents) -> None:
        """Add to the adjoint of all that a value reads, at each step of some variables."""
        for slope in slopes(value, self._moving):
            place = variables_for(shape_of(slope.tensor))
            for inverse in inverses(slope.at, extents, place):
                self._terms[slope.tensor].append(
                    _over(place, self._sum(slope, adjoint, inverse, place))
                )

    def _sum(self, slope: Slope, adjoint: Expr, inverse: Inverse, place: Extents) -> Expr:
        """Whatever stays the same over the free variables is taken out of the sum over them."""
        free = inverse.free

        def solved(node: Expr) -> Expr:
            node = substitute(node, inverse.values)
            return map_reads(node, lambda t, at: read(t, *map(_tidied, at)))

        def varies(node: Expr) -> bool:
            return not variables(node).isdisjoint(free)

        factors, guards = (
            [*map(solved, each)] for each in ((adjoint, *slope.factors), slope.guards)
        )
        ranges = [each for each in inverse.conditions if not reads_in(each)]
        guards += inverse.conditions[len(ranges) :]
        if not free:
            return guarded(all_of(ranges), under(guards, reduce(tirx.Mul, factors)))
        outer = all_of(each for each in ranges if not varies(each))
        inner = [] if guards else [each for each in factors if varies(each)]
        fixed = [each for each in factors if inner and not varies(each)]
        inner = inner or factors
        if len(inner) == 2 and not guards and variables(inner[0]) != variables(inner[1]):
            inner = [self._operand(each) for each in inner]
        term = under(guards, reduce(tirx.Mul, inner))
        used = variables([term, *filter(varies, ranges)])
        term = guarded(all_of(r for r in ranges if varies(r) or variables(r) <= used), term)
        kept = {
            var if var in used else variable("unused"): n if var in used else 1
            for var, n in place.items()
        }
        total = self._tensor(kept, term, "gathered", free)
        found = read(total, *(var if var in used else 0 for var in place))
        return guarded(outer, reduce(tirx.Mul, fixed, found))

    def _operand(self, factor: Expr) -> Expr:
        found, source = as_read(factor), as_read(inline(factor))
        if found is None or (source and is_argument(source[0])):
            return factor
        tensor, at = found
        if tensor not in self.operands:
            self.operands[tensor] = compute(shape_of(tensor), tensor, self._name("operand"))
        return read(self.operands[tensor], *at)

    def _tensor(
        self,
        at: Extents,
        value: Expr,
        kind: str,
        over: Extents | None = None,
        reducer: Callable[[Expr, Expr], Expr] = tirx.Add,
    ) -> Tensor:
        """The tensor of a value at some variables, reduced over any others."""
        over, name = over or {}, self._name(kind)
        term = _over([*at, *over], value)
        if greatest(prod(over.values())) > _MOST_UNROLLED:
            return reduced(
                [*at.values()], [*over.values()], lambda i, k: term(*i, *k), name, reducer
            )
        points = list(product(*(range(n) for n in over.values())))
        return compute(
            [*at.values()], lambda *i: reduce(reducer, (term(*i, *k) for k in points)), name
        )


def _values_of(tensor: Tensor) -> list[Tensor]:
    """It, and the others of its scan or fold."""
    return [tensor.op.output(i) for i in range(tensor.op.num_outputs)]


def _over(names: Iterable[Var], value: Expr) -> Term:
    return lambda *at: substitute(value, dict(zip(names, at, strict=True)))


def _at_end(adjoint: Tensor, length: int) -> Term:
    return lambda *at: guarded(at[-1] >= index(length - 1), read(adjoint, *at[:-1]))


def _tidied(position: Expr) -> Expr:
    """An index in which solving has left terms that cancel."""
    return position if reads_in(position) else simplify(position)
