"""A channel shuffle: one axis, read as a matrix, is transposed."""

from dataclasses import dataclass
from typing import Self

from tilewright.problems import values
from tilewright.problems.errors import ConflictError
from tilewright.problems.options import Options, settings, tag_text
from tilewright.problems.primitive import BOTH, DATA, Primitive


@dataclass(frozen=True)
class Shuffle(Primitive):
    """Along an axis of size C, `dst[j * (C // group) + i] = src[i * group + j]`."""

    driver = "shuffle"
    defaults = settings("dir=FWD_D dt=f32 tag=abx group=1 axis=1")
    takes_post_ops = False
    directions = (DATA, BOTH)

    axis: int
    group: int

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        options.direction()
        data = options.tensor("tag", values.dims(descriptor), options.type("dt"))
        axis = options.axis(data.shape)
        group = options.read("group", lambda text: values.integer(text, least=1))
        if data.shape[axis] % group:
            raise ConflictError(
                f"--group={group} does not divide {data.shape[axis]}, axis {axis} of {descriptor}"
            )
        return cls(data, data, axis, group)

    def write(self) -> tuple[dict[str, str], str]:
        options = {
            "dir": "FWD_I",
            "dt": self.src.type,
            "tag": tag_text(self.src),
            "group": str(self.group),
            "axis": str(self.axis),
        }
        return options, values.dims_text(self.src.shape)
