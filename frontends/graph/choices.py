"""The choices in partitioning a graph that tuning may make otherwise, as knobs of its network.

Layers that are the same kernel share their knobs, which have its position among the `kernels`:

`fuse_3`     how many of the operations after the layer stay its post-ops
`layout_3`   how its result lies: as `usual`, `transposed` (channels or columns outermost), or with
             `padded` rows, so that they do not all fall in one set of the cache
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from tilewright.frontends.graph.fusion import Group
from tilewright.frontends.graph.partition import partition
from tilewright.frontends.graph.tensor import Tensor
from tilewright.problems import parse
from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.network import Arrangements, Network
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Layout, TensorSpec

_LINE, _ALIASED = 64, 1024
"""In bytes. Rows that are a multiple of the latter apart use four sets of L1 at most."""


def with_choices(
    name: str, inputs: Mapping[str, Tensor], outputs: Mapping[str, tuple[Tensor, TensorSpec | None]]
) -> Network:
    """As `partition`. One of fixed sizes can also be arranged in other ways."""
    layers: list[tuple[Group, Problem]] = []

    def noted(group: Group, problem: Problem) -> Problem:
        if group.head.op in ("conv", "matmul") and not group.result.constant:
            layers.append((group, problem))
        return problem

    usual = partition(name, inputs, outputs, adapt=noted)
    if usual.ranges:
        return usual
    results = {key: (tensor, usual.outputs[key]) for key, (tensor, _) in outputs.items()}
    return replace(usual, arrangements=_Partitions(usual, dict(inputs), results, layers))


class _Partitions(Arrangements):
    def __init__(
        self,
        usual: Network,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, tuple[Tensor, TensorSpec]],
        layers: list[tuple[Group, Problem]],
    ) -> None:
        super().__init__(usual.steps)
        self._usual, self._inputs, self._outputs = usual, inputs, outputs
        positions = {kernel: i for i, kernel in enumerate(usual.kernels)}
        self._layers = [(positions[p], group, p) for group, p in layers if p in positions]

    @cached_property
    def knobs(self) -> dict[str, tuple[int | str, ...]]:
        found: dict[str, tuple[int | str, ...]] = {}
        for position, group, problem in self._layers:
            # Only a result in f32 is the same whether it is stored or not.
            chain, count = (group.head, *group.tail), len(group.tail)
            cuts = [n for n in (count - 1, 0) if 0 <= n < count and chain[n].type is DType.F32]
            found.setdefault(f"fuse_{position}", tuple(dict.fromkeys((count, *cuts))))
            found[f"layout_{position}"] = "usual", *_layouts(problem)
        return {name: values for name, values in found.items() if values[1:]}

    def arranged(self, choices: Mapping[str, int | str]) -> Network:
        stored, layouts = [], {}
        for position, group, _ in self._layers:
            kept = int(choices.get(f"fuse_{position}", len(group.tail)))
            cut = (group.head, *group.tail)[kept:-1][:1]
            stored += [tensor for tensor in cut if tensor.type is DType.F32]
            layouts[group.head] = choices.get(f"layout_{position}")

        def adapt(group: Group, problem: Problem) -> Problem:
            if (name := layouts.get(group.head)) and (layout := _layouts(problem).get(str(name))):
                assert isinstance(problem, ContractionProblem)
                return parse(replace(problem, dst=replace(problem.dst, layout=layout)).text)
            return problem

        return partition(self._usual.label, self._inputs, self._outputs, stored, adapt)


def _layouts(layer: Problem) -> dict[str, Layout]:
    dst = layer.outputs["dst"]
    shape, rank, size = dst.shape, len(dst.shape), dst.type.bits // 8
    if layer.driver == "conv":
        other = Layout.dense(shape, tuple(range(rank)))
        return {"transposed": other} if 1 not in (shape[1], max(shape[2:])) else {}
    if 1 in shape[-2:] or not size:
        return {}
    found = {"transposed": Layout.dense(shape, (*range(rank - 2), rank - 1, rank - 2))}
    if shape[-1] * size % _ALIASED == 0:
        wider = TensorSpec.plain((*shape[:-1], shape[-1] + _LINE // size), dst.type)
        found = {"padded": wider.layout, **found}
    return found
