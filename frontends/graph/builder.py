"""The graph interface: primitives joined by tensors, with shapes as in PyTorch."""

import keyword
import re
from collections.abc import Callable, Collection, Sequence
from math import prod

from tilewright.frontends.graph.partition import partition
from tilewright.frontends.graph.tensor import (
    Tensor,
    made,
    pointwise,
    promoted,
    ranked,
    regroups_rows,
    reshaped,
    stored_as,
)
from tilewright.problems import descriptors, post_ops, sizes, tags, values
from tilewright.problems.drivers.window import WindowShape, extent
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.problems.typed import Sizes, per_axis, shape_from, type_from

Padding = int | Sequence[int | tuple[int, int]]

_RESERVED = ("packed", "rows", "stream", "status", "self")


class Graph:
    """Declare inputs and constants, join them by operations, and `partition` the result.

    With `winograd`, f32 convolutions use that algorithm where it is faster, with its wider error.
    `tf32` names the layers, of `conv` and `matmul`, that may round f32 operands to tf32.
    """

    def __init__(
        self, name: str = "model", *, winograd: bool = False, tf32: Collection[str] = ()
    ) -> None:
        self._tf32 = {values.word(str(layer), ("conv", "matmul")) for layer in tf32}
        self.name, self._conv_alg = _checked_name(name), "auto" if winograd else "direct"
        self._inputs: dict[str, Tensor] = {}

    def input(
        self, name: str, shape: Sequence[int], dtype: object = "f32", tag: str = "abx"
    ) -> Tensor:
        """An argument of each call, laid out as a format tag says: `axb` is channels-last."""
        return self._argument(name, shape, dtype, tag, constant=False)

    def constant(
        self, name: str, shape: Sequence[int], dtype: object = "f32", tag: str = "abx"
    ) -> Tensor:
        """An argument to `bind`. What depends on constants alone is then computed once."""
        return self._argument(name, shape, dtype, tag, constant=True)

    def partition(self, **outputs: Tensor | tuple[Tensor, str]) -> Problem:
        """The problem with these outputs, each in the layout that arises or in that of a tag."""
        if not outputs:
            raise InputError("name at least one output, as in graph.partition(dst=tensor)")
        wanted = {}
        for name, given in outputs.items():
            if _checked_name(name) in self._inputs:
                raise InputError(f"{name} is already the name of an input")
            tensor, tag = given if isinstance(given, tuple) else (given, None)
            wanted[name] = _tensor(tensor), _spec(tensor.shape, tensor.type, tag) if tag else None
        return partition(self.name, self._inputs, wanted)

    # ---- Layers ----

    def matmul(self, src: Tensor, wei: Tensor) -> Tensor:
        """`src @ wei`. Batch dimensions broadcast."""
        rank = max(len(_real(src).shape), len(_real(wei).shape), 2)
        left, right = (_moved(x, lambda t: ranked(t, rank)) for x in (src, wei))
        batch = descriptors.broadcast(left.shape[:-2], right.shape[:-2])
        if batch is None or left.shape[-1] != right.shape[-2]:
            raise InputError(f"{src} and {wei} cannot be multiplied")
        shape = (*batch, left.shape[-2], right.shape[-1])
        return made(
            "matmul", shape, src.type, {"src": left, "wei": right}, tf32="matmul" in self._tf32
        )

    def linear(self, src: Tensor, wei: Tensor, bias: Tensor | None = None) -> Tensor:
        """`src @ wei.T + bias`, for wei [out, in]."""
        result = self.matmul(src, self.permute(wei, (1, 0)))
        return result if bias is None else self.binary("add", result, bias)

    def conv(
        self,
        src: Tensor,
        wei: Tensor,
        bias: Tensor | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """wei is [OC, C / groups, kernel...]. An axis's padding may be a pair."""
        if len(_real(wei).shape) != len(_real(src).shape) or not 3 <= len(src.shape) <= 5:
            raise InputError(f"{src} and {wei} must both have three to five dimensions")
        if src.shape[1] != wei.shape[1] * groups or wei.shape[0] % groups:
            raise InputError(f"{wei} in {groups} groups does not fit the channels of {src}")
        window = _window(src, wei.shape[2:], stride, padding, dilation)
        shape = (src.shape[0], wei.shape[0], *window.output)

        def grouped(t: Tensor) -> Tensor:
            count = min(groups, t.shape[0])
            return reshaped(t, (count, t.shape[0] // count, *t.shape[1:]))

        wei = _moved(wei, grouped) if groups > 1 else wei
        sources = {"src": src, "wei": wei, "bia": bias and reshaped(_real(bias), shape[1:2])}
        how = {"alg": self._conv_alg, "tf32": "conv" in self._tf32}
        return made("conv", shape, src.type, sources, window=window, groups=groups, **how)

    def pool(
        self,
        alg: str,
        src: Tensor,
        kernel: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
    ) -> Tensor:
        """`max`, or an average that counts the padding (`avg_p`) or does not (`avg_np`)."""
        taps = per_axis("kernel", kernel, len(_tensor(src).shape) - 2, least=1)
        window = _window(src, taps, stride or taps, padding, dilation)
        shape = (*src.shape[:2], *window.output)
        return made("pool", shape, src.type, {"src": src}, window=window, alg=_word(alg))

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        *,
        is_causal: bool = False,
        bottom_right: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        """On [batch, heads, length, size]. The mask is added to the scaled scores.

        A causal mask aligns the first query and key or, with `bottom_right`, the last.
        """
        if any(len(_real(x).shape) != 4 for x in (query, key, value)):
            raise InputError(f"{query}, {key} and {value} must each have four dimensions")
        if mask and is_causal:
            raise InputError("attention takes a mask or is_causal, not both")
        if (shared := _unrepeated(key)).shape[1] == _unrepeated(value).shape[1]:
            key, value = shared, _unrepeated(value)
        sources = {"query": query, "key": self.permute(key, (0, 1, 3, 2)), "value": value}
        mask, shape = mask and ranked(_real(mask), 4), (*query.shape[:3], value.shape[3])
        apart = bottom_right and query.shape[2] != key.shape[2]
        causal = f"causal_{'bottom_right' if apart else 'top_left'}" if is_causal else "none"
        scale = None if scale is None else values.real(str(scale))
        return made("sdpa", shape, query.type, {**sources, "mask": mask}, mask=causal, scale=scale)

    def softmax(self, src: Tensor, dim: int = -1, *, log: bool = False) -> Tensor:
        alg, axis = "logsoftmax" if log else "softmax", _axis(_real(src), dim)
        return made("softmax", src.shape, src.type, {"src": src}, alg=alg, axis=axis)

    def reduce(self, alg: str, src: Tensor, dims: Sequence[int]) -> Tensor:
        """`sum`, `mean`, `min`, `max` or `mul` over dimensions, which stay with a size of 1."""
        axes = {_axis(_real(src), dim) for dim in dims}
        shape = (1 if d in axes else size for d, size in enumerate(src.shape))
        return made("reduction", shape, src.type, {"src": src}, alg=_word(alg))

    def layer_norm(
        self,
        src: Tensor,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        *,
        eps: float = 1e-5,
    ) -> Tensor:
        """Over the last dimension."""
        return self._normalized("", src, scale, shift, eps)

    def rms_norm(self, src: Tensor, scale: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
        return self._normalized("M", src, scale, None, eps)

    def batch_norm(
        self,
        src: Tensor,
        mean: Tensor,
        variance: Tensor,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        *,
        eps: float = 1e-5,
    ) -> Tensor:
        """By given statistics. Its work on src joins the kernel before it."""
        each = (1, _real(src).shape[1], *(1 for _ in src.shape[2:]))
        # Unlike a cast or an eltwise, a binary kernel both widens and takes post-ops.
        source = variance if _real(variance).constant else self.binary("max", variance, variance)
        spread = self.eltwise("linear", self.cast(source, "f32"), 1, eps)
        gain = self.eltwise("pow", self.eltwise("sqrt", spread), 1, -1)
        gain = self.binary("mul", gain, scale) if scale else gain
        if not gain.constant:  # Folding the mean would cost each call another kernel.
            centered = self.binary("sub", self.cast(src, "f32"), reshaped(mean, each))
            scaled = self.binary("mul", centered, reshaped(gain, each))
            result = self.binary("add", scaled, reshaped(shift, each)) if shift else scaled
            return stored_as(result, src.type)
        offset = self.eltwise("linear", self.binary("mul", gain, mean), -1)
        offset = self.binary("add", offset, shift) if shift else offset
        scaled = self.binary("mul", src, reshaped(gain, each))
        return stored_as(self.binary("add", scaled, reshaped(offset, each)), src.type)

    # ---- Element by element ----

    def eltwise(self, alg: str, src: Tensor, alpha: float = 0, beta: float = 0) -> Tensor:
        """One of oneDNN's eltwise algorithms, or `divide`, which divides by alpha."""
        alg = values.word(str(alg), post_ops.ELTWISE)
        operation = post_ops.eltwise(alg, values.real(str(alpha)), values.real(str(beta)))
        return pointwise("eltwise", src, _real(src).type, post_op=operation)

    def binary(self, alg: str, src0: Tensor, src1: Tensor) -> Tensor:
        """One of oneDNN's binary algorithms. Shapes broadcast, and types promote."""
        rank = max(len(_real(src0).shape), len(_real(src1).shape))
        x, y, alg = ranked(src0, rank), ranked(src1, rank), values.word(str(alg), post_ops.BINARY)
        if (shape := descriptors.broadcast(x.shape, y.shape)) is None:
            raise InputError(f"{src0} and {src1} do not broadcast")
        for t in (x, y):  # Before the permutation, it can join the kernel that computes t.
            if t.op == "permute" and t.shape == shape and regroups_rows(t.src):
                order = t.options["order"]
                back = [order.index(dim) for dim in range(rank)]
                a, b = (t.src if each is t else self.permute(each, back) for each in (x, y))
                return self.permute(self.binary(alg, a, b), order)
        type = promoted(x, y)
        full = [t.src for t in (x, y) if t.shape == shape and regroups_rows(t)]
        if full and all(t.shape == shape or prod(t.shape[:-1]) == 1 for t in (x, y)):
            inner = max(full, key=lambda t: t.number).shape
            row = (1,) * (len(inner) - 1)
            x, y = (reshaped(t, inner if t.shape == shape else (*row, t.shape[-1])) for t in (x, y))
            return reshaped(made("binary", inner, type, {"src0": x, "src1": y}, alg=alg), shape)
        return made("binary", shape, type, {"src0": x, "src1": y}, alg=alg)

    def cast(self, src: Tensor, dtype: object) -> Tensor:
        """To another float type. A narrowing cast rounds, even within a fused kernel."""
        if (type := type_from(dtype)) == _real(src).type:
            return src
        return _real(pointwise("cast", src, type, rounds=type.bits <= src.type.bits))

    def quantize(
        self, src: Tensor, dtype: object, scales: Tensor, zero_points: Tensor | None = None
    ) -> Tensor:
        """`src / scales + zero_points`, rounded and saturated. Both broadcast."""
        sources = {"src": _real(src), **_quantizers("dst", src, scales, zero_points)}
        return made("quantize", src.shape, type_from(dtype), sources)

    def dequantize(
        self, src: Tensor, scales: Tensor, zero_points: Tensor | None = None, dtype: object = "f32"
    ) -> Tensor:
        """`(src - zero_points) * scales`. A convolution or matmul reads src itself."""
        sources = {"src": _tensor(src), **_quantizers("src", src, scales, zero_points)}
        return _real(made("dequantize", src.shape, type_from(dtype), sources))

    # ---- Moving ----

    def reshape(self, src: Tensor, shape: Sequence[int]) -> Tensor:
        """One size may be -1."""
        rest = prod(_tensor(src).shape) // (-prod(shape) or 1) if -1 in shape else 0
        return reshaped(src, shape_from("shape", [rest if size == -1 else size for size in shape]))

    def permute(self, src: Tensor, dims: Sequence[int]) -> Tensor:
        order = tuple(_axis(_tensor(src), dim) for dim in dims)
        if sorted(order) != list(range(len(src.shape))):
            raise InputError(f"{list(dims)} does not name each dimension of {src} once")

        def permuted(t: Tensor) -> Tensor:
            return made("permute", (t.shape[d] for d in order), t.type, {"src": t}, order=order)

        return _moved(src, permuted)

    def slice(self, src: Tensor, dim: int, start: int | None, end: int | None) -> Tensor:
        axis = _axis(_tensor(src), dim)
        size = src.shape[axis]
        first, last = _position(start or 0, size), size if end is None else _position(end, size)
        if sizes.greatest(last - first) <= 0:
            raise InputError(f"{start}:{end} leaves nothing of dimension {axis} of {src}")
        shape = (*src.shape[:axis], sizes.larger(last - first, 0), *src.shape[axis + 1 :])
        return made("slice", shape, src.type, {"src": src}, axis=axis, start=first)

    def concat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        first, axis = tensors[0], _axis(_tensor(tensors[0]), dim)
        length = sum(_tensor(tensor).shape[axis] for tensor in tensors)
        shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
        sources = {f"src{i}": tensor for i, tensor in enumerate(tensors)}
        return made("concat", shape, promoted(*tensors), sources, axis=axis)

    def _argument(
        self, name: str, shape: Sequence[int], dtype: object, tag: str, constant: bool
    ) -> Tensor:
        if _checked_name(name) in self._inputs:
            raise InputError(f"the graph already has an input called {name}")
        spec = _spec(shape_from(name, shape), type_from(dtype), tag)
        if 0 in spec.shape or spec.type.bits < 8:
            raise InputError(f"{name} must have elements, of 8 bits or more")
        options = {"name": name, "spec": spec}
        self._inputs[name] = Tensor("input", spec.shape, spec.type, {}, options, constant)
        return self._inputs[name]

    def _normalized(
        self, flags: str, src: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float
    ) -> Tensor:
        rows = ranked(_real(src), 2)
        result = made("lnorm", rows.shape, src.type, {"src": rows}, flags=flags, eps=float(eps))
        result = self.binary("mul", result, scale) if scale else result
        result = self.binary("add", result, shift) if shift else result
        return reshaped(stored_as(result, src.type), src.shape)


def _checked_name(name: str) -> str:
    usable = isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)
    if not usable or keyword.iskeyword(name) or name in _RESERVED:
        raise InputError(f"{name!r} cannot be a name; use an identifier other than {_RESERVED}")
    return name


def _word(text: str) -> str:
    """One word of a problem's text, which the parser goes on to check."""
    if not str(text).isidentifier():
        raise InputError(f"{text!r} is not the name of an algorithm")
    return text


def _tensor(given: object) -> Tensor:
    if not isinstance(given, Tensor):
        raise InputError(f"expected a tensor of the graph, not {type(given).__name__}")
    return given


def _real(given: object) -> Tensor:
    if _tensor(given).type.is_integer:
        raise InputError(f"{given} holds integers; dequantize it first")
    return _tensor(given)


def _axis(tensor: Tensor, dim: int) -> int:
    if not -len(tensor.shape) <= dim < len(tensor.shape):
        raise InputError(f"{tensor} has no dimension {dim}")
    return dim % len(tensor.shape)


def _position(index: int, size: int) -> int:
    """An end of a slice, counted from the start and within the dimension."""
    return sizes.larger(index + size, 0) if index < 0 else sizes.smaller(index, size)


def _spec(shape: Shape, type: DType, tag: str) -> TensorSpec:
    if (layout := tags.layout(tag, shape)).blocks:
        raise InputError(f"a graph's arguments have plain layouts, not {tag}")
    return TensorSpec(shape, type, layout)


def _window(
    src: Tensor, kernel: Shape, stride: Sizes, padding: Padding, dilation: Sizes
) -> WindowShape:
    rank = len(kernel)
    strides, gaps = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    sides = [padding] * rank if isinstance(padding, int) else list(padding)
    if len(sides) != rank:
        raise InputError(f"padding must be one number or {rank}, not {len(sides)}")
    pairs = tuple((a, b) for a, b in (per_axis("padding", side, 2, 0) for side in sides))
    axes = zip(src.shape[2:], pairs, map(extent, kernel, gaps), strides, strict=True)
    output = tuple((size + sum(pair) - covered) // step + 1 for size, pair, covered, step in axes)
    if min(map(sizes.least, output), default=0) < 1:
        raise InputError(f"a window of {list(kernel)} does not fit {src}")
    return WindowShape(src.shape[2:], output, kernel, strides, gaps, pairs)


def _quantizers(
    name: str, src: Tensor, scales: Tensor, zero_points: Tensor | None
) -> dict[str, Tensor]:
    given = {f"{name}_scales": _real(scales), f"{name}_zero_points": zero_points}
    found = {key: ranked(_tensor(t), len(src.shape)) for key, t in given.items() if t is not None}
    for key, t in found.items():
        if len(t.shape) > len(src.shape) or descriptors.broadcast(t.shape, src.shape) != src.shape:
            raise InputError(f"{given[key]} does not broadcast to {src}")
    return found


def _unrepeated(x: Tensor) -> Tensor:
    """The heads of keys or values, before each was repeated for the queries that share it."""
    if x.op != "reshape" or x.src.op != "concat" or len(set(x.src.sources.values())) > 1:
        return x
    heads, (batch, _, *rest) = x.src.src, x.shape
    if x.src.options["axis"] != 2 or heads.shape[:1] + heads.shape[2:] != (batch, 1, *rest):
        return x
    return reshaped(heads, (batch, heads.shape[1], *rest))


def _moved(x: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    """A view. That of dequantized values is taken of their codes, which a layer can then read."""
    if x.op != "dequantize":
        return view(x)
    sources = {name: view(source) for name, source in x.sources.items()}
    return made(x.op, sources["src"].shape, x.type, sources)
