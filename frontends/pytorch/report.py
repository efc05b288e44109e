"""What the back end would make of a model, found without building any kernel."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import torch

from tilewright.deploy.database.records import FilePath
from tilewright.deploy.files import write_whole
from tilewright.frontends.pytorch.backend import traced
from tilewright.frontends.pytorch.isolation import compiled_apart
from tilewright.frontends.pytorch.options import BackendOptions
from tilewright.frontends.pytorch.regions import Region
from tilewright.frontends.pytorch.support import Forward, Support, Tensors, hint
from tilewright.frontends.pytorch.translate import ATTENTIONS, Node, aten
from tilewright.frontends.pytorch.weights import watch
from tilewright.problems.errors import InputError
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.schedules.registry import default_config, for_target
from tilewright.targets import host
from tilewright.targets.backend import backend_of

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


@dataclass
class Report:
    """`workload` counts the calls of each problem, and `left` what stays with PyTorch, by name and
    reason. `left_operations` are the multiplies and adds of its products.
    """

    workload: Counter[Problem] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)
    left_operations: int = 0

    @property
    def share(self) -> float:
        """How much of the arithmetic of matmul, convolution and attention runs in our kernels."""
        ours = sum(problem.operations * count for problem, count in self.workload.items())
        return ours / max(1, ours + self.left_operations)

    def save(self, path: FilePath) -> None:
        """Write the workload as a file that the command line reads."""
        write_whole(Path(path), (f"{problem}\n" for problem in self.workload.elements()))

    def __str__(self) -> str:
        calls, kinds = self.workload.total(), len(self.workload)
        lines = [f"{calls} calls of {kinds} kernels do {self.share:.1%} of the arithmetic."]
        lines += [f"{n:4} x {op} stays with PyTorch: {why}" for (op, why), n in self.left.items()]
        return "\n".join(lines)


def explain(
    model: Callable[..., object],
    /,
    *args: object,
    options: Mapping[str, object] | None = None,
    **kwargs: object,
) -> Report:
    """Run the model once on these arguments, for inference, and report on its operations."""
    report, chosen = Report(), BackendOptions.of(options)

    def leave(node: Node, reason: str) -> None:
        if isinstance(node.target, torch._ops.OpOverload):
            report.left[str(node.target), reason] += 1
            report.left_operations += _operations(node)

    def inspect(support: Support) -> None:
        for node, reason in support.reasons.items():
            leave(node, reason)

    def runner(region: Region) -> Forward:
        def run(constants: Tensors, inputs: Tensors) -> Tensors:
            target, threads = chosen.where(region.device)
            machine = None if backend_of(target).on_device else host.resolve(target, threads)
            try:
                machine = machine or host.resolve(target)
                packs = chosen.freeze or watch(constants) is not None
                network = region.problem(constants, inputs, chosen.winograd, packs)
                default_config(for_target(network, target), machine)  # It finds the schedules.
            except InputError as error:
                for node in region.operations:
                    leave(node, str(error))
            else:
                assert isinstance(network, Network)
                report.workload.update(network.kernels)
            return region.eagerly(constants, inputs)

        return run

    def backend(module: torch.fx.GraphModule, examples: Tensors) -> object:
        return traced(module, examples, runner, inspect)

    with torch.no_grad(), compiled_apart(model, backend) as compiled:
        compiled(*args, **kwargs)
    return report


def _operations(node: Node) -> int:
    def shape(of: Node) -> list[int]:
        return [hint(size) or 0 for size in of.meta["val"].shape]

    if node.target in _PRODUCTS:
        return 2 * prod(shape(node)) * shape(node.args[-1])[-2]
    if node.target == aten.convolution.default:
        transposed = node.args[6]
        return 2 * prod(shape(node.args[0] if transposed else node)) * prod(shape(node.args[1])[1:])
    if node.target in ATTENTIONS:
        query, key, value = map(shape, node.args[:3])
        return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    return 0
