"""What the back end would make of a model, found without building any kernel."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

import torch

from tilewright.deploy.database.records import FilePath
from tilewright.deploy.files import write_whole
from tilewright.deploy.layers import Layers, layers_of
from tilewright.frontends.pytorch.backend import traced
from tilewright.frontends.pytorch.flex import flex_attention
from tilewright.frontends.pytorch.isolation import compiled_apart
from tilewright.frontends.pytorch.options import BackendOptions
from tilewright.frontends.pytorch.plans import Plan, planned
from tilewright.frontends.pytorch.quantized import is_quantized
from tilewright.frontends.pytorch.regions import Region
from tilewright.frontends.pytorch.support import Forward, Support, Tensors
from tilewright.frontends.pytorch.symbols import Binding, hint
from tilewright.frontends.pytorch.translate import ATTENTIONS, Node, aten
from tilewright.frontends.pytorch.unfused import UNFUSED
from tilewright.frontends.pytorch.weights import watch
from tilewright.problems.errors import InputError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import evaluated, greatest, least
from tilewright.targets import host

_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default}
_PRODUCTS |= {aten._int_mm.default}
_PACKED = (aten._weight_int8pack_mm, aten._weight_int4pack_mm, aten._weight_int4pack_mm_for_cpu)


@dataclass
class Report:
    """`workload` counts the calls of each problem, and `left` what stays with PyTorch, by name and
    reason. `operations` and `left_operations` are the multiplies and adds of our products and its.
    `sizes` has the range of each symbolic size, and `fixed` the reasons for which regions with such
    sizes are still built for each shape. `layers` has the instructions of each layer, and `widened`
    counts those of our operations whose quantized weights are first made floats.
    """

    workload: Counter[Problem] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)
    left_operations: int = 0
    operations: int = 0
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    fixed: Counter[str] = field(default_factory=Counter)
    layers: Layers = field(default_factory=Layers)
    widened: int = 0

    @property
    def share(self) -> float:
        """How much of the arithmetic of matmul, convolution and attention runs in our kernels."""
        return (self.operations - self.widened) / max(1, self.operations + self.left_operations)

    def save(self, path: FilePath) -> None:
        """Write the workload as a file that the command line reads."""
        write_whole(Path(path), (f"{problem}\n" for problem in self.workload.elements()))

    def __str__(self) -> str:
        calls, kinds = self.workload.total(), len(self.workload)
        lines = [f"{calls} calls of {kinds} kernels do {self.share:.1%} of the arithmetic."]
        lines += [f"{name} is symbolic, from {a} to {b}." for name, (a, b) in self.sizes.items()]
        lines += [
            f"{n:4} x a region is built for each shape: {why}" for why, n in self.fixed.items()
        ]
        lines += [f"{n:4} x {op} stays with PyTorch: {why}" for (op, why), n in self.left.items()]
        lines += ["Some quantized weights are widened to floats first."] * bool(self.widened)
        return "\n".join([*lines, *map(str, self.layers)])


def explain(
    model: Callable[..., object],
    /,
    *args: object,
    options: Mapping[str, object] | None = None,
    dynamic: bool = False,
    **kwargs: object,
) -> Report:
    """Run the model once on these arguments, for inference, and report on its operations.

    `options` and `dynamic` are those of `torch.compile`.
    """
    report, chosen = Report(), BackendOptions.of(options)
    calls: dict[torch.device, Counter[Problem]] = defaultdict(Counter)

    def leave(node: Node, reason: str) -> None:
        if (is_flex := node.target is flex_attention) or isinstance(
            node.target, torch._ops.OpOverload
        ):
            report.left["flex_attention" if is_flex else str(node.target), reason] += 1
            report.left_operations += _operations(node)

    def inspect(support: Support) -> None:
        for node, reason in support.reasons.items():
            leave(node, reason)

    def runner(region: Region) -> Forward:
        def run(constants: Tensors, inputs: Tensors) -> Tensors:
            if region.device.type == "cpu":  # A mistake in the options is no refusal.
                host.resolve(*chosen.where(region.device))
            try:
                plan = planned(region, chosen, constants, inputs, packs=True)
                weights = [constants[i] for i in plan.weights.values()]
                if not (chosen.freeze or (region.device.type == "cpu" and watch(weights))):
                    plan = planned(region, chosen, constants, inputs, packs=False)
            except InputError as error:
                for node in region.operations:
                    leave(node, str(error))
            else:
                report.workload.update(plan.network.kernels)
                calls[region.device].update(plan.network.kernels)
                report.operations += _operations_of(plan, values := region.values(inputs))
                products = (node for node in region.nodes if node.target in _PRODUCTS)
                quantized = sum(_operations(n) for n in products if is_quantized(n.args[-1]))
                report.widened += max(0, quantized - _operations_of(plan, values, integer=True))
                report.fixed.update([plan.reason] * bool(plan.reason))
                for symbol, size in (plan.binding or {}).items():
                    given = region.inputs[region.symbols[symbol]].meta["val"]
                    source = given.node.shape_env.var_to_sources[symbol][0].name
                    report.sizes[source] = least(size), greatest(size)
            return region.eagerly(constants, inputs)

        return run

    def backend(module: torch.fx.GraphModule, examples: Tensors) -> object:
        return traced(module, examples, replace(chosen, replay=False), runner, inspect)

    with torch.no_grad(), compiled_apart(model, backend, dynamic) as compiled:
        compiled(*args, **kwargs)
    for device, kernels in calls.items():
        db = chosen.db if chosen.db and Path(chosen.db).exists() else None
        report.layers += layers_of(kernels, db, *chosen.where(device))
    return report


def _operations_of(plan: Plan, values: Binding, integer: bool = False) -> int:
    """All, or those of the layers that read `integer` weights."""
    calls = [step for step in plan.network.steps if not step.constant]
    if integer:
        calls = [s for s in calls if (wei := s.problem.inputs.get("wei")) and wei.type.is_integer]
    total = sum(evaluated(step.problem.operations, dict(step.sizes)) for step in calls)
    return evaluated(total, plan.sizes_at(values) or {})


def _operations(node: Node) -> int:
    def shape(of: Node) -> list[int]:
        return [hint(size) or 0 for size in of.meta["val"].shape]

    if node.target in _PRODUCTS:
        return 2 * prod(shape(node)) * shape(node.args[-1])[-2]
    if getattr(node.target, "overloadpacket", None) in _PACKED:
        return 2 * prod(shape(node)) * shape(node.args[0])[-1]
    if node.target == aten.convolution.default:
        transposed = node.args[6]
        return 2 * prod(shape(node.args[0] if transposed else node)) * prod(shape(node.args[1])[1:])
    if node.target in (*ATTENTIONS, UNFUSED, flex_attention):
        query, key, value = map(shape, node.args[:3])
        return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    return 0
