"""Scaled dot-product attention."""

from dataclasses import dataclass, replace
from math import isclose, prod, sqrt
from typing import Literal, Self

from tilewright.problems import descriptors, masks
from tilewright.problems.attributes import Dropout
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.options import Options, settings, strides_text, tag_text, types_text
from tilewright.problems.primitive import BOTH, DATA, Primitive
from tilewright.problems.randomness import dropout_inputs
from tilewright.problems.sizes import ranges_in, smaller
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.problems.values import dims_text, quote, real, real_text

# Along which dimensions of the scores each kind of buffer varies. The last two are our own.
MASK_BUFFERS = {
    "buffer": 0b1111,
    "buffer_1d": 0b1000,
    "buffer_2d": 0b1100,
    "batch_1d": 0b1001,
    "batch_2d": 0b1101,
}
_MASKS = ("none", *MASK_BUFFERS, "causal_top_left", "causal_bottom_right")
_TAGS = ("qtag", "ktag", "vtag", "dtag")
_GREATEST_F32 = 3.4028234663852886e38

Scale = float | Literal["runtime"] | None


@dataclass(frozen=True)
class AttentionProblem(Primitive):
    """`softmax(query @ key * scale + mask) @ value`; a row that is wholly masked gives zeros.

    query (the field `src`) is [B, H, Sq, D], key [B, Hkv, D, Sk] and value [B, Hkv, Sk, Dv]. Head h
    reads head `h // (H // Hkv)`. Query i sees keys up to i under `causal_top_left`, and up to
    `i + Sk - Sq` under `causal_bottom_right`. The specs of key and value are `keys` and `values`.
    With `variable_keys`, the input `key_length`, kept within 0 and Sk, takes the place of Sk.
    The scale is `sm_scale`, or 1 / sqrt(D) if that is None, and multiplies the scores in f32.
    If it is "runtime", the input `sm_scale` gives it. Dropout applies to the probabilities.
    """

    driver = "sdpa"
    defaults = settings(
        "dir=FWD_I dt=f32 qtag=abx ktag=abx vtag=abx dtag=abx mask=none mdt=f32 scale=library "
        "alg=softmax_accurate keys=all sm-scale= strides="
    )
    takes_scales = ("query", "key", "value")
    takes_zero_points = ("key", "value")
    takes_post_ops = False
    directions = (DATA, BOTH)

    keys: TensorSpec
    values: TensorSpec
    mask: str
    mask_type: DType | None
    variable_keys: bool = False
    sm_scale: Scale = None

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        options.direction()
        options.word("scale", ("library", "mul", "div"))  # three ways to pass the same number
        options.word("alg", ("softmax_accurate", "softmax_accurate_inf_as_zero"))
        q, k, v = descriptors.shapes(descriptor, 3, "BxHxSqxD:BxHxDxSk:BxHxSkxDv")
        if reason := _mismatch(q, k, v):
            raise InputError(
                f"query {dims_text(q)}, key {dims_text(k)} and value {dims_text(v)}: {reason}"
            )
        if varying := ranges_in((*q[1::2], k[1], v[3])):
            raise UnsupportedError(f"heads and head sizes are fixed, so cannot have {min(varying)}")
        shapes, types = (q, k, v, (*q[:3], v[3])), options.types("dt", 4)
        query, key, value, dst = (
            options.strided(tag, options.tensor(tag, shapes[i], types[i]), (i, 4), "abx")
            for i, tag in enumerate(_TAGS)
        )
        mask, type = options.word("mask", _MASKS), options.type("mdt")
        variable = options.word("keys", ("all", "variable")) == "variable"
        mask_type, scale = type if mask in MASK_BUFFERS else None, options.read("sm-scale", _scale)
        if isinstance(scale, float) and isclose(scale, _usual_scale(q), rel_tol=1e-12):
            scale = None  # D ** -0.5 and 1 / sqrt(D) may differ in a double's last bit.
        return cls(query, dst, key, value, mask, mask_type, variable, scale)

    @property
    def scale(self) -> float:
        """Unless the call gives it."""
        fixed = self.sm_scale
        return _usual_scale(self.src.shape) if fixed is None or fixed == "runtime" else fixed

    def saved(self, direction: str) -> tuple[str, ...]:
        return ("query", "key", "value", "mask", "sm_scale", *dropout_inputs(self.attributes))

    def validate(self) -> None:
        super().validate()
        if (dropout := self.attributes.dropout) and dropout.tag not in ("any", "undef"):
            raise UnsupportedError(f"attention stores no dropout mask, so no tag {dropout.tag}")

    def canonical(self) -> Self:
        dropout = self.attributes.dropout and Dropout(0.5, 0, 0, "undef")
        problem = super().canonical()
        return replace(problem, attributes=replace(problem.attributes, dropout=dropout))

    def for_backward(self, options: Options, direction: str) -> Self:
        if self.variable_keys:
            raise UnsupportedError("backward propagation under --keys=variable is not supported")
        return self

    def write(self) -> tuple[dict[str, str], str]:
        specs, scale = (self.src, self.keys, self.values, self.dst), self.sm_scale
        options = {
            "dt": types_text(*specs),
            **{name: tag_text(spec) for name, spec in zip(_TAGS, specs, strict=True)},
            "strides": strides_text(*specs),
            "mask": "" if self.mask == "none" else self.mask,
            "mdt": self.mask_type or "",
            "keys": "variable" if self.variable_keys else "",
            "sm-scale": (scale or "") if scale is None or scale == "runtime" else real_text(scale),
        }
        return options, dims_text(*(spec.shape for spec in specs[:3]))

    @property
    def operands(self) -> dict[str, TensorSpec]:
        operands = {"query": self.src, "key": self.keys, "value": self.values}
        if self.mask_type:
            shape = masks.apply(MASK_BUFFERS[self.mask], (*self.src.shape[:3], self.keys.shape[3]))
            operands["mask"] = TensorSpec.plain(shape, self.mask_type)
        if self.variable_keys:
            operands["key_length"] = TensorSpec.plain((1,), DType.S32)
        if self.sm_scale == "runtime":
            operands["sm_scale"] = TensorSpec.plain((1,), DType.F32)
        return operands | dropout_inputs(self.attributes)

    @property
    def operations(self) -> int:
        """Of both products, for the scores that a causal mask leaves."""
        queries, keys = self.src.shape[2], self.keys.shape[3]
        scores = queries * keys
        if self.mask.startswith("causal"):
            side = smaller(queries, keys)
            hidden_side = keys if self.mask == "causal_top_left" else queries
            scores -= side * (side - 1) // 2 + (hidden_side - side) * side
        return 2 * prod(self.src.shape[:2]) * scores * (self.src.shape[3] + self.dst.shape[3])

    @property
    def measures(self) -> tuple[int, ...]:
        """Decoding one token wants other code than a prompt does, whatever the work."""
        return self.src.shape[2], self.operations

    @property
    def backward_operations(self) -> int:
        """Three products over the head size of the keys, and two over that of the values."""
        head_size, width = self.src.shape[3], self.dst.shape[3]
        return self.operations // max(1, head_size + width) * (3 * head_size + 2 * width)


def _usual_scale(query: Shape) -> float:
    return 1 / sqrt(max(1, query[3]))


def _scale(text: str) -> Scale:
    if text in ("", "runtime"):
        return "runtime" if text else None
    if abs(real(text)) > _GREATEST_F32:
        raise InputError(f"{quote(text)} is not a finite number in f32")
    return real(text)


def _mismatch(q: Shape, k: Shape, v: Shape) -> str:
    if len(q) != 4:
        return "each needs four dimensions"
    if q[3] != k[2]:
        return f"head sizes {q[3]} and {k[2]} differ; the key is written transposed, BxHxDxSk"
    if k[3] != v[2]:
        return f"there are {k[3]} keys, but {v[2]} values"
    if not q[0] == k[0] == v[0]:
        return "their batch sizes differ"
    if k[1] != v[1] or k[1] == 0 or q[1] % k[1]:
        return f"key and value need the same number of heads, which must divide {q[1]}"
    return ""
