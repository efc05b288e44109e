"""Convolution on one to three spatial axes, in groups, with strides, dilation and padding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.dsl.expr import Expr, Tensor, all_of, compute, guarded, read, shape_of
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.post_ops import biased, finished
from tilewright.dsl.expr.quantization import dequantized
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.drivers.window import Padding
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.sizes import greatest


def declare(problem: Convolution) -> Declaration:
    if problem.depthwise:
        return Pair.of(problem)
    inputs = placeholders(problem)
    src, wei = padded(dequantized(inputs, "src"), problem.padding), filters(problem, inputs)
    groups, outputs, channels, *kernel = shape_of(wei)

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        (n, g, o, *position), (*tap, i) = at, k
        axes = zip(position, problem.strides, tap, problem.dilations, strict=True)
        pixel = [x * stride + t * dilation for x, stride, t, dilation in axes]
        return read(src, n, g * channels + i, *pixel) * read(wei, g, o, i, *tap)

    batch, _, *size = problem.dst.shape
    total = summed([batch, groups, outputs, *size], [*kernel, channels], product)
    return layer(problem, inputs, partial(read, total))


@dataclass(frozen=True)
class Pair(Declaration):
    """A declaration for each of `problem.parts()`, as no expression has a rounding within it."""

    parts: tuple[Declaration, ...]

    @classmethod
    def of(cls, problem: Convolution) -> "Pair":
        parts = tuple(declare(part.problem) for part in problem.parts())
        return cls(problem, parts[-1].outputs, parts)

    def tensors(self) -> list[Tensor]:
        raise UnsupportedError("only CPUs run a convolution with a dw post-op")

    def script(self) -> str:
        return "\n\n".join(part.script() for part in self.parts)


def padded(image: Tensor, padding: Padding) -> Tensor:
    """The image between borders of zeros. A negative width crops it."""
    batch, channels, *size = shape_of(image)

    def value(n: Expr, channel: Expr, *pixel: Expr) -> Expr:
        axes = list(zip(pixel, size, padding, strict=True))
        after_start = [x >= left for x, _, (left, _) in axes if left > 0]
        before_end = [x < left + length for x, length, (left, right) in axes if greatest(right) > 0]
        inner = read(image, n, channel, *(x - left for x, _, (left, _) in axes))
        return guarded(all_of([*after_start, *before_end]), inner)

    lengths = (length + sum(widths) for length, widths in zip(size, padding, strict=True))
    return compute([batch, channels, *lengths], value, "padded")


def filters(problem: Convolution, inputs: Mapping[str, Tensor]) -> Tensor:
    """The weights, as [group, output channel, input channel, taps...]."""
    wei = dequantized(inputs, "wei")
    if problem.has_group_dimension:
        return wei
    return compute([1, *problem.wei.shape], lambda _, *at: read(wei, *at), "filters")


def layer(
    problem: Convolution, inputs: Mapping[str, Tensor], total: Callable[..., Expr]
) -> Declaration:
    """`total(image, group, channel of the group, *position)`, with the bias and post-ops."""
    outputs = problem.dst.shape[1] // problem.groups

    def value(n: Expr, channel: Expr, *position: Expr) -> Expr:
        place = (channel // outputs, channel % outputs) if problem.groups > 1 else (0, channel)
        return biased(inputs, total(n, *place, *position), lambda bias: read(bias, channel))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
