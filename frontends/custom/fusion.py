"""Fusing operators in a graph. What joins one becomes part of its expression.

A fused kernel has pointwise operators, elementwise operations of the graph, and at most one anchor:
any other operator, or a matmul of floats. It is made only if the anchor keeps its schedule.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from tilewright.dsl import lang
from tilewright.dsl.expr import element, inline, map_reads, read, reads_in
from tilewright.dsl.expr.indices import variables_for
from tilewright.dsl.expr.operators import current
from tilewright.dsl.expr.slopes import unnamed
from tilewright.frontends.custom.derived import derived
from tilewright.frontends.custom.nodes import Call
from tilewright.frontends.custom.operator import Operator
from tilewright.frontends.graph.programs import Program, is_costly, is_pointwise
from tilewright.frontends.graph.rewriting import rewritten
from tilewright.frontends.graph.tensor import Tensor, ancestry, regroups_rows, reshaped
from tilewright.kernels import custom, pointwise
from tilewright.problems import terms
from tilewright.problems.drivers.pointwise import Pointwise
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.sizes import Size
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.problems.terms import Term

_MOST_FUSED = 12
_FLOATS = (DType.F32, DType.BF16, DType.F16)


@dataclass(frozen=True)
class _Elementwise:
    """A term, whose loads have no indices, over tensors that broadcast."""

    term: Term

    def __call__(self, *sources: lang.Tensor) -> lang.Tensor:
        type = DType.F64 if current().real == "float64" else DType.F32
        specs = tuple(TensorSpec.plain(lang.shape(each), type) for each in sources)
        columns = zip(*(spec.shape for spec in specs), strict=True)
        dst = TensorSpec.plain(tuple(next((n for n in c if n != 1), 1) for c in columns), type)

        def placed(term: Term) -> Term:
            is_load = term.op == "load"
            return (
                replace(term, operands=terms.aligned(specs[term.whole].shape)) if is_load else term
            )

        problem = Pointwise(specs[0], dst, specs, self.term.mapped(placed))
        result, named = (
            pointwise.declare(problem).outputs["dst"],
            dict(zip(problem.inputs, sources, strict=True)),
        )

        def value(*at: lang.Expr) -> lang.Expr:
            return map_reads(unnamed(element(result, at)), lambda t, i: read(named[t.name], *i))

        return lang.compute(dst.shape, value)


@dataclass(frozen=True)
class _Product:
    """A matmul by one matrix of weights."""

    def __call__(self, src: lang.Tensor, wei: lang.Tensor) -> lang.Tensor:
        (*rows, k), (_, n) = lang.shape(src), lang.shape(wei)
        return lang.reduce((*rows, n), k, lambda *i: src[*i[:-2], i[-1]] * wei[i[-1], i[-2]])


@dataclass(frozen=True)
class _Inlined:
    operator: Operator
    options: tuple[tuple[str, float], ...]

    def __call__(self, *sources: lang.Tensor) -> lang.Tensor:
        result: Any = self.operator.function(*sources, **dict(self.options))
        outputs: list[lang.Tensor] = [*result.values()] if isinstance(result, Mapping) else [result]
        return outputs[0]


@dataclass(frozen=True)
class _Fused:
    """Each step is a function of inputs, which have names, and of earlier steps, by position."""

    base: Operator
    steps: tuple[tuple[Callable[..., lang.Tensor], tuple[str | int, ...]], ...]

    @property
    def __wrapped__(self) -> object:
        return self.base.function

    def __call__(self, **inputs: lang.Tensor) -> lang.Tensor:
        values = dict[str | int, lang.Tensor](inputs.items())
        for position, (function, operands) in enumerate(self.steps):
            values[position] = function(*map(values.__getitem__, operands))
        return values[len(self.steps) - 1]


@dataclass(eq=False)
class _Group:
    """The `members` of a kernel, from its result back. Its `prologue` is before the anchor."""

    members: list[Tensor] = field(default_factory=list)
    anchor: Tensor | None = None
    prologue: set[Tensor] = field(default_factory=set)
    regrouped: set[Tensor] = field(default_factory=set)
    """Those before a reshaping of the rows."""


def fused(_: object, results: Sequence[Tensor]) -> list[Tensor]:
    """A pass over a graph."""
    results, new = rewritten(results, lambda *_: None), dict[Tensor, Tensor]()
    groups = {group.members[0]: group for group in _groups(results)}

    def rule(old: Tensor, now: Tensor) -> Tensor:
        new[old], group = now, groups.get(old, _Group())
        whole = group.members
        for members in dict.fromkeys(
            [(*whole,), (*(m for m in whole if m not in group.prologue),)]
        ):
            if len(members) > 1 and any(member.op == "operator" for member in members):
                with suppress(InputError):
                    new[old] = _joined(members, group.anchor, lambda t: new.get(t, t))
                    break
        return new[old]

    return rewritten(results, rule)


def _groups(results: Sequence[Tensor]) -> list[_Group]:
    """From the results back, a tensor joins the group of its readers, if they have just one."""
    readers, found = defaultdict[Tensor, list[Tensor]](list), dict[Tensor, _Group]()
    for tensor in reversed(ancestry(results)):
        if kind := _kind(tensor):
            first, *others = {found.get(each) for each in readers[tensor]} or {None}
            is_private = first and not others and tensor not in results
            group = (
                first
                if first and is_private and _admits(first, tensor, kind, readers[tensor])
                else _Group()
            )
            if group.members or kind != "reshape":
                found[tensor] = group
                if any(r is group.anchor or r in group.prologue for r in readers[tensor]):
                    group.prologue.add(tensor)
                if kind == "reshape" or not group.regrouped.isdisjoint(readers[tensor]):
                    group.regrouped.add(tensor)
                group.members.append(tensor)
                group.anchor = tensor if kind == "anchor" else group.anchor
        for source in tensor.sources.values():
            readers[source].append(tensor)
    return list(dict.fromkeys(found.values()))


def _admits(group: _Group, tensor: Tensor, kind: str, readers: Sequence[Tensor]) -> bool:
    result, anchor = group.members[0], group.anchor
    if len(group.members) >= _MOST_FUSED or tensor.constant != result.constant:
        return False
    is_regrouped = [reader in group.regrouped for reader in readers]
    if any(is_regrouped) and (tensor.op == "operator" or not all(is_regrouped)):
        return False
    if anchor and any(reader is anchor or reader in group.prologue for reader in readers):
        is_cheap = kind == "elementwise" and not is_costly(tensor)
        is_kept = anchor.op == "operator" and (is_cheap or anchor.options["traced"].like)
        return bool(is_kept) and kind in ("elementwise", "pointwise")
    if kind in ("anchor", "reshape"):
        return not anchor and prod(tensor.shape) == prod(result.shape)
    return prod(tensor.shape) == prod(result.shape) or (
        kind == "elementwise" and not is_costly(tensor)
    )


def _kind(tensor: Tensor) -> str | None:
    """Its part in a fused kernel, if it can have one."""
    if tensor.type not in _FLOATS or tensor.options.get("rounds"):
        return None
    if tensor.op == "operator":
        traced = tensor.options["traced"]
        if traced.operator.written or len(traced.outputs) > 1:
            return None
        (result,) = custom.declare(traced).outputs.values()
        reads = reads_in(inline(result(*variables_for(tensor.shape))))
        places = {(source.name, str(at)) for source, at in reads}
        is_once = len(places) == len({name for name, _ in places} & traced.inputs.keys())
        return "pointwise" if is_once else "anchor"
    if tensor.op == "matmul":
        src, wei = tensor.sources.values()
        is_plain = src.type is wei.type and "dequantize" not in (src.op, wei.op)
        is_plain &= prod(wei.shape[:-2]) == 1 and not tensor.options["tf32"]
        return "anchor" if is_plain else None
    if regroups_rows(tensor):
        return "reshape"
    return "elementwise" if is_pointwise(tensor) and _term_of(tensor) else None


def _term_of(tensor: Tensor) -> tuple[Term, list[Tensor]] | None:
    """Its term and sources, if each element reads only floats at its own position."""
    term, sources = Program.of(tensor).numbered()

    def bare(each: Term) -> Term:
        if each.op != "load" or (source := sources[each.whole]).type not in _FLOATS:
            return each
        dims = zip(source.shape, tensor.shape, strict=False)
        is_own = len(source.shape) == len(tensor.shape) and all(n in (1, full) for n, full in dims)
        return (
            replace(each, operands=())
            if is_own and each.operands == terms.aligned(source.shape)
            else each
        )

    term = term.mapped(bare)
    moves = any(
        t.op == "index" or (t.op == "load" and t.operands) or isinstance(t.value, Size)
        for t in term.walk()
    )
    fills = (
        all(any(s.shape[d] == n for s in sources) for d, n in enumerate(tensor.shape))
        if not moves
        else False
    )
    return (term, sources) if fills else None


def _joined(
    members: Sequence[Tensor], anchor: Tensor | None, now: Callable[[Tensor], Tensor]
) -> Tensor:
    """One operator's node for all the members. `now` gives what has become of any other tensor."""
    steps: dict[tuple[Callable[..., lang.Tensor], tuple[str | int, ...]], int] = {}
    inputs: dict[Tensor, str] = {}
    packed: list[str] = []

    def given(tensor: Tensor) -> str:
        return inputs.setdefault(tensor, f"operand{len(inputs)}")

    def value(tensor: Tensor, rows: Shape | None) -> str | int:
        """With `rows`, those take the place of all its dimensions but the last."""
        if tensor not in members:
            return given(_with_rows(now(tensor), rows))
        if tensor.op == "reshape":
            return value(tensor.src, rows or tensor.shape[:-1])
        function: Callable[..., lang.Tensor]
        if tensor.op == "matmul":
            wei = now(tensor.sources["wei"])
            function, operands = (
                _Product(),
                [value(tensor.src, rows), given(reshaped(wei, wei.shape[-2:]))],
            )
            packed.append(str(operands[1]))
        elif tensor.op == "operator":
            traced = tensor.options["traced"]
            function = _Inlined(traced.operator, traced.parameters)
            operands = [value(source, rows) for source in tensor.sources.values()]
            named = zip(tensor.sources, operands, strict=True)
            packed.extend(x for n, x in named if n in traced.constants and isinstance(x, str))
        else:
            term, sources = _term_of(tensor) or (None, [])
            assert term
            function, operands = _Elementwise(term), [value(source, rows) for source in sources]
        return steps.setdefault((function, tuple(operands)), len(steps))

    value(result := members[0], None)
    main = (
        anchor
        if anchor and anchor.op == "operator"
        else next(m for m in members if m.op == "operator")
    )
    base = main.options["traced"].operator
    form = base.form if anchor is main else "contraction" if anchor else None
    operator = derived(base, "fused", _Fused(base, tuple(steps)), list(inputs.values()), form)
    (joined,) = (
        Call(operator, types=(result.type,)).nodes(list(inputs), [*dict.fromkeys(packed)]).values()
    )
    if joined.shape != result.shape or (anchor is main and _schedule(joined) != _schedule(main)):
        raise UnsupportedError("fusing would change its schedule")
    return joined


def _with_rows(tensor: Tensor, rows: Shape | None) -> Tensor:
    if rows is None:
        return tensor
    shared = prod(tensor.shape[:-1]) == 1
    return reshaped(tensor, (*(1 if shared else n for n in rows), tensor.shape[-1]))


def _schedule(node: Tensor) -> object:
    """What decides the stock schedule of an operator's node, and its instructions."""
    like = node.options["traced"].like
    if like is None or not like.operations:
        return like and like.driver
    return like.driver, like.constants, [spec.type for spec in like.inputs.values()]
