"""A declaration as independent lines, each of which is computed by sweeps that store nothing else.

    for each line (b, d):                       # the variables in `extents`
        a = A[d, 0]                             # Value: named in the outermost loop that can
        for t:                                  # Sweep
            h = h * exp(a * dt[b, t, d]) + ...  # Carry: a scan, or a reduction
            y[b, t, d] = h * C[b, t, 0] + ...   # Write

A scan runs in the sweep that reads it. Where that reads it at a few positions along another axis,
as Mamba's does, each has a state of its own. What would be computed many times over, or a scan that
is read out of order, is left to be stored first.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TypeAlias

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Mutator,
    Tensor,
    Var,
    as_read,
    element,
    expect,
    index,
    is_argument,
    is_call,
    is_reduction,
    read,
    reads_in,
    shape_of,
    size_in,
    substitute,
    type_of,
    unflatten,
    variables,
)
from tilewright.dsl.expr.indices import tidied, variables_for
from tilewright.dsl.expr.reads import is_within
from tilewright.dsl.expr.recurrences import Scan, is_scan
from tilewright.dsl.expr.reductions import combined, extents_of, is_carried
from tilewright.dsl.patterns.prefix import associative
from tilewright.dsl.patterns.sweeps import (
    Carry,
    Step,
    Sweep,
    Value,
    Write,
    accesses,
    is_gather,
    walk,
)
from tilewright.problems.sizes import Size, generic, least, typical

MOST_STATES = 128
"""The longest axis that is unrolled, so that each position along it has a state of its own."""
_MOST_REPEATS = 2
_FEW_LINES = 256


Results: TypeAlias = Mapping[str | Tensor, Tensor]


class Lines:
    """The `steps` that compute some results, for each value of the variables in `extents`.

    They read arguments, tensors that are `stored` already, and those that must be stored `before`.
    Results that do not lie along these lines are left for `later`. The steps write what those need
    of each line, so the `scratch` tensors need memory.
    """

    def __init__(self, results: Results, stored: Callable[[Tensor], bool]) -> None:
        self.before: list[Tensor] = []
        unrolled: list[object] = []
        while True:
            nest = _Nest(results, lambda t: stored(t) or _among(t, self.before), unrolled)
            if nest.obstacle is None:
                break
            if isinstance(nest.obstacle, Tensor):
                self.before.append(nest.obstacle)
            else:
                unrolled.append(nest.obstacle)
        self.extents, self.steps, self.later = nest.extents, nest.top.sweep.steps, nest.later
        targets = (step.target for step, _ in self.walk() if isinstance(step, Write))
        self.scratch = list(dict.fromkeys(t for t in targets if not isinstance(t, str)))

    @property
    def count(self) -> int:
        """How many lines there are."""
        return prod(self.extents.values())

    @property
    def work(self) -> int:
        """About how many steps are taken in all."""
        each = sum(typical(prod(sweep.extent for sweep in around)) for _, around in self.walk())
        return typical(self.count) * each

    @property
    def states(self) -> int:
        """The most values that one sweep carries."""
        sweeps = (step for step, _ in self.walk() if isinstance(step, Sweep))
        return max((sum(len(c.state) for c in sweep.carries) for sweep in sweeps), default=0)

    def needs_lines(self, is_starved: bool) -> bool:
        """Whether they serve better than a pass for each reduction, which any number of threads
        can share. They are starved if there are too few to occupy the machine."""
        steps = [step for step, _ in self.walk()]
        carries = [step for step in steps if isinstance(step, Carry)]
        if any(carry.is_scan for carry in carries):
            return True
        gathers = any(is_gather(at) for step in steps for _, at in accesses(step))
        return not is_starved and bool(carries or gathers)

    def walk(self) -> Iterator[tuple[Step, tuple[Sweep, ...]]]:
        """Each step, with the sweeps around it."""
        return walk(self.steps, ())


def _among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor.op.same_as(other.op) for other in others)


@dataclass(eq=False)
class _Scope:
    """A sweep that is being filled. `key` tells it from all others, in every attempt."""

    sweep: Sweep
    parent: "_Scope | None"
    key: object
    extents: dict[Var, int]
    known: list[tuple[Tensor, list[Expr], list[Var]]] = field(default_factory=list)
    finished: list["_Scope"] = field(default_factory=list)

    def recall(self, tensor: Tensor, at: Sequence[Expr]) -> Var | None:
        for other, there, values in self.known:
            if other.op.same_as(tensor.op) and all(map(tvm_ffi.structural_equal, at, there)):
                return values[tensor.value_index]
        return None


class _Nest:
    """One attempt. It fails at an `obstacle`: a tensor to store, or the key of a loop to unroll."""

    def __init__(
        self, results: Results, stored: Callable[[Tensor], bool], unrolled: Sequence[object]
    ) -> None:
        self.obstacle: object = None
        self._results, self._stored, self._unrolled = list(results.values()), stored, unrolled
        self._scopes: dict[Var, _Scope] = {}
        self._evaluated: Counter[object] = Counter()
        ordered = sorted(results.items(), key=lambda each: -generic(prod(shape_of(each[1]))))
        outer = self._outer_dims(ordered[0][1])
        self.extents = {tirx.Var(f"i{d}", INDEX): size for d, size in outer.items()}
        self.top = _Scope(Sweep(tirx.Var("line", INDEX), 1), None, None, self.extents)
        self.later: dict[str | Tensor, Tensor] = {}
        for shape in dict.fromkeys(shape_of(tensor) for _, tensor in ordered):
            alike = {key: tensor for key, tensor in ordered if shape_of(tensor) == shape}
            if (dims := _matched(outer, shape)) is None:
                self.later |= alike
            else:
                self._write(alike, dict(zip(dims, self.extents, strict=True)), self.top)
        self._save_for_later()

    def _is_given(self, tensor: Tensor) -> bool:
        return is_argument(tensor) or (self._stored(tensor) and tensor not in self._results)

    def _outer_dims(self, result: Tensor) -> dict[int, int]:
        """Those that index the costliest reduction, but for any along which a scan runs."""
        at = variables_for(shape_of(result))
        sites: dict[object, tuple[Tensor, list[Expr]]] = {}

        def visit(value: Expr) -> None:
            for tensor, there in reads_in(value):
                if not self._is_given(tensor) and tensor.op not in sites:
                    sites[tensor.op] = tensor, there
                    visit(element(tensor, there))

        visit(result(*at))
        reductions = [site for site in sites.values() if is_reduction(site[0])]
        plain: set[Expr] = set(at)
        if reductions:
            main, there = max(reductions, key=lambda site: _work(site[0]))
            plain = {i for i in there if i in at}
            plain -= {i[Scan.of(t, i).axis] for t, i in reductions if is_scan(t)}
            count, size = (
                typical(prod(n)) for n in ([at[i] for i in at if i in plain], shape_of(main))
            )
            is_inner = variables(there) - set(at) and not any(is_scan(t) for t, _ in reductions)
            if is_inner and count < min(size, _FEW_LINES):
                self.obstacle = main
        return {d: n for d, (i, n) in enumerate(at.items()) if i in plain and n != 1}

    def _write(self, results: Results, at: dict[int, Expr], scope: _Scope) -> None:
        """Results of one shape, in loops over the dimensions that `at` lacks."""
        shape = shape_of(next(iter(results.values())))
        if (dim := next((d for d in range(len(shape)) if d not in at), None)) is None:
            there = [at[d] for d in range(len(shape))]
            for target, tensor in results.items():
                value = tensor(*there) if is_reduction(tensor) else element(tensor, there)
                scope.sweep.steps.append(Write(target, there, self._resolved(value, scope)))
        elif (key := ("result", shape, dim)) in self._unrolled or shape[dim] == 1:
            for position in range(shape[dim]):
                self._write(results, at | {dim: index(position)}, scope)
        else:
            inner = self._open(scope, shape[dim], key)
            self._write(results, at | {dim: inner.sweep.var}, inner)
            self._close(inner)

    def _save_for_later(self) -> None:
        needed: list[Tensor] = []
        for tensor in (queue := list(self.later.values())):
            if not self._is_given(tensor) and not _among(tensor, needed):
                needed.append(tensor)
                queue += tensor.op.input_tensors
        saved: list[Tensor] = []
        extents = dict[Expr, int](self.extents.items())
        for tensor, at, values in self.top.known:
            whole = all(n in (1, extents.get(i)) for i, n in zip(at, shape_of(tensor), strict=True))
            each = whole and Counter(i for i in at if i in self.extents) == Counter(
                list(self.extents)
            )
            if (
                each
                and is_reduction(tensor)
                and _among(tensor, needed)
                and not _among(tensor, saved)
            ):
                saved.append(tensor)
                self.top.sweep.steps += [
                    Write(tensor.op.output(n), at, x) for n, x in enumerate(values)
                ]

    def _open(self, parent: _Scope, extent: int, key: object) -> _Scope:
        var = tirx.Var(f"k{len(parent.extents) - len(self.extents)}", INDEX)
        self._scopes[var] = _Scope(Sweep(var, extent), parent, key, parent.extents | {var: extent})
        return self._scopes[var]

    def _close(self, scope: _Scope) -> None:
        assert scope.parent
        scope.parent.sweep.steps.append(scope.sweep)
        scope.parent.finished.append(scope)

    def _scope_of(self, at: Sequence[Expr]) -> _Scope:
        """The outermost in which some indices are known."""
        scopes = (self._scopes.get(var, self.top) for var in variables(list(at)))
        return max(scopes, key=lambda scope: len(scope.extents), default=self.top)

    def _new(self, name: str, value: Expr, scope: _Scope) -> Var:
        var = tirx.Var(name.replace(".", "_"), type_of(value))
        self._scopes[var] = scope
        return var

    def _named(self, name: str, value: Expr, scope: _Scope) -> Var:
        scope.sweep.steps.append(Value(var := self._new(name, value, scope), value))
        return var

    def _resolved(self, value: Expr, scope: _Scope, in_place: bool = False) -> Expr:
        """Over what is stored and what is named. What may not be evaluated stays `in_place`."""

        def visit(call: ir.Call, mutator: Mutator) -> Expr:
            if found := as_read(call):
                at = [self._resolved(i, scope, True) for i in found[1]]
                return self._read(found[0], at, scope, in_place)
            if is_call(call, "if_then_else"):
                sides = (self._resolved(side, scope, True) for side in call.args[1:])
                return tirx.if_then_else(mutator.mutate(call.args[0]), *sides)
            return mutator.default_mutate(call)

        return (
            value
            if self.obstacle is not None
            else tvm_ffi.structural_mutate(value, (ir.Call, visit))
        )

    def _read(self, tensor: Tensor, at: list[Expr], scope: _Scope, in_place: bool) -> Expr:
        at = [i if isinstance(i, Var | tirx.IntImm) else tidied(i, scope.extents) for i in at]
        home, is_given = self._scope_of(at), self._is_given(tensor)
        if is_given and (in_place or home is scope or "float" not in str(tensor.dtype)):
            return read(tensor, *at)
        is_view = not is_given and as_read(tensor.op.body[0])
        if is_view or (in_place and not is_reduction(tensor)):
            return self._resolved(element(tensor, at), scope, in_place)
        if (known := home.recall(tensor, at)) is not None:
            return known
        is_sure = not in_place and all(least(n) > 0 for n in scope.extents.values())
        if not (is_sure or _is_safe(read(tensor, *at), scope.extents)):
            if is_reduction(tensor) and not is_given:
                return self._fail(tensor, at)
            return read(tensor, *at) if is_given else self._resolved(element(tensor, at), scope)
        if is_given or not is_reduction(tensor):
            value = read(tensor, *at) if is_given else self._resolved(element(tensor, at), home)
            values = [self._named(tensor.name, value, home)] * tensor.op.num_outputs
        else:
            values = (self._scan if is_scan(tensor) else self._reduce)(tensor, at, home)
        if not values:
            return self._fail(tensor, at)
        home.known.append((tensor, at, values))
        return values[tensor.value_index]

    def _fail(self, tensor: Tensor, at: Sequence[Expr]) -> Expr:
        self.obstacle = tensor if self.obstacle is None else self.obstacle
        return read(tensor, *at)

    def _is_repeated(self, tensor: Tensor, scope: _Scope, times: int = 1) -> bool:
        self._evaluated[tensor.op] += typical(prod(scope.extents.values()) * times)
        return self._evaluated[tensor.op] > _MOST_REPEATS * typical(prod(shape_of(tensor)))

    def _reduce(self, tensor: Tensor, at: list[Expr], home: _Scope) -> list[Var]:
        if self._is_repeated(tensor, home):
            return []
        whole = expect(element(tensor, at), tirx.Reduce)
        over, combiner, name = extents_of(whole), whole.combiner, tensor.op.name

        def terms(position: Expr, scope: _Scope) -> list[Expr]:
            there = dict(zip(over, unflatten(position, list(over.values())), strict=True))
            values = [self._resolved(x, scope) for x in substitute(list(whole.source), there)]
            return [self._named("term", x, scope) for x in values] if is_carried(tensor) else values

        first, length = list(combiner.identity_element), prod(over.values())
        if (key := ("reduction", name)) in self._unrolled or length == 1:
            totals: list[Var] = []
            for position in range(length):
                values = combined(combiner, totals or first, terms(index(position), home))
                totals = [self._named(name, value, home) for value in values]
            return totals
        inner = self._open(home, length, key)
        values, state = terms(inner.sweep.var, inner), [self._new(name, x, home) for x in first]
        inner.sweep.steps.append(
            Carry(state, first, combined(combiner, state, values), combiner, values)
        )
        self._close(inner)
        return state

    def _scan(self, tensor: Tensor, at: list[Expr], home: _Scope) -> list[Var]:
        scan = Scan.of(tensor, at)
        position, others = at[scan.axis], [*at[: scan.axis], *at[scan.axis + 1 :]]
        beside, length = self._scope_of(others), shape_of(tensor)[scan.axis]
        if size_in(position) == length - 1:
            return self._last(tensor, at, scan.axis, home)
        is_swept = position in self._scopes and self._scopes[
            expect(position, Var)
        ].sweep.var.same_as(position)
        if not is_swept or beside is self._scopes[expect(position, Var)]:
            return []
        if beside is home:
            return self._unroll(home)
        assert home.parent
        if self._is_repeated(tensor, home):
            return []
        first = [self._resolved(value, home.parent) for value in scan.first]
        step = [self._resolved(value, home) for value in scan.step]
        self._scopes |= dict.fromkeys(scan.previous, home)
        combiner, terms = associative(scan.previous, step)
        home.sweep.steps.append(Carry(scan.previous, first, step, combiner, terms, True))
        return scan.previous

    def _last(self, tensor: Tensor, at: list[Expr], axis: int, home: _Scope) -> list[Var]:
        """A scan's last element: its state after a sweep that has run it, or after a new one."""
        length = shape_of(tensor)[axis]

        def state_in(scope: _Scope) -> list[Var]:
            there = [scope.sweep.var if d == axis else i for d, i in enumerate(at)]
            found = (scope.recall(tensor.op.output(n), there) for n in range(tensor.op.num_outputs))
            return [var for var in found if var is not None]

        def sweeps_in(scope: _Scope | None) -> list[_Scope]:
            done = (each for each in scope.finished if each.sweep.extent == length) if scope else ()
            return [each for each in done if _among(tensor, [t for t, _, _ in each.known])]

        state = next(filter(None, map(state_in, sweeps_in(home))), [])
        if not state and sweeps_in(home.parent):
            return self._unroll(home)
        if not state:
            inner = self._open(home, length, None)
            there = [inner.sweep.var if d == axis else i for d, i in enumerate(at)]
            state = self._scan(tensor, there, inner)
            self._close(inner)
        return [self._named(tensor.op.name, var, home) for var in state]

    def _unroll(self, scope: _Scope) -> list[Var]:
        extent = scope.sweep.extent
        is_short = not isinstance(extent, Size) and extent <= MOST_STATES
        if is_short and self.obstacle is None:
            self.obstacle = scope.key
        return []


def _work(tensor: Tensor) -> int:
    return typical(prod([*shape_of(tensor), *extents_of(tensor.op.body[0]).values()]))


def _matched(outer: Mapping[int, int], shape: Sequence[int]) -> list[int] | None:
    """A dimension of the shape for each outer one: in the same place, or the next that fits."""
    dims: list[int] = []
    for dim, size in outer.items():
        free = [d for d, n in enumerate(shape) if n == size and d > max(dims, default=-1)]
        if not free:
            return None
        dims.append(dim if dim in free else free[0])
    return dims


def _is_safe(value: Expr, extents: Mapping[Var, int]) -> bool:
    """Whether all that it reads is in bounds whatever the conditions around it."""
    pairs = (pair for t, at in reads_in(value) for pair in zip(at, shape_of(t), strict=True))
    return all(is_within(position, size, extents) for position, size in pairs)
