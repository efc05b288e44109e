"""Grouped matmul, for mixtures of experts: each run of rows has weights of its own."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

from tilewright.problems import masks, values
from tilewright.problems.drivers.contraction import ContractionProblem, has_variable_weights
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError, UnsupportedError
from tilewright.problems.options import Options, tag_text
from tilewright.problems.sizes import Size
from tilewright.problems.tensor import TensorSpec

_FORM = "0:GROUPS:ROWS+ROWS..."


@dataclass(frozen=True)
class Grouped(ContractionProblem):
    """[M, K] times [G, K, N], with a bias [G, N]. A call's `offsets` say where its groups end.

    The last group runs to row M whatever its offset. `sizes` are those that are tuned for. If M
    is known only at run time they are proportions, which are scaled to the rows of any one call.
    """

    driver = "grouped"

    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        rows, total = self.src.shape[0], sum(self.sizes)
        if not isinstance(rows, Size) and total not in (0, rows):
            ends = [0, *(end * rows // total for end in accumulate(self.sizes))]
            object.__setattr__(self, "sizes", tuple(b - a for a, b in pairwise(ends)))

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        shapes = [values.dims(part) for part in descriptor.split(":")]
        if list(map(len, shapes)) != [2, 3] or shapes[0][1] != shapes[1][1]:
            raise InputError("a grouped matmul is MxK:GxKxN")
        (rows, _), (groups, _, columns) = shapes
        sizes = options.read("grouped", _sizes)
        fits = any(sizes) if isinstance(rows, Size) else sum(sizes) == rows
        if len(sizes) != groups or not fits:
            raise ConflictError(
                f"--grouped has {len(sizes)} groups of {sum(sizes)} rows in all, "
                f"but the shapes have {groups} and {rows}"
            )
        tags, types = ("stag", "wtag", "dtag"), options.types("dt", 3)
        src, wei, dst = map(options.tensor, tags, (*shapes, (rows, columns)), types)
        bias = None
        if options["bia-dt"] != "undef":
            bias = TensorSpec.plain((groups, columns), options.type("bia-dt"))
        return cls(src, dst, wei, bias, has_variable_weights(options), sizes)

    def write(self) -> tuple[dict[str, str], str]:
        grouped = f"0:{len(self.sizes)}:{'+'.join(map(str, self.sizes))}"
        options = {"grouped": grouped, **self.common_options("abx")}
        return options, values.dims_text(self.src.shape, self.wei.shape)

    @property
    def spelling(self) -> str:
        return "matmul"

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return super().operands | {"offsets": TensorSpec.plain((len(self.sizes),), DType.S32)}

    @property
    def operations(self) -> int:
        return 2 * self.products * self.src.shape[0] * self.src.shape[1] * self.dst.shape[1]

    def policies(self, argument: str) -> dict[str, int]:
        own = {"per_oc": 0b101, "per_ocic": 0b111, "per_tensor": 0b111}
        return masks.POLICIES | own if argument == "wei" else masks.POLICIES

    def validate(self) -> None:
        super().validate()
        tensors = {**self.inputs, **self.outputs}
        for name, spec in tensors.items():
            whole_bytes = spec.shape[0] == 1 or spec.layout.strides[0] * spec.type.bits % 8 == 0
            if spec.layout.blocks or not spec.span or not whole_bytes:
                raise UnsupportedError(
                    f"grouped matmul needs a plain {name}, not empty, whose groups start on a byte"
                )
            by_row = name not in ("bia", "offsets", "gate") and not name.startswith("wei")
            if by_row and (tag_text(spec) or spec.shape[0] not in (1, self.src.shape[0])):
                raise UnsupportedError(f"grouped matmul needs a row-major {name}, with every row")
        if 4 in (self.src.type.bits, self.dst.type.bits):
            raise UnsupportedError("grouped matmul takes no 4-bit src or dst")


def _sizes(text: str) -> tuple[int, ...]:
    dim, count, sizes, _ = values.fields(text, 4, _FORM)
    if values.integer(dim):
        raise UnsupportedError("only the rows, dimension 0, can be grouped")
    found = tuple(map(values.integer, sizes.split("+")))
    if len(found) != values.integer(count, least=1):
        raise InputError(f"{count} groups need as many sizes, not {len(found)}")
    return found
