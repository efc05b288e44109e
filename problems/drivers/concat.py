"""Tensors joined along one axis."""

from dataclasses import dataclass
from typing import Self

from tilewright.problems import descriptors, values
from tilewright.problems.drivers.sources import ManySources
from tilewright.problems.errors import ConflictError
from tilewright.problems.options import Options, settings, types_text
from tilewright.problems.quantization import SCALES, Kind


@dataclass(frozen=True)
class Concat(ManySources):
    driver = "concat"
    defaults = settings("sdt=f32 ddt=f32 stag=abx dtag=undef axis=1")
    takes_post_ops = False

    axis: int

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        shapes = descriptors.shapes(descriptor, None, "SRC0:SRC1...")
        axis = options.axis(shapes[0])
        before, after = shapes[0][:axis], shapes[0][axis + 1 :]
        for shape in shapes:
            if shape != (*before, shape[axis], *after):
                raise ConflictError(
                    f"{values.dims_text(shapes[0])} and {values.dims_text(shape)} may differ "
                    f"only on axis {axis}"
                )
        result = (*before, sum(shape[axis] for shape in shapes), *after)
        return cls(**cls.read_tensors(options, shapes, result), axis=axis)

    def write(self) -> tuple[dict[str, str], str]:
        options = self.type_and_tag_options()
        options |= {"sdt": types_text(*self.sources), "axis": str(self.axis)}
        return options, values.dims_text(*(spec.shape for spec in self.sources))

    def quantizable(self, kind: Kind) -> dict[str, str]:
        return {name: f"m{name}" for name in self.operands} if kind is SCALES else {}
