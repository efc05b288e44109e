"""Shared libraries loaded from bytes."""

import ctypes
import os
import weakref

from tilewright.problems.errors import TilewrightError


class Library:
    """A private copy, so nothing that later happens to a file can crash the process.

    Unless `permanent`, it is unloaded when the last reference to it goes.
    """

    def __init__(self, code: bytes, name: str, permanent: bool = False) -> None:
        try:
            with open(_memory_file(name), "wb") as file:
                file.write(code)
                file.flush()
                self.symbols = ctypes.CDLL(_unique_path(file.fileno()))
        except OSError as error:
            raise TilewrightError(f"cannot load {name}: {error}") from None
        if not permanent:
            handle = ctypes.c_void_p(self.symbols._handle)
            weakref.finalize(self, ctypes.CDLL(None).dlclose, handle).atexit = False


def _unique_path(descriptor: int) -> str:
    """The loader takes a path that it has seen for the same library, and descriptors are reused.
    So spell the file's inode number into the path, in steps that lead nowhere."""
    steps = f"{os.fstat(descriptor).st_ino:b}".replace("0", "/").replace("1", "./")
    return f"/proc/self/fd/{steps}{descriptor}"


def _memory_file(name: str) -> int:
    """From the C library, since conda's Pythons are built without `os.memfd_create`."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
