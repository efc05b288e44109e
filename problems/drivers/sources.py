"""What binary, concat and sum share: several sources, called src0, src1 and so on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.problems.options import Options, tag_text, tags_text
from tilewright.problems.primitive import Primitive
from tilewright.problems.tensor import Shape, TensorSpec


@dataclass(frozen=True)
class ManySources(Primitive):
    """`src` is the first of `sources`. The tag `any` follows it."""

    others: tuple[TensorSpec, ...]

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return (self.src, *self.others)

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return {f"src{index}": spec for index, spec in enumerate(self.sources)}

    @staticmethod
    def read_tensors(options: Options, shapes: Sequence[Shape], result: Shape) -> dict[str, Any]:
        count = len(shapes)
        types = options.types("sdt", count)
        src = options.tensor("stag", shapes[0], types[0], part=(0, count))
        return {
            "src": src,
            "others": tuple(
                options.tensor("stag", shapes[index], types[index], any=src, part=(index, count))
                for index in range(1, count)
            ),
            "dst": options.tensor("dtag", result, options.type("ddt"), any=src),
        }

    def type_and_tag_options(self) -> dict[str, str]:
        return {
            "sdt": ":".join(spec.type for spec in self.sources),
            "ddt": self.dst.type,
            "stag": tags_text(*self.sources),
            "dtag": tag_text(self.dst, self.src),
        }
