"""Reading a bundle's manifest and library, and refusing them if they are not as exported."""

import json
import os
import zlib
from contextlib import suppress
from typing import Any, TypeAlias

from tilewright.problems import sizes
from tilewright.problems.errors import InputError

FORMAT = 2
FIXED_FORMAT = 1
"""That of a bundle with neither ranges nor a model, which earlier releases read too."""
FORMAT_FIELD = "tilewright_bundle"
MANIFEST = "manifest.json"
PENDING = ".tilewright-export"
"""The folder, within a bundle's, of the files that an export has yet to move into place."""

JsonObject: TypeAlias = dict[str, Any]


def identity(manifest: JsonObject) -> int:
    """A checksum of all that is known before linking. The library holds it too."""
    described = {field: value for field, value in manifest.items() if field != "library"}
    return zlib.crc32(json.dumps(described, sort_keys=True).encode())


def argument(fields: JsonObject) -> JsonObject:
    """An argument's fields as they are today. Format 1 had `row_strides` for its run-time rows."""
    fields = dict(fields)
    if growth := fields.pop("row_strides", None):
        pairs = zip(fields["strides"], growth, strict=True)
        fields["shape"] = [*fields["shape"][:-2], "rows", fields["shape"][-1]]
        fields["strides"] = [f"{fixed}+{step}*rows" for fixed, step in pairs]
        fields["ranges"] = f"rows=0:{sizes.MOST}"
    return fields


def ranges(entry: JsonObject) -> dict[str, sizes.Range]:
    """A kernel's sizes, which in C are its last arguments."""
    return sizes.declared(f"rows=0:{sizes.MOST}" if entry.get("rows") else entry.get("sizes", ""))


def read(folder: str) -> tuple[JsonObject, bytes]:
    """The manifest and the bytes of the shared library."""
    current, pending = os.path.join(folder, MANIFEST), os.path.join(folder, PENDING, MANIFEST)
    # An export moves the library in first. Its manifest is then pending, or has followed by now.
    for path in (current, pending) * 2:
        with suppress(InputError):
            return _read(folder, path)
    return _read(folder, current)


def _read(folder: str, path: str) -> tuple[JsonObject, bytes]:
    try:
        manifest = json.loads(_contents(path))
        if manifest[FORMAT_FIELD] > FORMAT:
            raise InputError(
                f"{path}: bundle format {manifest[FORMAT_FIELD]} is newer than format {FORMAT}, "
                "which this release reads; upgrade Tilewright"
            )
        name, size, checksum = (manifest["library"][field] for field in ("file", "bytes", "crc32"))
        library = os.path.join(folder, os.path.basename(name))
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a bundle's manifest ({error!r}); export again") from None
    code = _contents(library)
    if len(code) != size or zlib.crc32(code) != checksum:
        raise InputError(
            f"{library} is damaged or is not the library that {MANIFEST} describes "
            f"({len(code)} bytes, expected {size} with the same checksum); copy or export it again"
        )
    return manifest, code


def _contents(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; `tilewright export` makes a bundle") from None
