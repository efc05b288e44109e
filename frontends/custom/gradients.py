"""An operator's gradient: a graph of derived operators, each with at most one product or scan."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from math import prod
from typing import Any

from tvm import te, tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    index,
    is_argument,
    is_reduction,
    map_reads,
    read,
    shape_of,
    substitute,
)
from tilewright.dsl.expr.adjoints import Adjoints
from tilewright.dsl.expr.canonical import canonical
from tilewright.dsl.expr.declaration import ordered
from tilewright.dsl.expr.operators import Trace, current
from tilewright.dsl.expr.recurrences import is_scan
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.patterns.embedded import is_product
from tilewright.dsl.patterns.scatter_sum import ScatterSum
from tilewright.frontends.custom.derived import derived
from tilewright.frontends.custom.nodes import Call
from tilewright.frontends.custom.operator import Operator
from tilewright.frontends.graph.builder import Graph
from tilewright.kernels.custom import traced
from tilewright.problems import Problem, parse, tags
from tilewright.problems.custom import Custom, blaming
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.sizes import generic, ranges_in

_WORTH_STORING = 8
"""How many times more terms than any argument has elements make a reduction worth keeping."""


def gradient(problem: Problem | str, wanted: Sequence[str] | None = None) -> Problem:
    """The gradient of an operator's problem by the `wanted` inputs, by default all its floats.

    It takes the problem's inputs, and `diff_dst` for each float output `dst`. It gives `diff_x` for
    each wanted `x`, in the type of that. It is a graph, so compile, tune and export it as one.
    """
    if not isinstance(problem := parse(problem), Custom):
        raise InputError(f"{problem} is built in; its gradients are problems such as --dir=BWD_D")
    floats = [name for name, spec in problem.inputs.items() if not spec.type.is_integer]
    wanted = floats if wanted is None else [wanted] if isinstance(wanted, str) else list(wanted)
    seeds = {n: spec for n, spec in problem.outputs.items() if not spec.type.is_integer}
    with blaming(problem.operator.function):
        if unknown := [name for name in wanted if name not in floats]:
            known = ", ".join(floats) or "none"
            raise InputError(f"{unknown[0]} has no gradient; the inputs of floats are: {known}")
        if not (wanted and seeds):
            lacking = "output" if wanted else "input"
            raise UnsupportedError(
                f"{problem.operator.name} has no gradient: no {lacking} is a float"
            )
        derivation = _Derivation(problem.operator, problem.parameters, tuple(wanted), tuple(seeds))
        pieces = _pieces(problem, derivation)

    graph, values = Graph(f"{problem.operator.name}_gradient"), {}
    for name, spec in {**problem.inputs, **{f"diff_{n}": s for n, s in seeds.items()}}.items():
        declare = (
            graph.constant if name in problem.constants and name not in wanted else graph.input
        )
        values[name] = declare(name, spec.shape, spec.type, tags.write(spec.order))
    arguments = list(values)
    for name, (stored, type) in pieces.items():
        tensors = [*arguments, *stored]
        operator = derived(problem.operator, "gradient", _Piece(derivation, name, stored), tensors)
        sources = [values[each] for each in tensors]
        (values[name],) = Call(operator, types=(type,)).nodes(sources, tensors).values()
    return graph.partition(**{f"diff_{name}": (values[f"diff_{name}"], "abx") for name in wanted})


@dataclass(frozen=True)
class _Derivation:
    operator: Operator
    options: tuple[tuple[str, float], ...]
    wanted: tuple[str, ...]
    seeded: tuple[str, ...]

    def traced(self, given: Mapping[str, Tensor]) -> tuple[dict[Tensor, str], Collection[Tensor]]:
        """The name of every tensor of the gradient, in order, and the operands of its products."""
        inputs = {name: given[name] for name in self.operator.tensors}
        # The proof cannot follow every inverted index through run-time sizes.
        current().proves_reads = not ranges_in(n for x in given.values() for n in shape_of(x))
        written = _plain_trace(inputs).run(self.operator.function, dict(self.options))
        outputs = canonical(written, _plain_trace(inputs))
        forward = ordered(outputs.values())
        seeds = {outputs[name]: given[f"diff_{name}"] for name in self.seeded}
        try:
            adjoints = Adjoints(forward, seeds, [inputs[name] for name in self.wanted])
        except UnsupportedError as reason:
            raise UnsupportedError(f"{self.operator.name} has no gradient: {reason}") from None
        for name in self.wanted:
            is_read = any(inputs[name] in list(each.op.input_tensors) for each in forward)
            if is_read and not adjoints.reaches(inputs[name]):
                raise UnsupportedError(
                    f"{self.operator.name} has no gradient by {name}, which it uses only to "
                    f"compare, round or index; leave {name} out, or detach it"
                )
        results = {adjoints.of(inputs[name]): f"diff_{name}" for name in self.wanted}
        names = {each: f"kept_{each.name.replace('.', '_')}" for each in ordered(results)}
        return names | results, set(adjoints.operands.values())


def _plain_trace(inputs: Mapping[str, Tensor]) -> Trace:
    """One within the current trace, in which intrinsics stand for their meaning."""
    trace = copy(current())
    trace.inputs, trace.names, trace.types = inputs, list(inputs), {}
    trace.plain, trace.keeps_nan = True, False
    return trace


@dataclass(frozen=True)
class _Piece:
    """One tensor of a gradient, given some others that are `stored`."""

    derivation: _Derivation
    name: str
    stored: tuple[str, ...]

    @property
    def __wrapped__(self) -> object:
        return self.derivation.operator.function

    def __call__(self, **given: Tensor) -> Tensor:
        names, _ = self.derivation.traced(given)
        new: dict[Tensor, Tensor] = {}
        made: dict[str, tuple[Tensor, ...]] = {}
        for tensor, name in names.items():
            values = made[tensor.op.name] = made.get(tensor.op.name) or _reading(tensor, new)
            new[tensor] = given[name] if name in self.stored else values[tensor.value_index]
        return next(new[tensor] for tensor, name in names.items() if name == self.name)


def _reading(tensor: Tensor, new: Mapping[Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Its definition, and that of any other values of its scan or fold, over other sources."""

    def bodies(*at: Expr) -> Any:
        axes = (axis.var for axis in tensor.op.axis)
        moved = substitute(tensor.op.body[0], dict(zip(axes, at, strict=True)))
        body = map_reads(moved, lambda source, at: read(new.get(source, source), *at))
        if not isinstance(body, tirx.Reduce):
            return body
        same: Any = body  # TVM wants the very same arrays in each.
        how, terms, over = same.combiner, same.source, same.axis
        return [
            tirx.Reduce(how, terms, over, same.condition, i, same.init) for i in range(len(terms))
        ]

    made: Any = te.compute(list(tensor.shape), lambda *at: bodies(*at), f"of_{tensor.op.name}")
    return made if isinstance(made, tuple) else (made,)


