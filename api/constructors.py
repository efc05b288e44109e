"""Problems from shapes, with PyTorch's conventions. Each is the same as one written as text."""

from collections.abc import Sequence

from tilewright.problems import Problem, parse, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import least
from tilewright.problems.typed import Sizes, per_axis, shape_from, type_from

_ACTIVATIONS = {
    "relu": "relu",
    "relu6": "clip:0:6",
    "leaky_relu": "relu:0.01",
    "elu": "elu:1",
    "gelu": "gelu_erf",
    "gelu_tanh": "gelu_tanh",
    "silu": "swish:1",
    "sigmoid": "logistic",
    "tanh": "tanh",
    "mish": "mish",
    "softplus": "soft_relu:1",
    "hardsigmoid": f"hardsigmoid:{1 / 6}:0.5",
    "hardswish": f"hardswish:{1 / 6}:0.5",
}


def matmul(
    src: Sequence[int],
    wei: Sequence[int],
    *,
    dtype: object = "f32",
    bias: bool = False,
    activation: str | None = None,
) -> Problem:
    """`src @ wei`, whose batch dimensions broadcast as in NumPy. The bias has one value a column.

    The shorter shape gains leading 1s, and so must its array. `dtype` is a type of oneDNN, NumPy or
    PyTorch, or a tuple of three for src, wei and dst.
    """
    first, second = shape_from("src", src), shape_from("wei", wei)
    rank = max(len(first), len(second))
    shapes = ((1,) * (rank - len(shape)) + shape for shape in (first, second))
    options = _layer_options(dtype, bias, activation)
    options += f" --bia_mask={1 << rank - 1} {values.size_option(first, second)}"
    return parse(f"matmul {options} {values.dims_text(*shapes)}")


def linear(
    src: Sequence[int],
    wei: Sequence[int],
    *,
    dtype: object = "f32",
    bias: bool = False,
    activation: str | None = None,
) -> Problem:
    """`src @ wei.T`, for src [rows, in] and wei [out, in] as `torch.nn.Linear` keeps it."""
    (rows, inputs), (outputs, depth) = shape_from("src", src, 2), shape_from("wei", wei, 2)
    if inputs != depth:
        raise InputError(f"src has {inputs} features, but wei [{outputs}, {depth}] takes {depth}")
    options = _layer_options(dtype, bias, activation)
    options += f" {values.size_option(src, wei)}"
    return parse(f"ip --dir=FWD_I {options} mb{rows}ic{inputs}oc{outputs}")


def conv(
    src: Sequence[int],
    wei: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    dtype: object = "f32",
    bias: bool = False,
    activation: str | None = None,
    channels_last: bool = True,
) -> Problem:
    """A convolution of src [N, C, ...] by wei [OC, C / groups, kernel...], as in `conv2d`.

    With several groups, the kernel takes its weights as [groups, OC / groups, C / groups, ...].
    """
    image = shape_from("src", src)
    if not 3 <= len(image) <= 5:
        raise InputError(f"src must be [N, C] and one to three spatial sizes, not {list(image)}")
    batch, channels, *sizes = image
    outputs, depth, *kernel = shape_from("wei", wei, len(image))
    (groups,) = per_axis("groups", groups, 1, least=1)
    if depth * groups != channels:
        raise InputError(f"src has {channels} channels, but wei takes {groups} x {depth}")
    strides = per_axis("stride", stride, len(sizes), least=1)
    pads = per_axis("padding", padding, len(sizes), least=0)
    dilations = per_axis("dilation", dilation, len(sizes), least=1)
    descriptor = f"g{groups}" * (groups > 1) + f"mb{batch}ic{channels}oc{outputs}"
    for a, i, k, s, p, d in zip(
        "dhw"[-len(sizes) :], sizes, kernel, strides, pads, dilations, strict=True
    ):
        if (covered := (k - 1) * d + 1) > least(i) + 2 * p:
            raise InputError(f"the kernel covers {covered}, but the padded input only {i + 2 * p}")
        descriptor += f"i{a}{i}k{a}{k}s{a}{s}p{a}{p}d{a}{d - 1}"
    tag, options = "axb" if channels_last else "abx", _layer_options(dtype, bias, activation)
    options += f" {values.size_option(src, wei)}"
    return parse(f"conv --dir=FWD_I {options} --stag={tag} --dtag={tag} {descriptor}")


