"""Linux's word that pages of this process have not been written, by whatever route.

Since 6.7 it can write-protect pages so that the first write to each only clears a bit, with no
handler and no signal (userfaultfd's asynchronous mode). Where that is missing or forbidden, as in
most containers, it still tells whether a page of a privately mapped file has been copied for
writing. Neither sees a change of the file itself, which its times show. What cannot be watched
raises OSError.
"""

import ctypes
import fcntl
import os
import platform
import signal
import threading
import time
import weakref
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from mmap import PAGESIZE
from pathlib import Path

import numpy as np

Span = tuple[int, int]
"""The first address, and the one after the last."""

# From linux/userfaultfd.h and linux/fs.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_API, _REGISTER, _WRITEPROTECT, _SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610
_VERSION, _USER_MODE_ONLY, _WP_UNPOPULATED, _WP_ASYNC = 0xAA, 1, 1 << 13, 1 << 15
_REGISTER_WP, _PROTECT, _CHECK_WP_ASYNC, _IS_WRITTEN = 2, 1, 2, 2
_FILE_PAGE, _PRESENT_FILE_PAGE = 0b001, 0b101  # The top bits of an entry in /proc/self/pagemap.

_TIMED_FILE_SYSTEMS = (0xEF53, 0x58465342, 0x9123683E, 0x794C7630)
"""ext4, XFS, Btrfs and overlayfs. tmpfs and network file systems may not time every write."""
_CLOCK_TICK_NS = 20_000_000
_libc = ctypes.CDLL(None)


class Pages:
    """Spans of whole pages, watched from now on."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._process = process = _process(os.getpid())
        if "\nVmPin:\t       0 kB" not in Path("/proc/self/status").read_text():
            raise OSError("a device may write to pinned pages")
        self._files = [_File(*each) for each in _mapped_files(spans, process.faults is not None)]
        self._spans, self._scans, self._lost = spans, [process.scan(*span) for span in spans], False
        if process.faults is None:
            return
        with process.lock:
            for (start, end), scan in zip(spans, self._scans, strict=True):
                if process.written(scan):
                    for other in process.watchers:  # Protecting again erases what they would see.
                        other._lost |= any(a < end and start < b for a, b in other._spans)
                    fcntl.ioctl(process.faults, _REGISTER, _words(start, end - start, _REGISTER_WP))
                    fcntl.ioctl(process.faults, _WRITEPROTECT, _words(start, end - start, _PROTECT))
            process.watchers.add(self)

    def unchanged(self) -> bool:
        process = self._process
        if process is not _process(os.getpid()) or not all(f.unchanged() for f in self._files):
            return False
        if process.faults is None:
            return not process.copied(self._spans)
        # `_lost` is read last, as it is set before pages are protected again.
        return not any(map(process.written, self._scans)) and not self._lost


class _Process:
    """The descriptors through which one process sees its pages. A forked child needs its own."""

    def __init__(self) -> None:
        self.pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        self.faults = _userfaultfd()
        self.lock, self.watchers = threading.Lock(), weakref.WeakSet[Pages]()
        self._found = _words()

    def scan(self, start: int, end: int) -> "array[int]":
        """A `pm_scan_arg` that stops at the first page that is not protected."""
        found, where = (self._found.buffer_info()[0], 1, 1), (start, end, 0)
        return array("Q", (96, _CHECK_WP_ASYNC, *where, *found, 0, _IS_WRITTEN, 0, _IS_WRITTEN))

    def written(self, scan: "array[int]") -> bool:
        try:
            return bool(fcntl.ioctl(self.pagemap, _SCAN, scan))
        except OSError:  # It is not registered, or has been mapped anew.
            return True

    def copied(self, spans: Sequence[Span]) -> bool:
        """Whether any page of a private mapping is no longer the file's."""
        step = PAGESIZE // 8  # An entry of eight bytes stands for a page.
        entries = b"".join(os.pread(self.pagemap, (b - a) // step, a // step) for a, b in spans)
        kinds = np.frombuffer(entries, np.uint64) >> np.uint64(61)
        return bool(((kinds > _FILE_PAGE) & (kinds != _PRESENT_FILE_PAGE)).any())


@cache
def _process(pid: int) -> _Process:
    return _Process()


def _userfaultfd() -> int | None:
    number = _USERFAULTFD.get(platform.machine())
    faults: int = _libc.syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY) if number else -1
    if faults >= 0:
        with suppress(OSError):
            fcntl.ioctl(faults, _API, _words(_VERSION, _WP_UNPOPULATED | _WP_ASYNC))
            return faults
        os.close(faults)
    return None


def _words(*first: int) -> "array[int]":
    return array("Q", (*first, 0, 0, 0, 0))


def _mapped_files(spans: Sequence[Span], anonymous: bool) -> list[tuple[str, str, int]]:
    """The addresses, path and inode of each file under the spans, all of which must be private."""
    files = {}
    starts, ends = np.array(spans, np.uint64).T
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
        addresses, access, _, device, inode, *path = line.split(maxsplit=5)
        low, high = (np.uint64(int(each, 16)) for each in addresses.split("-"))
        if ((starts < high) & (low < ends)).any():
            if access[3] != "p" or not (int(inode) or anonymous):
                raise OSError("writes to this memory cannot be seen")
            if int(inode):
                files[device, inode] = f"{low:x}-{high:x}", path[0], int(inode)
    return list(files.values())


class _File:
    """A mapped file. Whoever opens it from now on cannot write without changing its times."""

    def __init__(self, addresses: str, path: str, inode: int) -> None:
        deleted = path.endswith(" (deleted)")  # Then only a privileged process can open it.
        path = f"/proc/self/map_files/{addresses}" if deleted else path
        self._file = file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, file)
        status, system = os.fstat(file), (ctypes.c_ulong * 32)()
        self._changed = status.st_ctime_ns
        _libc.fstatfs(file, system)
        timed = system[0] in _TIMED_FILE_SYSTEMS and self._changed % 10**9
        if status.st_ino != inode or not timed or time.time_ns() < self._changed + _CLOCK_TICK_NS:
            raise OSError("the file's times may not show the next write")
        # A lease is refused while anybody has the file open or mapped for writing. One who opens
        # it in this instant causes a signal, so choose one that is ignored.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def unchanged(self) -> bool:
        return os.fstat(self._file).st_ctime_ns == self._changed
