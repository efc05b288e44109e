"""From tensors to steps. Each kernel reads what the last one wrote in the layout that it has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.frontends.graph import texts
from tilewright.frontends.graph.fusion import Fused, Group, groups
from tilewright.frontends.graph.memory import Allocation, place
from tilewright.frontends.graph.programs import is_copy
from tilewright.frontends.graph.tensor import VIEWS, Tensor, ancestry
from tilewright.problems import parse, tags
from tilewright.problems.errors import InputError
from tilewright.problems.network import Network, Step
from tilewright.problems.places import At
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import greatest, least, ranges_in
from tilewright.problems.tensor import Layout, Shape, TensorSpec
from tilewright.problems.values import dims_text, size_option

Adapt = Callable[[Group, Problem], Problem]


@dataclass(frozen=True)
class _Stored:
    """A tensor, `offset` bytes into a buffer."""

    buffer: Allocation
    spec: TensorSpec
    offset: int = 0


def partition(
    name: str,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, tuple[Tensor, TensorSpec | None]],
    stored: Sequence[Tensor] = (),
    adapt: Adapt = lambda _, problem: problem,
) -> Network:
    """No fusion reaches across the `stored` tensors, and `adapt` may edit each problem."""
    steps, wanted_specs = _Steps(inputs, adapt), dict(outputs.values())
    for group in groups([*(tensor for tensor, _ in outputs.values()), *stored]):
        if isinstance(group, Fused):
            steps.add_fused(group, wanted_specs.get(group.result))
        else:
            steps.add(group)
    results = tuple((key, steps.deliver(key, *wanted)) for key, wanted in outputs.items())
    shared, kept = place(steps.buffers)
    placed = (
        Step(problem, tuple((n, s.buffer.at + s.offset) for n, s in where.items()), constant)
        for problem, where, constant in steps.calls
    )
    arguments = tuple((key, tensor.options["spec"]) for key, tensor in inputs.items())
    constants = tuple(key for key, tensor in inputs.items() if tensor.constant)
    limits = tuple(_limits(wanted_specs).items())
    network = Network(name, arguments, results, constants, tuple(placed), shared, kept, limits)
    network.check_ranges()
    return network


def _limits(results: Iterable[Tensor]) -> dict[str, tuple[int, int]]:
    """The values that are right for each input, all of whose elements index a table."""
    found: dict[str, tuple[int, int]] = {}
    for lookup in (t for t in ancestry(results) if "limits" in t.options):
        _, *indices = lookup.sources.values()
        for ids, (low, high) in zip(indices, lookup.options["limits"], strict=True):
            while ids.op in ("reshape", "permute") or is_copy(ids):
                ids = ids.src
            if ids.op == "input" and ids.type.is_integer:
                before = found.get(name := ids.options["name"], ids.type.limits)
                found[name] = max(before[0], least(low)), min(before[1], greatest(high))
    return found


class _Steps:
    def __init__(self, inputs: Mapping[str, Tensor], adapt: Adapt) -> None:
        self._adapt = adapt
        self.calls: list[tuple[Problem, dict[str, _Stored], bool]] = []
        self.buffers: list[Allocation] = []
        self._copies: dict[tuple[_Stored, TensorSpec], _Stored] = {}
        self._outputs: dict[tuple[_Stored, str], _Stored] = {}
        self._stored = {
            tensor: _Stored(Allocation(0, tensor.constant, At(name)), tensor.options["spec"])
            for name, tensor in inputs.items()
        }

    def add(self, group: Group) -> None:
        head = group.head
        if head.op == "input":
            if head not in self._stored:
                raise InputError(f"{head} is an input of another graph")
        elif head.op == "output":
            self._stored[head] = self._outputs[self._stored[head.src], head.options["output"]]
        elif head.op in VIEWS:
            self._stored[head] = self._view(head, self._stored[head.src])
        elif head.op == "bitcast":
            dense = self._as(
                self._stored[head.src], TensorSpec.plain(head.src.shape, head.src.type)
            )
            self._stored[head] = replace(dense, spec=TensorSpec.plain(head.shape, head.type))
        elif head.op == "append":
            self._stored[head] = self._append(head)
        else:
            given = {name: self._stored[tensor] for name, tensor in group.operands().items()}
            specs = {name: stored.spec for name, stored in given.items()}
            if head.op == "operator":
                problem = head.options["call"].problem(specs)
            else:
                problem = self._adapt(group, texts.problem_for(group, specs))
            given = {name: self._as(s, problem.inputs[name]) for name, s in given.items()}
            self._stored[group.result] = self._call(problem, given, group.result.constant)

    def add_fused(self, fused: Fused, wanted: TensorSpec | None) -> None:
        """A primitive of oneDNN's serves where it is all that is fused, and needs no copy."""
        given = {name: self._stored[tensor] for name, tensor in fused.operands().items()}
        specs = [stored.spec for stored in given.values()]
        if fused.plain and (fused.is_long or not any(map(texts.has_gaps, specs))):
            self.add(fused.plain)
        else:
            problem = texts.pointwise(fused, specs, wanted)
            self._stored[fused.result] = self._call(problem, given, fused.result.constant)

    def deliver(self, name: str, tensor: Tensor, wanted: TensorSpec | None) -> TensorSpec:
        """Have an output's kernel write into the argument, or else copy it there."""
        stored = self._stored[tensor]
        spec = wanted or replace(stored.spec, layout=tags.like(stored.spec, tensor.shape))
        buffer = stored.buffer
        whole = buffer in self.buffers and buffer.size == spec.nbytes and not buffer.constant
        if not (whole and _lie_alike(stored.spec, spec)):
            buffer = self._copy(stored, spec, False).buffer
        self.buffers.remove(buffer)
        buffer.at = At(name)
        return spec

    def _append(self, grown: Tensor) -> _Stored:
        """The start of a cache, once the last of its elements along an axis are written."""
        new, cache = (self._stored[tensor] for tensor in grown.sources.values())
        axis, layout = grown.options["axis"], cache.spec.layout
        start = (grown.shape[axis] - new.spec.shape[axis]) * layout.strides[axis]
        shape, strides = new.spec.shape, new.spec.layout.strides
        end = _Stored(
            cache.buffer, TensorSpec(shape, grown.type, layout), start * grown.type.bits // 8
        )
        problem = parse(
            f"reorder --sdt={grown.type} --ddt={grown.type} {size_option(shape, strides)} "
            f"--strides={dims_text(strides, layout.strides)} {dims_text(shape)}"
        )
        new.buffer.steps.append(len(self.calls))
        self.calls.append((problem, {"src": new, "dst": end}, False))
        return _Stored(cache.buffer, TensorSpec(grown.shape, grown.type, layout))

    def _call(self, problem: Problem, given: dict[str, _Stored], constant: bool) -> _Stored:
        for name, spec in problem.outputs.items():
            self.buffers.append(Allocation(spec.nbytes, constant))
            given = given | {name: _Stored(self.buffers[-1], spec)}
        first = given[next(iter(problem.outputs)) if problem.driver == "custom" else "dst"]
        self._outputs |= {(first, name): given[name] for name in problem.outputs}
        for stored in given.values():
            stored.buffer.steps.append(len(self.calls))
        self.calls.append((problem, given, constant))
        return first

    def _copy(self, stored: _Stored, spec: TensorSpec, constant: bool) -> _Stored:
        problem = texts.copy(stored.spec, spec)
        return self._call(problem, dict.fromkeys(problem.inputs, stored), constant)

    def _as(self, stored: _Stored, spec: TensorSpec) -> _Stored:
        """The tensor in a dense layout: itself if it lies that way, or else a copy."""
        if _lie_alike(stored.spec, spec):
            return stored
        if (stored, spec) not in self._copies:
            constant = stored.buffer.constant and not ranges_in([*spec.shape, stored.offset])
            self._copies[stored, spec] = self._copy(stored, spec, constant)
        return self._copies[stored, spec]

    def _view(self, view: Tensor, source: _Stored) -> _Stored:
        strides: Shape | None
        strides, offset = source.spec.layout.strides, source.offset
        if view.op == "permute":
            strides = tuple(strides[dim] for dim in view.options["order"])
        elif view.op == "slice":
            offset += view.options["start"] * strides[view.options["axis"]] * view.type.bits // 8
        elif (strides := _regrouped(source.spec, view.shape)) is None:
            plain = TensorSpec.plain(source.spec.shape, view.type)
            return self._view(view, self._as(source, plain))
        return _Stored(source.buffer, TensorSpec(view.shape, view.type, Layout(strides)), offset)


def _regrouped(spec: TensorSpec, shape: Shape) -> Shape | None:
    """The strides with which the same memory has another shape, if there are any."""
    runs: list[tuple[int, int]] = []  # Innermost first, each as its length and its stride.
    for size, stride in zip(spec.shape[::-1], spec.layout.strides[::-1], strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    strides, taken, (length, step) = [], 1, runs.pop(0) if runs else (1, 1)
    for size in reversed(shape):
        if taken == length and size != 1 and runs:
            taken, (length, step) = 1, runs.pop(0)
        strides.append(step * taken)
        taken *= size
    return None if runs else tuple(reversed(strides))


def _lie_alike(a: TensorSpec, b: TensorSpec) -> bool:
    steps = zip(a.shape, a.layout.strides, b.layout.strides, strict=True)
    return all(size == 1 or first == second for size, first, second in steps)
