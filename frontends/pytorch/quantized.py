"""The rules for ATen's products of integers, and telling which products have quantized weights."""

from collections.abc import Sequence

import torch

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.quantized import integers
from tilewright.frontends.graph.tensor import Tensor, made
from tilewright.frontends.pytorch.rules import FREE, LAYERS, aten, rule
from tilewright.problems.dtypes import DType

_WIDENING = (aten._to_copy.default, aten.sub.Tensor, aten.mul.Tensor)


@rule(LAYERS, aten._int_mm.default)
def _integer_product(g: Graph, x: Tensor, w: Tensor) -> Tensor:
    y = g.matmul(integers(x, None), integers(w, None))
    return made(y.op, y.shape, DType.S32, y.sources, **y.options)


@rule(LAYERS, aten._weight_int8pack_mm.default)
def _int8_weights(g: Graph, x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return g.linear(x, g.dequantize(w, g.reshape(scales, (-1, 1)), dtype=x.type))


def widenings(nodes: Sequence[torch.fx.Node]) -> set[torch.fx.Node]:
    """Those that make floats of int8 weights. They belong in the region of the layer that reads
    them, which then reads the integers."""
    of_arguments, found = set[torch.fx.Node](), set[torch.fx.Node]()
    for node in nodes:
        sources = {each for each in node.all_input_nodes if each.op != "placeholder"}
        if (node.target in FREE or node.target in _WIDENING) and sources <= of_arguments:
            of_arguments.add(node)
            found |= {node} if is_quantized(node) else set()
    return found


def is_quantized(weights: torch.fx.Node) -> bool:
    """Whether they are made from a matrix of int8, with no layer on the way."""
    seen, waiting = set(), [weights]
    while waiting:
        if (node := waiting.pop()) not in seen and node.target not in LAYERS:
            seen.add(node)
            waiting += node.all_input_nodes
    given = (node.meta.get("val") for node in seen if node.op == "placeholder")
    return any(getattr(x, "dtype", None) == torch.int8 and x.ndim > 1 for x in given)