def attention(
    query: Sequence[int],
    key: Sequence[int],
    value: Sequence[int],
    *,
    dtype: object = "f32",
    is_causal: bool = False,
    scale: float | None = None,
    key_lengths: bool = False,
    append: bool = False,
    packed: int | None = None,
    pages: int | None = None,
    cache_dtype: object = None,
) -> Problem:
    """`scaled_dot_product_attention` on shapes [batch, heads, length, size].

    The kernel takes `key.transpose(-2, -1)`, which it reads in place. The other keywords are for
    servers: see docs/attention.md. With `key_lengths`, `append` or `pages`, key and value are a
    cache, and each call gives every sequence's `key_length`. Its queries are then its last tokens,
    as far as `is_causal` goes. `pages` is the width of the `block_table`. `packed` is the number of
    sequences whose tokens lie end to end in a batch of 1. An 8-bit `cache_dtype` has a scale for
    each token and head.
    """
    batch, heads, length, size = shape_from("key", key, 4)
    shapes = (
        shape_from("query", query, 4),
        (batch, heads, size, length),
        shape_from("value", value, 4),
    )
    is_cache, type = key_lengths or append or pages is not None, type_from(dtype)
    keys = "lengths" if is_cache else "all" if packed is None else "packed"
    mask = "none" if not is_causal else "causal_bottom_right" if is_cache else "causal_top_left"
    stored = type if cache_dtype is None else type_from(cache_dtype)
    given = {"packed": packed, "pages": pages}
    counts = {name: shape_from(name, [n], 1) for name, n in given.items() if n is not None}
    options = f"--mask={mask} --sm-scale={'' if scale is None else values.real_text(scale)}"
    options += f" --keys={keys} --append={'true' if append else 'false'}"
    options += "".join(f" --{name}={n}" for name, (n,) in counts.items())
    options += " --attr-scales=key:11+value:7" if stored.bits == 8 and stored != type else ""
    options += f" {values.size_option(*shapes, *counts.values())}"
    options += f" --dt={type}:{stored}:{stored}:{type}"
    return parse(f"sdpa --ktag=abdc {options} {values.dims_text(*shapes)}")


def softmax(src: Sequence[int], dim: int = -1, *, dtype: object = "f32") -> Problem:
    shape, type = shape_from("src", src), type_from(dtype)
    (axis,) = per_axis("dim", dim, 1, least=-len(shape))
    axis += len(shape) if axis < 0 else 0
    options = f"--sdt={type} --ddt={type} --axis={axis} {values.size_option(shape)}"
    return parse(f"softmax {options} {values.dims_text(shape)}")


def layer_norm(src: Sequence[int], *, eps: float = 1e-5, dtype: object = "f32") -> Problem:
    """Over the last dimension, with a `scale` and a `shift` of the type of src."""
    return _normalization("CH", src, eps, dtype)


def rms_norm(src: Sequence[int], *, eps: float = 1e-6, dtype: object = "f32") -> Problem:
    """Over the last dimension, with a `scale` of the type of src."""
    return _normalization("CM", src, eps, dtype)


def _normalization(flags: str, src: Sequence[int], eps: float, dtype: object) -> Problem:
    type, shape = type_from(dtype), values.dims_text(shape_from("src", src))
    number = values.real_text(values.real(str(eps)))
    options = f"--flags={flags} --eps={number} {values.size_option(src)}"
    return parse(f"lnorm --dir=FWD_I --dt={type} --ss_dt={type} {options} {shape}")


def _layer_options(dtype: object, bias: bool, activation: str | None) -> str:
    types = [
        type_from(each) for each in (dtype if isinstance(dtype, tuple | list) else [dtype] * 3)
    ]
    if len(types) != 3:
        raise InputError(f"dtype must be one type or three (src, wei, dst), not {len(types)}")
    src, wei, dst = types
    options = f"--dt={src}:{wei}:{dst}"
    if bias:
        options += f" --bia-dt={DType.F32 if src.is_integer else src}"
    if wei.is_integer and not src.is_integer:
        options += f" --attr-fpmath={src if src in (DType.BF16, DType.F16) else 'strict'}:true"
    if activation is not None:
        with values.context("activation"):
            options += (
                f" --attr-post-ops={_ACTIVATIONS[values.word(str(activation), _ACTIVATIONS)]}"
            )
    return options
