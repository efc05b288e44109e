"""Built code on disk, bounded in size and shared between processes.

An entry appears by one rename and is checked whenever it is read, so no lock is needed: a reader
sees a whole entry or none. A cache that cannot be written only costs time.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from tilewright.problems.errors import InputError

_DEFAULT_MEGABYTES = 256
_DIGEST_BYTES = 32


def directory() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("TILEWRIGHT_CACHE") or base / "tilewright")


def read(key: str) -> bytes | None:
    path = _path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    data = stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == stored[:_DIGEST_BYTES] else None


def write(key: str, data: bytes) -> None:
    limit = _limit()
    with contextlib.suppress(OSError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        # Named as an entry, so that one left by a killed process is evicted in its turn.
        handle, partial = tempfile.mkstemp(".entry", "partial-", directory())
        with open(handle, "wb") as file:
            file.write(hashlib.sha256(data).digest() + data)
        os.replace(partial, _path(key))
        _evict(limit)


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.entry"


def _limit() -> int:
    megabytes = os.environ.get("TILEWRIGHT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise InputError(f"TILEWRIGHT_CACHE_MB is {megabytes!r}; use a whole number")
    return int(megabytes) << 20


def _evict(limit: int) -> None:
    """Keep the most recently used entries that fit."""
    entries = [(path.stat(), path) for path in directory().glob("*.entry")]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        limit -= status.st_size
        if limit < 0:
            path.unlink(missing_ok=True)
