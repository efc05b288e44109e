"""Quantization by scales that come from the values themselves. oneDNN has no such driver."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tilewright.problems import descriptors, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.options import Options, settings, strides_text
from tilewright.problems.primitive import Primitive
from tilewright.problems.tensor import Shape, TensorSpec


@dataclass(frozen=True)
class DynamicQuantize(Primitive):
    """The descriptor is SRC:SCALES. Values share a scale along the dimensions in which SCALES is 1.

    Under `symmetric`, the greatest magnitude becomes the greatest value of dst. Under `asymmetric`,
    the range of the values and 0 fills a dst of u8. `onnx` is slower, and gives the very bytes of
    DynamicQuantizeLinear: it divides by the scale, and rounds before it adds the zero point.
    The outputs are dst, `dst_scales` and, unless it is symmetric, `dst_zero_points`.
    """

    driver = "dynamic_quantize"
    defaults = settings("sdt=f32 ddt=u8 stag=abx dtag=any strides= alg=asymmetric")
    takes_post_ops = False

    scales: Shape
    alg: str

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        shape, scales = descriptors.shapes(descriptor, 2, "SRC:SCALES")
        if descriptors.broadcast(scales, shape) != shape:
            raise InputError(
                f"the scales {values.dims_text(scales)} do not fit {values.dims_text(shape)}: "
                "each size must stay or become 1"
            )
        src = options.tensor("stag", shape, options.type("sdt"))
        src = options.strided("stag", src, (0, 1), "abx")
        dst = options.tensor("dtag", shape, options.type("ddt"), any=src)
        alg = options.word("alg", ("asymmetric", "symmetric", "onnx"))
        if src.type not in (DType.F32, DType.BF16, DType.F16):
            raise ConflictError(f"{cls.driver} takes a src of f32, bf16 or f16, not {src.type}")
        if dst.type is not DType.U8 and (dst.type is not DType.S8 or alg != "symmetric"):
            raise ConflictError(f"dst must be u8, or s8 under --alg=symmetric, not {dst.type}")
        return cls(src, dst, scales, alg)

    def write(self) -> tuple[dict[str, str], str]:
        options = self.type_and_tag_options() | {"strides": strides_text(self.src), "alg": self.alg}
        return options, values.dims_text(self.src.shape, self.scales)

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        outputs = {"dst": self.dst, "dst_scales": TensorSpec.plain(self.scales, DType.F32)}
        zeros = {"dst_zero_points": TensorSpec.plain(self.scales, self.dst.type)}
        return outputs if self.alg == "symmetric" else outputs | zeros

    @property
    def axes(self) -> tuple[int, ...]:
        """The dimensions along which values share a scale."""
        return tuple(d for d, size in enumerate(self.src.shape) if size != self.scales[d])
