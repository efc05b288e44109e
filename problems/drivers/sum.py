"""A weighted sum of tensors of one shape."""

from dataclasses import dataclass, replace
from typing import Self

from tilewright.problems import values
from tilewright.problems.drivers.sources import ManySources
from tilewright.problems.dtypes import DType
from tilewright.problems.options import Options, settings
from tilewright.problems.tensor import TensorSpec


@dataclass(frozen=True)
class Sum(ManySources):
    """Every source has an input `src<i>_scales`, whose default, if any, is in `scales`."""

    driver = "sum"
    defaults = settings("sdt=f32:f32 ddt=f32 stag=abx dtag=undef scales=1 inplace=false")
    takes_post_ops = False

    scales: tuple[float | None, ...]

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        shape, count = values.dims(descriptor), options["sdt"].count(":") + 1
        parts = options.parts("scales", count)
        scales = options.read("scales", lambda _: tuple(map(values.real_or_runtime, parts)))
        return cls(**cls.read_tensors(options, [shape] * count, shape), scales=scales)

    def write(self) -> tuple[dict[str, str], str]:
        scales = "" if set(self.scales) == {1} else ":".join(map(values.real_text, self.scales))
        return self.type_and_tag_options() | {"scales": scales}, values.dims_text(self.src.shape)

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return super().operands | {
            f"src{index}_scales": TensorSpec.plain((1,) * len(self.src.shape), DType.F32, scale)
            for index, scale in enumerate(self.scales)
        }

    def canonical(self) -> Self:
        return replace(super().canonical(), scales=(1.0,) * len(self.scales))
