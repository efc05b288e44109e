"""An operation on two tensors, either of which may broadcast."""

from dataclasses import dataclass
from typing import Self

from tilewright.problems import descriptors, post_ops, tags, values
from tilewright.problems.drivers.sources import ManySources
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.options import Options, settings
from tilewright.problems.quantization import SCALES, Kind
from tilewright.problems.tensor import TensorSpec


@dataclass(frozen=True)
class Binary(ManySources):
    """`src0 <alg> src1`. `select` gives src0 where the s8 input `src2` is non-zero, else src1."""

    driver = "binary"
    defaults = settings("sdt=f32 ddt=f32 stag=abx:any dtag=any alg=add inplace=false")

    alg: str

    @property
    def needs_doubles(self) -> bool:
        """Without scales or post-ops, an operation on s32 or f64 is exact."""
        plain = not self.attributes.post_ops and not self.attributes.scales
        return plain and any(spec.type in (DType.S32, DType.F64) for spec in self.sources)

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        first, second = descriptors.shapes(descriptor, 2, "SRC0:SRC1")
        result = descriptors.broadcast(first, second)
        if result is None:
            raise InputError(
                f"{values.dims_text(first)} and {values.dims_text(second)} do not broadcast: "
                "sizes must be equal or 1, and a shorter shape gets trailing 1s"
            )
        alg = options.word("alg", (*post_ops.BINARY, "select"), prefix="binary_")
        return cls(**cls.read_tensors(options, (first, second), result), alg=alg)

    def write(self) -> tuple[dict[str, str], str]:
        shapes = (spec.shape for spec in self.sources)
        return self.type_and_tag_options() | {"alg": self.alg}, values.dims_text(*shapes)

    @property
    def operands(self) -> dict[str, TensorSpec]:
        condition = TensorSpec(self.dst.shape, DType.S8, tags.like(self.src, self.dst.shape))
        return super().operands | ({"src2": condition} if self.alg == "select" else {})

    def quantizable(self, kind: Kind) -> dict[str, str]:
        return {"src0": "src", "src1": "src1"} if kind is SCALES else {}
