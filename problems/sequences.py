"""How a server's attention finds each sequence's queries and keys."""

from dataclasses import dataclass

from tilewright.problems import values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError
from tilewright.problems.options import Options
from tilewright.problems.sizes import least
from tilewright.problems.tensor import Shape, TensorSpec


@dataclass(frozen=True)
class Sequences:
    """There are `count` of them. If their queries are `packed`, those have a batch of 1, and the
    input `query_offsets` says where each sequence's start, and where the last one's end.

    `keys` says how many keys a sequence has: `all`; `key_length`, which is one number if `variable`
    and one for each sequence under `lengths`; or, if `packed`, as `key_offsets` says. With `pages`,
    key and value are pools of pages, and the input `block_table` lists so many for each sequence.
    """

    count: int
    packed: bool = False
    keys: str = "all"
    pages: int | None = None

    @classmethod
    def read(cls, options: Options, query: Shape, key: Shape) -> "Sequences":
        packed, pages = (options.read(name, _count) for name in ("packed", "pages"))
        keys = options.word("keys", ("all", "variable", "lengths", "packed"))
        count = query[0] if packed is None else packed
        if packed is not None and query[0] != 1:
            raise ConflictError(f"packed queries have a batch of 1, not {query[0]}")
        if pages is not None:
            if keys == "packed":
                raise ConflictError("keys are either packed or in pages, not both")
            if not isinstance(key[3], int) or min(least(key[0]), key[3]) < 1:
                raise ConflictError(
                    "--pages needs at least one page, of a fixed number of keys, "
                    f"but key is {values.dims_text(key)}"
                )
        elif key[0] != (wanted := 1 if keys == "packed" else count):
            raise ConflictError(
                f"their batch sizes differ: key and value have {key[0]}, and need {wanted}"
            )
        return cls(count, packed is not None, keys, pages)

    def write(self) -> dict[str, str]:
        return {
            "keys": "" if self.keys == "all" else self.keys,
            "packed": str(self.count) if self.packed else "",
            "pages": "" if self.pages is None else str(self.pages),
        }

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        shapes: dict[str, Shape] = {"query_offsets": (self.count + 1,)} if self.packed else {}
        if self.keys == "packed":
            shapes["key_offsets"] = (self.count + 1,)
        elif self.keys != "all":
            shapes["key_length"] = (self.count if self.keys == "lengths" else 1,)
        if self.pages is not None:
            shapes["block_table"] = (self.count, self.pages)
        return {name: TensorSpec.plain(shape, DType.S32) for name, shape in shapes.items()}


def _count(text: str) -> int | None:
    return values.size(text, least=1) if text else None
