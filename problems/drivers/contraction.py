"""What matmul, inner product and convolution share: weights, a bias and their types."""

from dataclasses import dataclass, replace
from typing import Self

from tilewright.problems import masks
from tilewright.problems.attributes import GateOp
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError
from tilewright.problems.options import Options, settings, tag_text, types_text
from tilewright.problems.primitive import Primitive
from tilewright.problems.tensor import TensorSpec

DEFAULTS = settings("dt=f32 bia-dt=undef stag=any wtag=any dtag=any weights=constant")


@dataclass(frozen=True)
class ContractionProblem(Primitive):
    """`dst = src * wei + bias`. Weights are constant unless `variable_weights` is set."""

    takes_scales = ("src", "wei", "dst")
    takes_zero_points = ("src", "wei", "dst")

    wei: TensorSpec
    bias: TensorSpec | None
    variable_weights: bool

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return {"src": self.src, "wei": self.wei} | ({"bia": self.bias} if self.bias else {})

    @property
    def constants(self) -> tuple[str, ...]:
        if self.variable_weights:
            return ()
        return tuple(
            n for n in ("wei", "wei_scales", "wei_zero_points", "gate") if n in self.inputs
        )

    @property
    def products(self) -> int:
        """Two under a gate post-op, and otherwise one."""
        return 1 + any(isinstance(op, GateOp) for op in self.attributes.post_ops)

    def post_op_inputs(self, index: int) -> dict[str, TensorSpec]:
        is_gate = isinstance(self.attributes.post_ops[index], GateOp)
        return {"gate": self.wei} if is_gate else super().post_op_inputs(index)

    def in_place_weights(self) -> Self:
        return replace(self, variable_weights=True)

    def canonical(self) -> Self:
        problem = super().canonical()
        if self.variable_weights:
            return problem
        return replace(problem, wei=TensorSpec.plain(self.wei.shape, self.wei.type))

    def policies(self, argument: str) -> dict[str, int]:
        if argument == "wei":
            return {"common": 0, "host_scalar": 0, "per_oc": 1}
        return masks.POLICIES

    def validate(self) -> None:
        src, wei, dst = self.src.type, self.wei.type, self.dst.type
        if DType.S32 in (src, wei) or {src, dst} & {DType.S4, DType.U4}:
            raise ConflictError(f"{self.driver} has no form with the types {src}:{wei}:{dst}")
        if self.products > 1:
            quantized = any(q.argument != "dst" for q in self.attributes.scales)
            if quantized or src is not wei or src not in (DType.BF16, DType.F16, DType.F32):
                raise ConflictError(
                    "the gate post-op needs src and wei of one float type, unscaled"
                )
        if src.is_integer and not wei.is_integer:
            raise ConflictError(f"a src of {src} needs integer weights, not {wei}")
        if wei.is_integer and not src.is_integer and not self.attributes.fpmath_on_integers:
            mode = src if src in (DType.BF16, DType.F16) else "strict"
            raise ConflictError(f"{wei} weights under a {src} src need --attr-fpmath={mode}:true")

    def common_options(self, activations: str) -> dict[str, str]:
        """The options of DEFAULTS, where the tag `any` of src and dst stands for `activations`."""
        return {
            "dt": types_text(self.src, self.wei, self.dst),
            "bia-dt": self.bias.type if self.bias else "",
            "stag": tag_text(self.src, activations),
            "wtag": tag_text(self.wei),
            "dtag": tag_text(self.dst, activations),
            "weights": "variable" if self.variable_weights else "",
        }


def has_variable_weights(options: Options) -> bool:
    return options.word("weights", ("constant", "variable")) == "variable"


def channel_bias(options: Options, channels: int) -> TensorSpec | None:
    """The bias of a layer with a direction: FWD_B forces one, and otherwise `--bia-dt` decides."""
    if options.direction() == "fwd_b":
        wide = options.types("dt", 3)[0] == DType.F64
        return TensorSpec.plain((channels,), DType.F64 if wide else DType.F32)
    if options["bia-dt"] == "undef":
        return None
    return TensorSpec.plain((channels,), options.type("bia-dt"))