def _pieces(problem: Custom, derivation: _Derivation) -> dict[str, tuple[tuple[str, ...], DType]]:
    """For each tensor that has a kernel, in order: the others that it reads, and its type."""
    trace = traced(problem)[2]
    shapes = {f"diff_{name}": problem.outputs[name].shape for name in derivation.seeded}
    seeds = {n: te.placeholder([*map(index, shape)], "float32", n) for n, shape in shapes.items()}
    with trace.active():
        names, operands = derivation.traced({**trace.inputs, **seeds})
    specs = (*problem.inputs.values(), *problem.outputs.values())
    largest = max(generic(prod(spec.shape)) for spec in specs)
    heavy = [tensor for tensor in names if _is_heavy(tensor, largest)]
    types = {f"diff_{name}": problem.inputs[name].type for name in derivation.wanted}
    results = [tensor for tensor, name in names.items() if name in types]
    stored = {*heavy, *results, *(operand for operand in operands if operand in names)}
    for root in reversed([tensor for tensor in names if tensor in stored and tensor not in heavy]):
        # The last heavy tensor that only this kernel reads is computed in it.
        others = {source for other in stored - {root} for source in _sources(other, stored)}
        own = [tensor for tensor in heavy if tensor in _sources(root, stored) - others]
        stored.difference_update(own[-1:])
    narrow = problem.outputs[derivation.seeded[0]].type
    narrow = narrow if narrow.bits == 16 else DType.F32
    return {
        name: (
            tuple(other for each, other in names.items() if each in _sources(tensor, stored)),
            types.get(name) or (narrow if tensor in operands else DType.F32),
        )
        for tensor, name in names.items()
        if tensor in stored
    }


def _is_heavy(tensor: Tensor, largest: int) -> bool:
    if not is_reduction(tensor) or "float" not in str(tensor.dtype):
        return False
    terms = prod([*shape_of(tensor), *extents_of(tensor.op.body[0]).values()])
    is_special = is_scan(tensor) or is_product(tensor) or ScatterSum.of(tensor) is not None
    return is_special or generic(terms) > _WORTH_STORING * largest


def _sources(tensor: Tensor, stored: Collection[Tensor]) -> set[Tensor]:
    """The stored tensors that a kernel for this one reads."""
    seen, waiting = set(), list(tensor.op.input_tensors)
    while waiting:
        if not is_argument(source := waiting.pop()) and source not in seen:
            seen.add(source)
            waiting += [] if source in stored else list(source.op.input_tensors)
    return {source for source in seen if source in stored}
