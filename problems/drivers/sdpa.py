"""Scaled dot-product attention."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isclose, sqrt
from typing import Literal, Self

from tilewright.problems import descriptors, masks, tags
from tilewright.problems.attributes import Dropout
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError, UnsupportedError
from tilewright.problems.options import Options, settings, strides_text, tag_text, types_text
from tilewright.problems.primitive import BOTH, DATA, Primitive
from tilewright.problems.randomness import dropout_inputs
from tilewright.problems.sequences import Sequences
from tilewright.problems.sizes import ranges_in, smaller, typical
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.problems.values import boolean, dims_text, quote, real, real_text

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
CHANNELS = {"key": 2, "value": 3}
"""The dimension of each cache that runs along a head."""
_GREATEST_F32 = 3.4028234663852886e38

Scale = float | Literal["runtime"] | None


@dataclass(frozen=True)
class AttentionProblem(Primitive):
    """`softmax(query @ key * scale + mask) @ value`; a row that is wholly masked gives zeros.

    query (the field `src`) is [B, H, Sq, D], key [B, Hkv, D, Sk] and value [B, Hkv, Sk, Dv]. Head h
    reads head `h // (H // Hkv)`. Query i sees keys up to i under `causal_top_left`, and up to
    `i + Sk - Sq` under `causal_bottom_right`. The specs of key and value are `keys` and `values`.
    Where `sequences` have their own numbers of queries or keys, those take the place of Sq and Sk.
    The `new` keys and values, one for each query, are first written to the end of their sequence.
    The scale is `sm_scale`, or 1 / sqrt(D) if that is None, and multiplies the scores in f32.
    If it is "runtime", the input `sm_scale` gives it. Dropout applies to the probabilities.
    """

    driver = "sdpa"
    defaults = settings(
        "dir=FWD_I dt=f32 qtag=abx ktag=abx vtag=abx dtag=abx mask=none mdt=f32 scale=library "
        "alg=softmax_accurate keys=all sm-scale= strides= packed= pages= append=false"
    )
    takes_scales = ("query", "key", "value")
    takes_zero_points = ("key", "value")
    takes_post_ops = False
    directions = (DATA, BOTH)

    keys: TensorSpec
    values: TensorSpec
    mask: str
    mask_type: DType | None
    sequences: Sequences
    sm_scale: Scale = None
    new: tuple[TensorSpec, ...] = ()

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
        specs = list(map(options.tensor, _TAGS, shapes, types))
        specs += _like_query(specs[0], v) if options.read("append", boolean) else []
        count = len(specs) if options["strides"].count(":") > 3 else 4
        for i, tag in enumerate((*_TAGS, "", "")[:count]):
            specs[i] = options.strided(tag, specs[i], (i, count), "abx" if tag else "")
        query, key, value, dst, *new = specs
        new = new if count > 4 or not new else _like_query(query, v)
        mask, type = options.word("mask", _MASKS), options.type("mdt")
        sequences = Sequences.read(options, q, k)
        mask_type, scale = type if mask in MASK_BUFFERS else None, options.read("sm-scale", _scale)
        if isinstance(scale, float) and isclose(scale, _usual_scale(q), rel_tol=1e-12):
            scale = None  # D ** -0.5 and 1 / sqrt(D) may differ in a double's last bit.
        return cls(query, dst, key, value, mask, mask_type, sequences, scale, tuple(new))

    @property
    def variable_keys(self) -> bool:
        """Whether the call says how many keys are in use."""
        return self.sequences.keys != "all"

    @property
    def by_sequence(self) -> bool:
        """Whether a sequence has its own length or place, or is appended to."""
        own = self.sequences.inputs.keys() - {"key_length"} or self.sequences.keys == "lengths"
        return bool(own or self.new)

    @property
    def scales_whole_heads(self) -> bool:
        """Whether there are scales, each the same along a head, and no zero points."""
        scales, channels = self.attributes.scales, {"query": 3, **CHANNELS}
        varying = any(each.mask >> channels[each.argument] & 1 for each in scales)
        return bool(scales) and not (varying or self.attributes.zero_points)

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.keys.shape[3] * (self.sequences.pages or 1)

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
        if self.by_sequence and (dropout or self.inplace):
            raise UnsupportedError("a cache or a packed batch takes neither dropout nor --inplace")
        if self.mask_type and (self.sequences.packed or self.sequences.keys == "packed"):
            raise ConflictError(f"packed sequences take a causal mask or none, not {self.mask}")
        if self.new:
            self._check_append()

    def _check_append(self) -> None:
        if self.sequences.keys == "packed":
            raise ConflictError("packed keys have no room to append to; use --keys=lengths")
        for name in CHANNELS:
            spec, scales = self.inputs[name], self.inputs.get(f"{name}_scales")
            if spec.type.bits < 8 or (spec.type.is_integer and spec.type is not DType.S8):
                raise UnsupportedError(f"--append stores floats or s8, not {spec.type}")
            if spec.layout.blocks or f"{name}_zero_points" in self.inputs:
                raise UnsupportedError(f"--append takes no blocks or zero points of {name}")
            each = tuple(1 if d == CHANNELS[name] else n for d, n in enumerate(spec.shape))
            if f"{name}_scales" in self.outputs and scales != TensorSpec.plain(each, DType.F32):
                raise UnsupportedError(
                    "--append computes one f32 scale for each token and head: "
                    "give --attr-scales=key:11+value:7, or scales that all tokens share"
                )

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """An append also writes the scales that differ from token to token."""
        if not self.new:
            return {"dst": self.dst}
        tokens = {"key": 0b1000, "value": 0b0100}
        scaled = (q.argument for q in self.attributes.scales if q.mask & tokens.get(q.argument, 0))
        names = *CHANNELS, *(f"{name}_scales" for name in scaled)
        return {"dst": self.dst, **{name: self.inputs[name] for name in names}}

    def canonical(self) -> Self:
        dropout = self.attributes.dropout and Dropout(0.5, 0, 0, "undef")
        problem = super().canonical()
        return replace(problem, attributes=replace(problem.attributes, dropout=dropout))

    def for_backward(self, options: Options, direction: str) -> Self:
        given = self.sequences.write() | {"append": "true" if self.new else ""}
        if used := [f"--{name}={value}" for name, value in given.items() if value]:
            raise UnsupportedError(f"backward propagation under {used[0]} is not supported")
        return self

    def write(self) -> tuple[dict[str, str], str]:
        specs, scale = (self.src, self.keys, self.values, self.dst), self.sm_scale
        strides = strides_text(*specs)
        if list(self.new) not in ([], _like_query(self.src, self.values.shape)):
            own = dims_text(*(spec.layout.strides for spec in self.new))
            strides = f"{strides or ':::'}:{own}"
        options = {
            "dt": types_text(*specs),
            **{name: tag_text(spec) for name, spec in zip(_TAGS, specs, strict=True)},
            "strides": strides,
            "mask": "" if self.mask == "none" else self.mask,
            "mdt": self.mask_type or "",
            **self.sequences.write(),
            "append": "true" if self.new else "",
            "sm-scale": (scale or "") if scale is None or scale == "runtime" else real_text(scale),
        }
        return options, dims_text(*(spec.shape for spec in specs[:3]))

    @property
    def operands(self) -> dict[str, TensorSpec]:
        operands = {"query": self.src, "key": self.keys, "value": self.values}
        operands |= dict(zip(("new_key", "new_value"), self.new, strict=False))
        if self.mask_type:
            shape = masks.apply(MASK_BUFFERS[self.mask], (*self.src.shape[:3], self.capacity))
            operands["mask"] = TensorSpec.plain(shape, self.mask_type)
        operands |= self.sequences.inputs
        if self.sm_scale == "runtime":
            operands["sm_scale"] = TensorSpec.plain((1,), DType.F32)
        return operands | dropout_inputs(self.attributes)

    @property
    def operations(self) -> int:
        """Of both products, for the scores that a causal mask leaves, if sequences are alike."""
        (samples, heads, queries, head_size), keys = self.src.shape, self.capacity
        count = max(1, typical(self.sequences.count))
        if self.sequences.packed:
            samples, queries = count, -(-queries // count)
        keys = -(-keys // count) if self.sequences.keys == "packed" else keys
        scores = queries * keys
        if self.mask.startswith("causal"):
            side = smaller(queries, keys)
            hidden_side = keys if self.mask == "causal_top_left" else queries
            scores -= side * (side - 1) // 2 + (hidden_side - side) * side
        return 2 * samples * heads * scores * (head_size + self.dst.shape[3])

    @property
    def measures(self) -> tuple[int, ...]:
        """Decoding one token wants other code than a prompt does, whatever the work.

        A packed batch may hold both.
        """
        return (self.operations,) if self.sequences.packed else (self.src.shape[2], self.operations)

    @property
    def backward_operations(self) -> int:
        """Three products over the head size of the keys, and two over that of the values."""
        head_size, width = self.src.shape[3], self.dst.shape[3]
        return self.operations // max(1, head_size + width) * (3 * head_size + 2 * width)


def _like_query(query: TensorSpec, value: Shape) -> list[TensorSpec]:
    """New keys and values, in the order of the query's dimensions."""
    samples, _, tokens, head_size = query.shape
    shapes = (samples, value[1], head_size, tokens), (samples, value[1], tokens, value[3])
    orders = [(0, 1, 3, 2)[d] for d in query.order], query.order
    return [
        TensorSpec(shape, query.type, tags.layout(tags.write(order), shape))
        for shape, order in zip(shapes, orders, strict=True)
    ]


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
    if k[0] != v[0]:
        return "their batch sizes differ"
    if k[1] != v[1] or k[1] == 0 or q[1] % k[1]:
        return f"key and value need the same number of heads, which must divide {q[1]}"
    return ""
