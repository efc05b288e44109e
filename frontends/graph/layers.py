"""A graph's layers: products, windows, attention, reductions and norms."""

from collections.abc import Sequence

from tilewright.frontends.graph.masks import mask_for
from tilewright.frontends.graph.moves import Moves
from tilewright.frontends.graph.programs import unexpanded
from tilewright.frontends.graph.tensor import (
    Tensor,
    axis_of,
    checked,
    floats,
    made,
    moved,
    ranked,
    reshaped,
    stored_as,
)
from tilewright.problems import descriptors, sizes, values
from tilewright.problems.drivers.window import WindowShape, extent
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.tensor import Shape
from tilewright.problems.typed import Sizes, per_axis

Padding = int | Sequence[int | tuple[int, int]]


class Layers(Moves):
    _tf32: set[str]
    _conv_alg: str

    def matmul(self, src: Tensor, wei: Tensor) -> Tensor:
        """`src @ wei`. Batch dimensions broadcast."""
        rank = max(len(floats(src).shape), len(floats(wei).shape), 2)
        left, right = (moved(x, lambda t: ranked(t, rank)) for x in (src, wei))
        batch = descriptors.broadcast(left.shape[:-2], right.shape[:-2])
        if batch is None or left.shape[-1] != right.shape[-2]:
            raise InputError(f"{src} and {wei} cannot be multiplied")
        shape = (*batch, left.shape[-2], right.shape[-1])
        if (shared := unexpanded(right)).shape[-2:] == right.shape[-2:] and left.shape[
            :-2
        ] == batch:
            right = shared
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
        _require_images(src, wei)
        if src.shape[1] != wei.shape[1] * groups or wei.shape[0] % groups:
            raise InputError(f"{wei} in {groups} groups does not fit the channels of {src}")
        window = _window(src, wei.shape[2:], stride, padding, dilation)
        if zeros := src.options.get("zeros"):
            sides = [(a + c, b + d) for (a, b), (c, d) in zip(window.padding, zeros, strict=True)]
            window = _window(src := src.src, wei.shape[2:], stride, sides, dilation)
        shape = (src.shape[0], wei.shape[0], *window.output)

        def grouped(t: Tensor) -> Tensor:
            count = min(groups, t.shape[0])
            return reshaped(t, (count, t.shape[0] // count, *t.shape[1:]))

        wei = moved(wei, grouped) if groups > 1 else wei
        sources = {"src": src, "wei": wei, "bia": bias and reshaped(floats(bias), shape[1:2])}
        how = {"alg": self._conv_alg, "tf32": "conv" in self._tf32}
        return made("conv", shape, src.type, sources, window=window, groups=groups, **how)

    def deconv(
        self,
        src: Tensor,
        wei: Tensor,
        bias: Tensor | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """A transposed convolution. wei is [C, OC / groups, kernel...], as in PyTorch and ONNX."""
        _require_images(src, wei)
        if src.shape[1] != wei.shape[0] or wei.shape[0] % groups:
            raise InputError(f"{wei} in {groups} groups does not fit the channels of {src}")
        kernel, rank = wei.shape[2:], len(wei.shape) - 2
        strides, gaps, pairs = _geometry(rank, stride, padding, dilation)
        extra = per_axis("output_padding", output_padding, rank, 0)
        pairs = tuple((a, b - more) for (a, b), more in zip(pairs, extra, strict=True))
        axes = zip(src.shape[2:], pairs, map(extent, kernel, gaps), strides, strict=True)
        output = tuple((n - 1) * step + covered - sum(pair) for n, pair, covered, step in axes)
        window = WindowShape(src.shape[2:], output, kernel, strides, gaps, pairs)
        shape = (src.shape[0], groups * wei.shape[1], *output)
        wei = reshaped(wei, (groups, wei.shape[0] // groups, *wei.shape[1:]))
        wei = self.permute(wei, (0, 2, 1, *range(3, rank + 3)))
        wei = wei if groups > 1 else reshaped(wei, wei.shape[1:])
        sources = {"src": src, "wei": wei, "bia": bias and reshaped(floats(bias), shape[1:2])}
        how = {"alg": "direct", "tf32": "conv" in self._tf32}
        return made("deconv", shape, src.type, sources, window=window, groups=groups, **how)

    def pool(
        self,
        alg: str,
        src: Tensor,
        kernel: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        """`max`, or an average that counts the padding (`avg_p`) or does not (`avg_np`)."""
        taps = per_axis("kernel", kernel, len(checked(src).shape) - 2, least=1)
        window = _window(src, taps, stride or taps, padding, dilation)
        if ceil_mode and (wider := _rounded_up(window)) != list(window.padding):
            if alg == "avg_p":  # It counts the padding that was asked for, and not the rest.
                src, alg = self.pad(src, [(0, 0), (0, 0), *window.padding]), "avg_np"
                wider = [(0, b - a) for (_, a), (_, b) in zip(window.padding, wider, strict=True)]
            window = _window(src, taps, stride or taps, wider, dilation)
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
        """On [batch, heads, length, size]. A float mask is added to the scaled scores, and a
        boolean one is true where a query sees a key.

        A causal mask aligns the first query and key or, with `bottom_right`, the last.
        """
        if any(len(floats(x).shape) != 4 for x in (query, key, value)):
            raise InputError(f"{query}, {key} and {value} must each have four dimensions")
        if mask and is_causal:
            raise InputError("attention takes a mask or is_causal, not both")
        if (shared := _unrepeated(key)).shape[1] == _unrepeated(value).shape[1]:
            key, value = shared, _unrepeated(value)
        sources = {"query": query, "key": self.permute(key, (0, 1, 3, 2)), "value": value}
        shape = (*query.shape[:3], value.shape[3])
        if mask:
            mask, offset = mask_for(self, mask, (*query.shape[:3], key.shape[2]), query.type)
            is_causal, bottom_right = offset is not None, offset != 0
        apart = bottom_right and query.shape[2] != key.shape[2]
        causal = f"causal_{'bottom_right' if apart else 'top_left'}" if is_causal else "none"
        scale = None if scale is None else values.real(str(scale))
        return made("sdpa", shape, query.type, {**sources, "mask": mask}, mask=causal, scale=scale)

    def softmax(self, src: Tensor, dim: int = -1, *, log: bool = False) -> Tensor:
        alg, axis = "logsoftmax" if log else "softmax", axis_of(floats(src), dim)
        return made("softmax", src.shape, src.type, {"src": src}, alg=alg, axis=axis)

    def reduce(self, alg: str, src: Tensor, dims: Sequence[int]) -> Tensor:
        """`sum`, `mean`, `min`, `max` or `mul` over dimensions, which stay with a size of 1."""
        axes = {axis_of(src, dim) for dim in dims}
        if src.type.is_integer:
            how = values.word(alg, ("sum", "min", "max", "mul")).replace("sum", "add")
            for axis in sorted(axes):
                src = self.slice(self._scanned(how, src, axis), axis, -1, None)
            return src
        shape = (1 if d in axes else size for d, size in enumerate(src.shape))
        return made("reduction", shape, src.type, {"src": src}, alg=_word(alg))

    def argmax(self, src: Tensor, dim: int = -1) -> Tensor:
        """Where the greatest value first occurs, or NaN, as s64. The dimension stays as a 1."""
        if (length := src.shape[axis := axis_of(src, dim)]) and sizes.greatest(length) > 2**24:
            raise UnsupportedError(f"argmax takes at most 2^24 values, and {src} has more")
        found = self.compare("eq", src, self.reduce("max", src, [axis]))
        found = found if src.type.is_integer else self.logical("or", found, self.isnan(src))
        places = self.where(found, self.positions(src, axis), float("inf"))
        return self.cast(self.reduce("min", places, [axis]), DType.S64)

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

    def group_norm(
        self,
        src: Tensor,
        groups: int,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        *,
        eps: float = 1e-5,
    ) -> Tensor:
        """The scale and the shift have a value for each channel, or for each group."""
        rows = self.reshape(floats(src), (src.shape[0], groups, -1))
        result = reshaped(self.layer_norm(rows, eps=eps), src.shape)
        for alg, x in (("mul", scale), ("add", shift)):
            if x:
                each = self.expand(self.reshape(x, (-1, 1)), (-1, src.shape[1] // x.shape[0]))
                result = self.binary(
                    alg, result, self.reshape(each, (-1, *(1 for _ in src.shape[2:])))
                )
        return stored_as(result, src.type)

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
        each = (1, floats(src).shape[1], *(1 for _ in src.shape[2:]))
        # Unlike a cast or an eltwise, a binary kernel both widens and takes post-ops.
        source = variance if floats(variance).constant else self.binary("max", variance, variance)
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

    def _normalized(
        self, flags: str, src: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float
    ) -> Tensor:
        rows = ranked(floats(src), 2)
        result = made("lnorm", rows.shape, src.type, {"src": rows}, flags=flags, eps=float(eps))
        result = self.binary("mul", result, scale) if scale else result
        result = self.binary("add", result, shift) if shift else result
        return reshaped(stored_as(result, src.type), src.shape)


def _word(text: str) -> str:
    """One word of a problem's text, which the parser goes on to check."""
    if not str(text).isidentifier():
        raise InputError(f"{text!r} is not the name of an algorithm")
    return text


def _require_images(src: Tensor, wei: Tensor) -> None:
    if len(floats(wei).shape) != len(floats(src).shape) or not 3 <= len(src.shape) <= 5:
        raise InputError(f"{src} and {wei} must both have three to five dimensions")


def _geometry(
    rank: int, stride: Sizes, padding: Padding, dilation: Sizes
) -> tuple[Shape, Shape, tuple[tuple[int, int], ...]]:
    """The stride, the dilation and the two sides' padding of each axis."""
    strides, gaps = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    sides = [padding] * rank if isinstance(padding, int) else list(padding)
    if len(sides) != rank:
        raise InputError(f"padding must be one number or {rank}, not {len(sides)}")
    return (
        strides,
        gaps,
        tuple((a, b) for a, b in (per_axis("padding", side, 2, 0) for side in sides)),
    )


def _window(
    src: Tensor, kernel: Shape, stride: Sizes, padding: Padding, dilation: Sizes
) -> WindowShape:
    strides, gaps, pairs = _geometry(len(kernel), stride, padding, dilation)
    axes = zip(src.shape[2:], pairs, map(extent, kernel, gaps), strides, strict=True)
    output = tuple((size + sum(pair) - covered) // step + 1 for size, pair, covered, step in axes)
    if min(map(sizes.least, output), default=0) < 1:
        raise InputError(f"a window of {list(kernel)} does not fit {src}")
    return WindowShape(src.shape[2:], output, kernel, strides, gaps, pairs)


def _rounded_up(w: WindowShape) -> list[tuple[int, int]]:
    """The padding that gives one more window wherever a part of one starts before the end."""
    pairs = []
    axes = zip(w.input, w.output, map(extent, w.kernel, w.dilations), w.strides, strict=True)
    for (size, count, covered, step), (before, after) in zip(axes, w.padding, strict=True):
        needed = count * step + covered - before - size
        has_more = needed - after < step and count * step < before + size
        pairs.append((before, needed if has_more else after))
    return pairs


def _unrepeated(x: Tensor) -> Tensor:
    """The heads of keys or values, before each was repeated for the queries that share it."""
    if x.op != "reshape" or len(x.src.shape) != 5:
        return x
    joined = x.src.op == "concat" and len(set(x.src.sources.values())) == 1
    heads, (batch, _, *rest) = x.src.src if joined else unexpanded(x.src), x.shape
    if heads.shape[:1] + heads.shape[2:] != (batch, 1, *rest) or heads.shape[1] != x.src.shape[1]:
        return x
    return reshaped(heads, (batch, heads.shape[1], *rest))
