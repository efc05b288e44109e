"""`quantize="int8"` and `"int4"`: a float model's layers and large tables, on integers."""

from collections.abc import Callable, Mapping, Sequence
from math import prod

import numpy as np

from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.quantized import as_int8, as_int8_groups, as_signed
from tilewright.frontends.graph.requantization import requantized
from tilewright.frontends.graph.rewriting import rewritten
from tilewright.frontends.graph.tensor import Tensor, ancestry, made, moved, ranked, reshaped
from tilewright.frontends.model.calibration import Observer, calibrated
from tilewright.frontends.model.rounding import GROUP, Array, to_int4, to_int8
from tilewright.problems import sizes, terms
from tilewright.problems.dtypes import DType

MODES = ("int8", "int4")
_FLOATS = (DType.F32, DType.BF16, DType.F16)
_FEWEST_CHANNELS, _FEWEST_TERMS = 16, 64
"""A layer that sums over fewer of both, as a depthwise convolution does, would gain no speed."""
_FEWEST_TOKENS = 512
"""So many queries and keys repay their quantization."""
_LONGEST_SUM = (2**31 - 1) // (255 * 128)
_LARGE_TABLE = 1 << 20


class Quantizer:
    """`weights` has the arrays of the graph's constants, and `constant` adds one.

    If it can `observe` activations, those of convolutions get fixed scales.
    """

    def __init__(
        self,
        mode: str,
        weights: Mapping[str, Array],
        constant: Callable[[str, Array], Tensor],
        observe: Observer | None,
    ) -> None:
        self._observe = observe
        self._mode, self._weights, self._constant = mode, weights, constant
        self._matrices: dict[Tensor, Tensor | None] = {}

    def __call__(self, g: Layers, results: Sequence[Tensor]) -> list[Tensor]:
        def rule(_: Tensor, x: Tensor) -> Tensor | None:
            if x.constant or x.type not in _FLOATS:
                return None
            if x.op == "matmul":
                return self._product(g, x)
            if x.op == "conv":
                return self._convolution(x)
            if x.op == "sdpa":
                return _attention(x)
            return self._lookup(g, x) if "limits" in x.options else None

        if self._observe:
            convolutions = (x for x in ancestry(results) if x.op == "conv" and not x.constant)
            layers = {
                x for x in convolutions if x.type is DType.F32 and self._filters(x) is not None
            }
            results = calibrated(g, results, layers, self._observe, self._constant)
            return requantized(g, rewritten(results, rule))
        # Layers that share an input then share its quantization too.
        return rewritten(rewritten(results, rule), lambda *_: None)

    def _product(self, g: Layers, x: Tensor) -> Tensor | None:
        if (wei := x.sources["wei"]) not in self._matrices:
            self._matrices[wei] = self._matrix(g, wei)
        if not (matrix := self._matrices[wei]):
            return None
        by_group = matrix.src.type.bits == 4
        src = as_int8_groups(x.src, GROUP) if by_group else as_int8(x.src, [-1])
        return made(x.op, x.shape, x.type, {"src": src, "wei": matrix}, **x.options)

    def _matrix(self, g: Layers, wei: Tensor) -> Tensor | None:
        *batch, k, n = wei.shape
        if (array := self._array(wei)) is None or prod(batch) != 1 or k < _FEWEST_CHANNELS:
            return None
        if not (narrow := self._takes_int4(k)) and k > _LONGEST_SUM:
            return None
        values, scales = (to_int4 if narrow else to_int8)(array.reshape(k, n).T)
        values = (values & 15).view(DType.S4.numpy) if narrow else values
        matrix = self._dequantized(wei, values, scales.T, lambda t: g.permute(t, (1, 0)))
        return moved(matrix, lambda t: ranked(t, len(wei.shape)))

    def _convolution(self, x: Tensor) -> Tensor | None:
        """Its weights get 8 bits in either mode. Uncalibrated, each image has its own scale."""
        wei, outputs, rank = x.sources["wei"], x.shape[1], len(x.shape)
        if (array := self._filters(x)) is None:
            return None
        values, scales = to_int8(array.reshape(outputs, -1))
        scales = scales.reshape(wei.shape[: 1 - rank] + (1,) * (rank - 1))
        filters = self._dequantized(wei, values.reshape(wei.shape), scales)
        is_fixed = x.src.op == "dequantize" and x.src.src.type.bits == 8
        src = x.src if is_fixed else as_int8(x.src, range(1, rank))
        return made(x.op, x.shape, x.type, {**x.sources, "src": src, "wei": filters}, **x.options)

    def _filters(self, x: Tensor) -> Array | None:
        """The weights of a convolution that is to be quantized."""
        channels, *kernel = x.sources["wei"].shape[1 - len(x.shape) :]
        length = channels * prod(kernel)
        if channels < _FEWEST_CHANNELS and (length < _FEWEST_TERMS or x.options["groups"] > 1):
            return None
        return self._array(x.sources["wei"]) if length <= _LONGEST_SUM else None

    def _lookup(self, g: Layers, x: Tensor) -> Tensor | None:
        """Whole rows of a large table. A byte of 4-bit values has one from each half of a row."""
        table, ids, *others = x.sources.values()
        if others or len(table.shape) != 2 or (array := self._array(table)) is None:
            return None
        by_row = x.options["term"].operands[1] == terms.index(len(x.shape) - 1)
        if not by_row or array.size < _LARGE_TABLE or ids.shape[-1] != 1:
            return None
        narrow, from_end = self._takes_int4(x.shape[-1]), x.options["limits"][0][0] < 0
        values, scales = (to_int4 if narrow else to_int8)(array)
        if narrow:
            low, high = np.split((values + 8).view(np.uint8), 2, 1)
            values = low | high << 4
        rows, factors = (
            g.index(self._stored(table, kind, each), [reshaped(ids, ids.shape[:-1])], from_end)
            for kind, each in (("values", values), ("scales", scales))
        )
        if narrow:
            halves = [g.binary(alg, rows, 16) for alg in ("mod", "floordiv")]
            rows = g.binary("sub", g.cast(g.concat(halves, -1), DType.F32), 8)
        factors = g.cast(reshaped(factors, (*factors.shape, 1)), DType.F32)
        groups = g.reshape(g.cast(rows, DType.F32), (*factors.shape[:-1], -1))
        return g.cast(reshaped(g.binary("mul", groups, factors), x.shape), x.type)

    def _takes_int4(self, length: int) -> bool:
        return self._mode == "int4" and length % GROUP == 0

    def _dequantized(
        self,
        wei: Tensor,
        values: Array,
        scales: Array,
        view: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> Tensor:
        src = view(self._stored(wei, "values", values))
        sources = {"src": src, "src_scales": self._stored(wei, "scales", scales)}
        return made("dequantize", src.shape, wei.type, sources)

    def _stored(self, original: Tensor, kind: str, array: Array) -> Tensor:
        name = next(x.options["name"] for x in ancestry([original]) if x.op == "input")
        return self._constant(f"{name}_{kind}", np.ascontiguousarray(array))

    def _array(self, x: Tensor) -> Array | None:
        """The values of float weights, or of a rearrangement of them."""
        if not x.constant or x.type not in _FLOATS:
            return None
        if x.op == "input":
            return self._weights[x.options["name"]]
        sources = [a for a in map(self._array, x.sources.values()) if a is not None]
        match x.op if len(sources) == len(x.sources) else "":
            case "reshape":
                return sources[0].reshape(x.shape)
            case "permute":
                return sources[0].transpose(x.options["order"])
            case "slice":
                start, axis = x.options["start"], x.options["axis"]
                return np.split(sources[0], [start, start + x.shape[axis]], axis)[1]
            case "concat":
                return np.concatenate(sources, x.options["axis"])
            case "cast":
                return sources[0]
        return None


def _attention(x: Tensor) -> Tensor | None:
    """Long sequences get their scores from s8. Small probabilities would not survive 8 bits."""
    query, key = x.sources["query"], x.sources["key"]
    is_short = min(map(sizes.least, (query.shape[2], key.shape[3]))) < _FEWEST_TOKENS
    if is_short or any(x.sources[n].type is not DType.F32 for n in ("query", "key", "value")):
        return None
    sources = {**x.sources, "query": as_signed(query, 3), "key": as_signed(key, 2)}
    return made(x.op, x.shape, x.type, sources, **x.options, integer_scores=True)
