"""PReLU: negative values times a learned slope."""

from dataclasses import dataclass
from typing import Self

from tilewright.problems import descriptors, values
from tilewright.problems.errors import InputError
from tilewright.problems.options import Options, settings, tags_text
from tilewright.problems.primitive import BOTH, DATA, Primitive
from tilewright.problems.tensor import TensorSpec


@dataclass(frozen=True)
class PRelu(Primitive):
    """The slopes, `wei`, have the rank of src and broadcast over it."""

    driver = "prelu"
    defaults = settings("dir=FWD_D sdt=f32 stag=abx:any")
    takes_post_ops = False
    directions = (DATA, BOTH)

    wei: TensorSpec

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        options.direction()
        data, slopes = descriptors.shapes(descriptor, 2, "SRC:WEI")
        if descriptors.broadcast(slopes, data) != data:
            raise InputError(
                f"wei {values.dims_text(slopes)} does not broadcast to src {values.dims_text(data)}"
            )
        types = options.types("sdt", 2)
        src = options.tensor("stag", data, types[0], part=(0, 2))
        return cls(src, src, options.tensor("stag", slopes, types[1], any=src, part=(1, 2)))

    def saved(self, direction: str) -> tuple[str, ...]:
        return ("src", "wei")

    def write(self) -> tuple[dict[str, str], str]:
        options = {
            "dir": "FWD_I",
            "sdt": f"{self.src.type}:{self.wei.type}",
            "stag": tags_text(self.src, self.wei),
        }
        return options, values.dims_text(self.src.shape, self.wei.shape)

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return {"src": self.src, "wei": self.wei}
