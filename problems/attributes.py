"""What a problem adds to its primitive: quantization, post-ops and math modes."""

from dataclasses import dataclass
from typing import Literal

from tilewright.problems.dtypes import DType


@dataclass(frozen=True)
class Quantizer:
    """The scales, the zero points or the precomputed sums of one argument.

    Bit d of `mask` is set if they vary along dimension d. `groups` is empty, or says how many
    elements share a value along each of the last two dimensions. `value` needs a mask of 0,
    and is the default of the argument; if it is None, every call must give one.
    Scales of dst that have a `rule`, `mx` or `dynamic_fp`, are computed and are an output.
    """

    argument: str
    type: DType
    mask: int = 0
    groups: tuple[int, ...] = ()
    value: float | None = None
    rule: str = ""


@dataclass(frozen=True)
class Dropout:
    """The three numbers are the defaults, if any, of arguments. A `tag` of undef means no mask."""

    probability: float | None
    seed: int | None
    offset: int | None
    tag: str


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


@dataclass(frozen=True)
class DepthwiseOp:
    """A depthwise convolution by `post_op<i>`, plus `post_op<i>_bias`, into a dst of `type`."""

    kernel: int
    stride: int
    padding: int
    type: DType


@dataclass(frozen=True)
class GateOp:
    """Multiplies by a second product, src times the weights `gate`, after its `activation`."""

    activation: EltwiseOp | None = None


PostOp = EltwiseOp | BinaryOp | SelectOp | SumOp | PReluOp | DepthwiseOp | GateOp


@dataclass(frozen=True)
class Attributes:
    scales: tuple[Quantizer, ...] = ()
    zero_points: tuple[Quantizer, ...] = ()
    post_ops: tuple[PostOp, ...] = ()
    fpmath: str = "strict"
    fpmath_on_integers: bool = False
    acc_mode: str = "strict"
    precomputed_reductions: tuple[Quantizer, ...] = ()
    dropout: Dropout | None = None
    rounding_seed: int | Literal["runtime"] | None = None
    """Set if dst is rounded stochastically."""
