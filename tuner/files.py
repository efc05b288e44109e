"""Writing a file whole or not at all."""

import os
from collections.abc import Iterable
from pathlib import Path

from tilewright.problems.errors import InputError


def write_whole(path: Path, parts: Iterable[str], source: Path) -> None:
    """`source` is the file that the text is made from, which must not be lost to a slip."""
    if path.exists() and path.samefile(source):
        raise InputError(f"{path} is the database itself; name another file to write")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file")
    final = path.resolve()
    partial = final.with_name(f".{final.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(parts)
        partial.replace(final)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
