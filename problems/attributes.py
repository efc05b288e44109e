"""What a problem adds to its primitive: quantization, post-ops and math modes."""

from dataclasses import dataclass

from tilewright.problems.dtypes import DType


@dataclass(frozen=True)
class Quantizer:
    """The scales, or the zero points, of one argument."""

    argument: str
    type: DType
    mask: int = 0
    groups: tuple[int, ...] = ()
    value: float | None = None


@dataclass(frozen=True)
class EltwiseOp:
    alg: str
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class BinaryOp:
    """`running value <alg> post_op<i>`."""

    alg: str
    type: DType
    mask: int = 0
    tag: str = "any"


@dataclass(frozen=True)
class SelectOp:
    """The running value where `post_op<i>_condition` is non-zero, otherwise `post_op<i>`."""

    type: DType
    mask: int
    condition_mask: int
    tag: str = "any"
    condition_tag: str = "any"


@dataclass(frozen=True)
class SumOp:
    """Adds `scale * (old dst - zero_point)`; `type` reads the old bits as another type."""

    scale: float = 1.0
    zero_point: int = 0
    type: DType | None = None


@dataclass(frozen=True)
class PReluOp:
    """Multiplies negative values by `post_op<i>`."""

    mask: int = 0


PostOp = EltwiseOp | BinaryOp | SelectOp | SumOp | PReluOp


@dataclass(frozen=True)
class Attributes:
    scales: tuple[Quantizer, ...] = ()
    zero_points: tuple[Quantizer, ...] = ()
    post_ops: tuple[PostOp, ...] = ()
    fpmath: str = "strict"
    fpmath_on_integers: bool = False
    acc_mode: str = "strict"
