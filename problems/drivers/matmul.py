"""Matrix multiplication, with batch dimensions that broadcast."""

from dataclasses import dataclass
from math import prod
from typing import Self

from tilewright.problems import descriptors, masks, values
from tilewright.problems.drivers.contraction import (
    DEFAULTS,
    ContractionProblem,
    has_variable_weights,
)
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.options import Options, settings, strides_text
from tilewright.problems.quantization import REDUCTIONS, Kind
from tilewright.problems.tensor import TensorSpec


@dataclass(frozen=True)
class Matmul(ContractionProblem):
    """[batch x] M x K times [batch x] K x N. The bias has the rank of dst.

    `runtime_dims_masks` marks the dimensions of src and wei that are known only at the call.
    """

    driver = "matmul"
    defaults = DEFAULTS | settings("bia_mask=2 strides= runtime_dims_masks=0 encoding= grouped=")

    runtime_dims_masks: tuple[int, int] = (0, 0)

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        a, b = descriptors.shapes(descriptor, 2, "MxK:KxN")
        both = f"src {values.dims_text(a)} and wei {values.dims_text(b)}"
        if len(a) < 2:
            raise InputError(f"{both} need two dimensions at least, as in MxK:KxN")
        if a[-1] != b[-2]:
            raise InputError(f"{both} disagree on K: {a[-1]} and {b[-2]}")
        batch = descriptors.broadcast(a[:-2], b[:-2])
        if batch is None:
            raise InputError(f"the batch dimensions of {both} do not broadcast")
        shapes, types = (a, b, (*batch, a[-2], b[-1])), options.types("dt", 3)
        src, wei, dst = (
            options.strided(tag, options.tensor(tag, shapes[i], types[i]), (i, 3), "any")
            for i, tag in enumerate(("stag", "wtag", "dtag"))
        )
        bias = None
        if options["bia-dt"] != "undef":
            shape = masks.apply(options.read("bia_mask", values.integer), dst.shape)
            bias = TensorSpec.plain(shape, options.type("bia-dt"))
        parts = options.parts("runtime_dims_masks", 2)
        first, second = options.read(
            "runtime_dims_masks", lambda _: [values.integer(p or "0") % 2 ** len(a) for p in parts]
        )
        return cls(src, dst, wei, bias, has_variable_weights(options), (first, second))

    def write(self) -> tuple[dict[str, str], str]:
        runtime = self.runtime_dims_masks
        options = self.common_options("abx") | {
            "bia_mask": str(masks.of(self.bias.shape)) if self.bias else "",
            "strides": strides_text(self.src, self.wei, self.dst),
            "runtime_dims_masks": f"{runtime[0]}:{runtime[1]}" if any(runtime) else "",
        }
        return options, values.dims_text(self.src.shape, self.wei.shape)

    @property
    def operations(self) -> int:
        return 2 * prod(self.dst.shape) * self.src.shape[-1]

    def quantizable(self, kind: Kind) -> dict[str, str]:
        return {"src": "src"} if kind is REDUCTIONS else super().quantizable(kind)

    def policies(self, argument: str) -> dict[str, int]:
        if argument == "post_op":
            return masks.POLICIES
        last = 1 << len(self.dst.shape) - 1
        return {
            "common": 0,
            "host_scalar": 0,
            "per_oc": last,
            "per_dim_1": last,
            "per_ocic": last | last >> 1,
            "per_tensor": masks.ALL,
        }

    def validate(self) -> None:
        super().validate()
        if self.attributes.precomputed_reductions and not self.src.type.is_integer:
            raise ConflictError(f"precomputed reductions need an integer src, not {self.src.type}")
