"""The text of scales, zero points and precomputed reductions, and the tensors that hold them."""

from dataclasses import dataclass
from math import isinf

from tilewright.problems import masks, values
from tilewright.problems.attributes import Quantizer
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.tensor import Shape, TensorSpec

_FORM = "ARG:common[:VALUE[:DT]] or ARG:MASK[:DT[:G0xG1]]"


@dataclass(frozen=True)
class Kind:
    """One attribute of this form. The first of `types` is the default."""

    field: str
    types: tuple[DType, ...]
    neutral: float

    @property
    def option(self) -> str:
        return "attr-" + self.field.replace("_", "-")


SCALES = Kind(
    "scales", (DType.F32, DType.BF16, DType.F16, DType.E8M0, DType.F8_E5M2, DType.F8_E4M3), 1.0
)
ZERO_POINTS = Kind("zero_points", (DType.S32, DType.S8, DType.U8, DType.S4, DType.U4), 0.0)
REDUCTIONS = Kind("precomputed_reductions", (DType.S32,), 0.0)
KINDS = (SCALES, ZERO_POINTS, REDUCTIONS)


def read(kind: Kind, argument: str, text: str, shape: Shape, policies: dict[str, int]) -> Quantizer:
    """One entry, from its mask on, for an argument of this shape."""
    policy, first, second = values.fields(text, 3, _FORM)
    if policy.lower() in ("mx", "dynamic_fp"):
        return _computed(kind, argument, policy.lower(), first, second, shape)
    if not policy:
        raise InputError(f"{argument} has no mask or policy; the form is {_FORM}")
    written = masks.read(policy, policies)
    if written == 0:
        type = _type(kind, second)
        return Quantizer(argument, type, value=_value(kind, first, type))
    if first[:1].isdigit() or first == values.RUNTIME:
        raise InputError(f"only a common {argument} takes a value; the form is {_FORM}")
    mask = written & (1 << len(shape)) - 1
    if not mask:
        raise ConflictError(
            f"mask {written} names no dimension of {argument}, {values.dims_text(shape)}"
        )
    groups = _groups(argument, second, mask, shape) if second else ()
    return Quantizer(argument, _type(kind, first), mask, groups)


def write(kind: Kind, quantizer: Quantizer) -> str:
    """The entry from its mask on, with trailing defaults left out."""
    type = "" if quantizer.type == kind.types[0] else quantizer.type
    if quantizer.groups:
        groups = values.dims_text(quantizer.groups)
        return f"{quantizer.rule or quantizer.mask}:{quantizer.type}:{groups}"
    if quantizer.mask:
        return f"{quantizer.mask}:{type}".rstrip(":")
    if type or quantizer.value != kind.neutral:
        return f"common:{values.real_text(quantizer.value)}:{type}".rstrip(":")
    return "common"


def tensor(quantizer: Quantizer, shape: Shape) -> TensorSpec:
    groups = (1,) * (len(shape) - len(quantizer.groups)) + quantizer.groups
    counts = tuple(size // group for size, group in zip(shape, groups, strict=True))
    return TensorSpec.plain(masks.apply(quantizer.mask, counts), quantizer.type, quantizer.value)


def _computed(kind: Kind, name: str, rule: str, type: str, groups: str, shape: Shape) -> Quantizer:
    wanted, usual = (DType.E8M0, "1x32") if rule == "mx" else (DType.F8_E4M3, "1x16")
    if kind is not SCALES or values.dtype(type or wanted) is not wanted:
        raise ConflictError(f"{rule} is for scales of the type {wanted}")
    mask = (1 << len(shape)) - 1
    sizes = _groups(name, groups or usual, mask, shape) or (1, 1)
    return Quantizer(name, wanted, mask, sizes, rule=rule if name == "dst" else "")


def _type(kind: Kind, text: str) -> DType:
    type = values.dtype(text) if text else kind.types[0]
    if type not in kind.types:
        raise InputError(f"the type must be one of {', '.join(kind.types)}, not {type}")
    return type


def _value(kind: Kind, text: str, type: DType) -> float | None:
    value = values.real_or_runtime(text) if text else kind.neutral
    if value is None:
        return None
    if type.is_integer:
        least, greatest = type.limits
        if not (value.is_integer() and least <= value <= greatest):
            raise InputError(f"{text} is not a whole number from {least} to {greatest} ({type})")
    elif value < 0 or isinf(value):
        raise InputError(f"a scale must be finite and not negative, but is {text}")
    return value


def _groups(argument: str, text: str, mask: int, shape: Shape) -> Shape:
    groups = values.dims(text)
    if len(groups) != 2 or 0 in groups:
        raise InputError(f"groups are two positive sizes such as 32x1, not {text}")
    if len(shape) < 2 or any(size % group for size, group in zip(shape[-2:], groups, strict=True)):
        raise ConflictError(
            f"groups of {text} do not divide the last two dimensions of {argument}, "
            f"{values.dims_text(shape)}"
        )
    for dim, group in enumerate(groups, len(shape) - 2):
        if group not in (1, shape[dim]) and not mask >> dim & 1:
            raise ConflictError(
                f"{argument} has groups of {group} along dimension {dim}, "
                f"so its mask must be {mask | 1 << dim}, not {mask}"
            )
    groups = masks.apply(mask >> len(shape) - 2, groups)
    return () if groups == (1, 1) else groups
