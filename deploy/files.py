"""Writing a user's file whole or not at all, and keeping its mode and owner."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from tilewright.problems.errors import InputError


def write_whole(path: Path, parts: Iterable[str], source: Path | None = None) -> None:
    """`source` is the file that the text is made from, which must not be lost to a slip."""
    try:
        if source and path.exists() and path.samefile(source):
            raise InputError(f"{path} is the database itself; name another file to write")
        number = descriptor_of(path)
        if number is not None or (path.exists() and not path.is_file()):
            with open(path if number is None else os.dup(number), "w", encoding="utf-8") as stream:
                stream.writelines(parts)
        else:
            _replace(Path(os.path.realpath(path)), parts)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def descriptor_of(path: Path) -> int | None:
    """The open file that a path such as /dev/stdout stands for."""
    for _ in range(40):  # Linux follows no more links than this.
        if not path.is_symlink():
            break
        if path.parent.resolve() == Path("/proc/self/fd").resolve():
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def copy_access(model: Path, path: Path) -> None:
    """Give `path` the group, owner, mode and ACL of `model`, each where that is allowed."""
    if not model.exists():
        return
    status = model.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(path, owner, group)
    with suppress(OSError):
        shutil.copystat(model, path)
        os.utime(path)


def _replace(path: Path, parts: Iterable[str]) -> None:
    """A file that is a mount point, or in a folder that is not ours, is written in place."""
    in_place = path.exists() and not os.access(path.parent, os.W_OK)
    partial = Path(tempfile.gettempdir() if in_place else path.parent, f".partial-{token_hex(8)}")
    try:
        partial.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        copy_access(path, partial)
        try:
            partial.replace(path)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM):
                raise
            shutil.copyfile(partial, path)
    finally:
        partial.unlink(missing_ok=True)
