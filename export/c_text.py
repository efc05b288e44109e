"""Values as C initializers. Text stays text, whatever its bytes."""

from collections.abc import Iterable, Sequence

from tilewright.problems import sizes

_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 -_:=+.,*()")

VARIES, MOST = -1, 2**63 - 1
"""A length that depends on the sizes, and the greatest `int64_t`."""


def text(value: str | bytes) -> str:
    data = value.encode() if isinstance(value, str) else value
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def struct(**fields: object) -> str:
    return "\n" + braces(f".{name} = {value}" for name, value in fields.items())


def array(type: str, items: Sequence[object]) -> str:
    return f"(const {type}[]){braces(items)}" if items else "0"


def shape(lengths: Iterable[int]) -> str:
    return array("int64_t", [VARIES if isinstance(n, sizes.Size) else n for n in lengths])


def program(numbers: Iterable[int], names: Iterable[str]) -> str:
    """One that gives the numbers in turn, from the sizes of those names."""
    return array("int64_t", sizes.postfix(numbers, names))
