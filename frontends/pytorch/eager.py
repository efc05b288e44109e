"""Running a user's operator, or its gradient, on PyTorch tensors of whatever shapes come.

As with `torch.compile`, the first shapes get a kernel of their own. A dimension that then changes
becomes a run-time size, if the expression allows that.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from tilewright.compiler import compile
from tilewright.frontends.custom.derived import with_constants
from tilewright.frontends.custom.gradients import gradient
from tilewright.frontends.custom.nodes import Call
from tilewright.frontends.custom.operator import Operator
from tilewright.frontends.custom.widening import widened
from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import stored_type
from tilewright.frontends.pytorch.options import BackendOptions
from tilewright.frontends.pytorch.packing import PackedWeights, Packing
from tilewright.frontends.pytorch.support import Tensors, is_dense, tag_of
from tilewright.problems import sizes, tags
from tilewright.problems.errors import InputError
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.runtime.portable.kernel import Kernel

_MOST_ROUTES = 512
_HIGHS = (1 << 16, 1 << 24, 1 << 30)


@dataclass(eq=False)
class _Built:
    network: Problem
    options: BackendOptions
    device: torch.device

    @cached_property
    def kernel(self) -> Kernel:
        options, db = self.options, self.options.db
        target, threads = options.where(self.device)
        if options.tune:
            from tilewright.tuner.tune import tune

            db = db or "tuning.db"
            tune(self.network, db, time=options.tune, target=target, threads=threads)
        return compile(self.network, db, target, threads)

    def serves(self, shapes: Sequence[Shape]) -> bool:
        specs = zip(self.network.inputs.values(), shapes, strict=True)
        dims = [pair for spec, shape in specs for pair in zip(spec.shape, shape, strict=True)]
        ranges = self.network.ranges
        found = {
            name: n for size, n in dims for name, r in ranges.items() if size == sizes.named(r)
        }
        within = all(ranges[name].low <= n <= ranges[name].high for name, n in found.items())
        return within and all(sizes.evaluated(size, found) == n for size, n in dims)


@dataclass
class _Family:
    """Calls that differ only in their sizes. It has the `shapes` that needed a new kernel."""

    shapes: list[Sequence[Shape]] = field(default_factory=list)
    built: list[_Built] = field(default_factory=list)


class Eager:
    def __init__(self, operator: Operator, options: BackendOptions) -> None:
        self._operator, self._options = operator, options
        self._packed = PackedWeights(options.freeze)
        self._routes: dict[Hashable, _Built] = {}
        self._families: dict[Hashable, _Family] = {}

    def run(self, call: Call, tensors: Tensors, wanted: tuple[str, ...] = ()) -> Tensors:
        """The outputs or, after the inputs and the outputs' gradients, the `wanted` gradients."""
        operator, device = self._operator, tensors[0].device
        if device.type not in ("cpu", "cuda") or any(x.device != device for x in tensors):
            raise InputError(
                f"the tensors of {operator.name} must all be on one CPU or CUDA device"
            )
        tensors = [x.detach() if is_dense(x) else x.detach().contiguous() for x in tensors]
        inputs = dict(zip(operator.tensors, tensors, strict=False))
        weights = {name: inputs[name] for name in operator.constants if name not in wanted}
        may_pack = weights and (device.type == "cpu" or self._options.freeze)
        if may_pack and (copies := self._packed.copies([*weights.values()])):
            built = self._built(call, tensors, wanted, tuple(weights))

            def bind(values: Tensors) -> Kernel:
                return built.kernel.bind(**dict(zip(weights, values, strict=True)))

            packing = Packing(built, bool(built.network.ranges))
            if bound := copies.get(packing, [*weights.values()], bind):
                return _called(bound, built.network, tensors)
        built = self._built(call, tensors, wanted, ())
        return _called(built.kernel, built.network, tensors)

    def _built(
        self, call: Call, tensors: Tensors, wanted: tuple[str, ...], packed: tuple[str, ...]
    ) -> _Built:
        device = tensors[0].device
        kind = call.options, wanted, packed, device, self._options.where(device)
        if built := self._routes.get(
            key := (kind, *((x.shape, x.stride(), x.dtype) for x in tensors))
        ):
            return built
        forms = tuple((x.dtype, tag_of(x)) for x in tensors[: len(self._operator.tensors)])
        family = self._families.setdefault((kind, forms), _Family())
        shapes = [tuple(x.shape) for x in tensors]
        if not (
            built := next((each for each in reversed(family.built) if each.serves(shapes)), None)
        ):
            call = replace(call, operator=with_constants(call.operator, packed))
            network = _network(call, tensors, [*family.shapes, shapes], wanted)
            family.built.append(built := _Built(network, self._options, device))
            family.shapes.append(shapes)
        self._routes = self._routes if len(self._routes) < _MOST_ROUTES else {}
        self._routes[key] = built
        return built


def _network(
    call: Call, tensors: Tensors, history: Sequence[Sequence[Shape]], wanted: tuple[str, ...]
) -> Problem:
    """Dimensions whose values have gone alike in all the calls so far share a size."""
    operator = call.operator
    inputs = dict(zip(operator.tensors, tensors, strict=False))
    if not all(x.ndim and x.numel() for x in inputs.values()):
        raise InputError(f"each tensor of {operator.name} must have a dimension, and elements")
    dims = [[*zip(*shapes, strict=True)] for shapes in zip(*history, strict=True)][: len(inputs)]
    keys = [key for each in dims for key in each]
    varying = [key for key in keys if len(set(key)) > 1]
    high = next((n for n in _HIGHS if all(max(key) <= n for key in varying)), 0)
    types = [stored_type(x.dtype) for x in inputs.values()]
    problem, _ = widened(call, dims, types, {key: key[-1] for key in keys}, varying, high)
    layouts = {name: tag_of(x) for name, x in inputs.items()}
    if wanted:
        specs = problem.inputs.items()
        laid = {n: TensorSpec(s.shape, s.type, tags.layout(layouts[n], s.shape)) for n, s in specs}
        return gradient(call.problem(laid), wanted)
    graph, sources = Graph(operator.name), []
    for name, spec in problem.inputs.items():
        declare = graph.constant if name in problem.constants else graph.input
        sources.append(declare(name, spec.shape, spec.type, layouts[name]))
    results = call.nodes(sources, problem.constants)
    return graph.partition(**{name: (node, "abx") for name, node in results.items()})


def _called(kernel: Kernel, network: Problem, tensors: Tensors) -> Tensors:
    given = zip(network.inputs, tensors, strict=True)
    results = kernel(**{name: x for name, x in given if name not in network.constants})
    return list(results) if isinstance(results, tuple) else [results]
