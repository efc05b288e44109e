"""Putting a bundle's files into a user's folder, beside whatever else is there.

The new files are copied into the folder as `_COPYING`, which is renamed to `PENDING` once it is
whole. From there each moves into place: the Python package, which reads either bundle, then any
weights, the shared library, and the manifest. Between the last two, readers take it from `PENDING`.
What a killed export left pending, the next one finishes first.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright.deploy.files import copy_access
from tilewright.problems.errors import InputError
from tilewright.runtime.portable.manifest import FORMAT, FORMAT_FIELD, MANIFEST, PENDING, JsonObject

_COPYING = f"{PENDING}-partial"
_TOP_FILES = ("{}.h", "{}.pc", "{}Config.cmake", "lib{}.a", "lib{}.so")
# The package of a bundle whose manifest does not list it.
_UNLISTED = "__init__ argument bundle errors kernel library manifest memory misses sparse tensors"


def check_folder(folder: Path, name: str, weights: str = "") -> None:
    """Refuse, before anything is built, a folder that the bundle cannot go into."""
    with _explained(folder):
        if folder.exists():
            with _locked(folder):
                files = _files({"name": name, "package": ["__init__.py"]})
                _check(folder, name, files + [Path(weights)] * bool(weights))


def install(built: Path, folder: Path) -> None:
    with _explained(folder):
        Path(os.path.realpath(folder)).mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            manifest = _manifest(built)
            _check(folder, manifest["name"], _files(manifest))
            _finish(folder)
            _stage(built, folder, manifest["name"])
            _finish(folder)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write the bundle {folder}: {error}") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Exports into one folder take turns. Readers never wait."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _manifest(folder: Path) -> JsonObject:
    """Empty if there is none."""
    if not (path := folder / MANIFEST).exists():
        return {}
    try:
        manifest: JsonObject = json.loads(path.read_bytes())
        newer = manifest[FORMAT_FIELD] > FORMAT
        if any(file.is_absolute() or ".." in file.parts for file in _files(manifest)):
            raise ValueError
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"{path} is not a bundle's manifest; move it away or use another folder"
        ) from None
    if newer:
        raise InputError(f"{folder} holds a bundle of a newer format; use another folder")
    return manifest


def _files(manifest: JsonObject) -> list[Path]:
    """A bundle's files but for its manifest and bytecode, in the order that they are installed."""
    if not manifest:
        return []
    name, package = manifest["name"], manifest.get("package")
    modules = package or [f"{module}.py" for module in _UNLISTED.split()]
    top = [manifest["model"]["weights"]["file"]] if "model" in manifest else []
    top += [file.format(name) for file in _TOP_FILES]
    return [*(Path(name, file) for file in modules), *map(Path, top)]


def _check(folder: Path, name: str, files: Iterable[Path]) -> None:
    ours: set[Path] = set()
    for manifest in filter(None, (_manifest(folder), _manifest(folder / PENDING))):
        if manifest["name"] != name:
            raise InputError(
                f"{folder} holds the bundle {manifest['name']!r}, and a folder holds only one; "
                f"export {name!r} to another folder"
            )
        ours.update(_files(manifest))
    for file in files:
        parents = [folder / parent for parent in file.parents[:-1]]
        taken = [p for p in parents if p.is_symlink() or (p.exists() and not p.is_dir())]
        if os.path.lexists(path := folder / file) and (file not in ours or path.is_dir()):
            taken.append(path)
        if taken:
            raise InputError(
                f"{taken[0]} is in the way, and no export wrote it; "
                "move it, or use another folder or name"
            )
        for parent in (folder, *parents):
            if parent.exists() and not os.access(parent, os.W_OK):
                raise InputError(f"cannot write the bundle {folder}: {parent} is read-only")


def _stage(built: Path, folder: Path, name: str) -> None:
    """A file or folder that is new to an existing package gets the access that the package has."""
    shutil.rmtree(stage := folder / _COPYING, ignore_errors=True)
    stage.mkdir()
    try:
        copy_access(folder, stage)
        for source in sorted(built.rglob("*")):
            file = source.relative_to(built)
            if source.is_dir():
                (stage / file).mkdir()
                copy_access(folder / name, stage / file)
                continue
            (stage / file).touch(0o777 if source.suffix == ".so" else 0o666)
            with source.open("rb") as original, (stage / file).open("wb") as copy:
                shutil.copyfileobj(original, copy, 1 << 20)
                copy.flush()
                os.fsync(copy.fileno())
            old = folder / file
            copy_access(old if old.exists() else folder / name / "__init__.py", stage / file)
        stage.rename(folder / PENDING)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _finish(folder: Path) -> None:
    """Move in whatever is pending. This can be cut short anywhere, and run again."""
    pending = folder / PENDING
    if files := _files(_manifest(pending)):
        for file in files:
            for source in _with_bytecode(pending / file):
                _move(source, folder / source.relative_to(pending))
        for file in set(_files(_manifest(folder))).difference(files):
            for path in _with_bytecode(folder / file):
                path.unlink()
            for emptied in (file.parent / "__pycache__", file.parent):
                with suppress(OSError):
                    (folder / emptied).rmdir()
        (pending / MANIFEST).replace(folder / MANIFEST)
    if pending.exists():
        shutil.rmtree(pending)


def _with_bytecode(path: Path) -> list[Path]:
    """Those that exist, of a file and what Python has compiled from it."""
    compiled = path.parent.glob(f"__pycache__/{path.stem}.*.pyc") if path.suffix == ".py" else ()
    return [each for each in (*compiled, path) if each.is_file()]


def _move(source: Path, destination: Path) -> None:
    for model, parent in reversed(list(zip(source.parents[:3], destination.parents, strict=False))):
        if not parent.exists():
            parent.mkdir()
            copy_access(model, parent)
    source.replace(destination)
