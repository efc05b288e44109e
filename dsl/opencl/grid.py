"""A launch on an OpenCL device. A block is a work-group, and a warp is a sub-group."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tvm import tirx

from tilewright.dsl.expr import Expr, cast, type_of, vector_type
from tilewright.dsl.gpu import grid
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.statements import Registers, as_operand, when
from tilewright.dsl.opencl.builtins import bits_as, result, run, spelled, value, vector
from tilewright.dsl.opencl.storage import PlainStorage
from tilewright.problems.errors import InputError


@dataclass(eq=False)
class Grid(grid.Grid):
    """OpenCL promises no sub-groups, so a warp is one thread unless the target is an Xe."""

    warp_size, storage = 1, PlainStorage()

    definitions: dict[str, str] = field(default_factory=dict, repr=False)

    def load(
        self, space: str, address: Expr, count: int = 1, type: str = "uint32", where: Expr = None
    ) -> Registers:
        words = Registers(count, type, None if where is None else 0)
        with when(where):
            loaded = result(*_memory(space, count), address)
            for i in range(count):
                bits = value("uint32", "tw_element", loaded, i) if count > 1 else loaded
                words[i] = bits_as(type, bits)
        return words

    def store(self, space: str, address: Expr, words: Sequence[Expr]) -> None:
        typed = (cast(x, "int32") if isinstance(x, int) else as_operand(x) for x in words)
        joined = vector([bits_as("uint32", x) for x in typed])
        run("tw_set", value(*_memory(space, len(words)), address), joined)

    def write_shared(self, address: Expr, source: Registers) -> None:
        type = f"uint{source.type[-2:]}"
        run("tw_set", value(type, f"tw_shared_{spelled(type)}", address), bits_as(type, source[0]))

    def read_shared(self, address: Expr, target: Registers) -> None:
        type = f"uint{target.type[-2:]}"
        target[0] = bits_as(target.type, result(type, f"tw_shared_{spelled(type)}", address))

    def sync(self) -> None:
        run("tw_barrier")

    def launched(self) -> Expr:
        return cast(value("uint64", "get_num_groups", 0), "int32")

    def shuffle(self, x: Expr, lane: Expr, xor: bool = True) -> Expr:
        if self.warp_size == 1:
            return Registers.of([x])[0]
        name = "intel_sub_group_shuffle" + "_xor" * xor
        return result(type_of(x), name, x, cast(lane, "uint32"))

    def exp2(self, x: Expr) -> Expr:
        return value("float32", "exp2", x)

    def reciprocal(self, x: Expr) -> Expr:
        return tirx.Div(tirx.const(1, "float32"), x)

    def extreme(self, greatest: bool, a: Expr, b: Expr, keeps_nan: bool) -> Expr:
        name = f"tw_{'greater' if greatest else 'less'}_{spelled(type_of(a))}"
        return value(type_of(a), name, a, b, int(keeps_nan))

    def _quotient(self, x: Expr, multiplier: Expr, shift: Expr) -> Expr:
        return value("int32", "tw_quotient", x, multiplier, shift)

    def _shared_start(self) -> Expr:
        return tirx.const(0, "int32")

    def _name_of(self, place: GlobalTensor) -> str:
        """An argument may be named as a keyword or a built-in is."""
        return f"{place.base}_memory"


class Simd8Grid(Grid):
    warp_size = 8


class Simd16Grid(Grid):
    warp_size = 16


def _memory(space: str, count: int) -> tuple[str, str]:
    """The type of so many words, and the macro that stands for those at an address."""
    if count not in (1, 2, 4) or space not in ("global", "shared"):
        raise InputError(
            f"an access is 1, 2 or 4 words of global or shared, not {count} of {space}"
        )
    type = vector_type("uint32", count)
    return type, f"tw_{space}_{spelled(type)}"
