"""The rules for ATen's products with packed 4-bit weights, which torchao's int4 tensors call.

A weight is `(value - 8) * scale + offset`, with a scale and an offset for each group along K. The
values are taken out of PyTorch's layout when weights are bound, and stay 4 bits wide.
"""

import torch

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor, made
from tilewright.frontends.pytorch.rules import LAYERS, aten, require, rule
from tilewright.problems.dtypes import DType

PRODUCTS = (aten._weight_int4pack_mm_for_cpu.default, aten._weight_int4pack_mm.default)

_PANEL_COLUMNS = {"AVX512": 64, "AVX2": 32}
"""By PyTorch's own kernels for this CPU, in whose layout the weights are."""


@rule(LAYERS, PRODUCTS[0])
def _in_panels(g: Graph, x: Tensor, w: Tensor, group: int, factors: Tensor) -> Tensor:
    """A byte has a column from each half of a panel. In a narrower last panel, it has two that
    are neighbours."""
    capability = torch.backends.cpu.get_cpu_capability()
    require(capability in _PANEL_COLUMNS, f"the int4 layout of PyTorch's {capability} kernels")
    k, n, width = x.shape[1], w.shape[0], _PANEL_COLUMNS[capability]
    whole, parts = n - n % width, []
    if whole:
        panels = g.reshape(g.slice(w, 0, 0, whole), (-1, k, 1, width // 2))
        parts.append(g.permute(_nibbles(g, panels, 2, 2), (0, 2, 3, 1)))
    if whole < n:
        last = g.reshape(g.slice(w, 0, whole, n), (k, -1, 1))
        parts.append(g.permute(_nibbles(g, last, 2, 2), (1, 2, 0)))
    return _product(g, x, g.concat([g.reshape(part, (-1, k)) for part in parts], 0), group, factors)


@rule(LAYERS, PRODUCTS[1])
def _in_fragments(g: Graph, x: Tensor, w: Tensor, group: int, factors: Tensor) -> Tensor:
    """Four words hold 32 values of a column, as `mma.sync` wants them: nibble `4 * odd + i` of word
    `lane` is at `8 * i + 2 * lane + odd`."""
    require(w.type is DType.S32 and w.shape[2:3] == (32,), "this layout of int4 weights")
    tiles, steps, _, words = w.shape
    values = _nibbles(g, g.reshape(w, (tiles, steps, 8, 4, words, 1)), 5, 8)
    values = g.permute(values, (0, 2, 1, 4, 3, 5))
    values = g.permute(g.reshape(values, (-1, 4, 2, 4)), (0, 3, 1, 2))
    return _product(g, x, g.reshape(values, (8 * tiles, x.shape[1])), group, factors)


def _nibbles(g: Graph, words: Tensor, dim: int, count: int) -> Tensor:
    """From the lowest up, along a dimension of one element."""
    fields = (g.binary("mod", g.binary("floordiv", words, 16**i), 16) for i in range(count))
    return g.concat([g.cast(each, DType.U8) for each in fields], dim)


def _product(g: Graph, x: Tensor, values: Tensor, group: int, factors: Tensor) -> Tensor:
    """An offset multiplies the sum of its group of x, which is a far smaller product."""
    scales, offsets = (g.reshape(g.slice(factors, 2, i, i + 1), factors.shape[:2]) for i in (0, 1))
    signed = g.reshape(g.binary("mod", g.binary("add", values, 8), 16), (values.shape[0], -1, 2))
    low, high = (g.slice(signed, 2, i, i + 1) for i in (0, 1))
    pairs = g.binary("add", low, g.binary("mul", high, 16))
    narrow = made("bitcast", values.shape, DType.S4, {"src": pairs})
    weights = g.dequantize(g.permute(narrow, (1, 0)), scales, dtype=x.type)
    sums = g.reduce("sum", g.reshape(x, (x.shape[0], -1, group)), [2])
    shifts = g.matmul(g.reshape(sums, sums.shape[:2]), offsets)
    return g.binary("add", g.matmul(x, weights), shifts)
