"""The files of a bundle: building its libraries, and putting it in place of an older one."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tilewright.deploy import portable, toolchain
from tilewright.deploy.portable.manifest import FORMAT, FORMAT_FIELD, MANIFEST
from tilewright.problems import errors
from tilewright.problems.errors import InputError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def write_libraries(
    folder: Path, name: str, architecture: str, tables: str, objects: Sequence[bytes], is_gpu: bool
) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for source in toolchain.RUNTIME.glob("*.[ch]"):
            (work / source.name).write_text(_renamed(source.read_text(), name))
        (work / "kernels.h").write_text(tables)
        files = [f"code{i}.o" for i in range(len(objects))]
        for file, code in zip(files, objects, strict=True):
            (work / file).write_bytes(code)
        functions = re.findall(r"\b(bundle_\w+)\(", (toolchain.RUNTIME / "bundle.h").read_text())
        public = "".join(f"{_renamed(function, name)}; " for function in sorted(set(functions)))
        if is_gpu:  # Python launches these itself, since it manages device memory around them.
            public += f"{name}_code*; "
        (work / "exports").write_text(f"{{ global: {public}local: *; }};\n")
        shared = f"-Wl,-soname,lib{name}.so,-Bsymbolic,--version-script=exports,--no-undefined"
        flags = *toolchain.C_FLAGS, shared, *toolchain.RUNTIME_LINK_FLAGS
        for tool, *arguments in (
            ("cc", *toolchain.C_FLAGS, "-c", "bundle.c"),
            ("cc", "bundle.o", *files, *flags, "-o", f"{folder}/lib{name}.so"),
            ("ar", "rcsD", f"{folder}/lib{name}.a", "bundle.o", *files),
        ):
            toolchain.run(tool, *arguments, cwd=work, architecture=architecture)
        (folder / f"{name}.h").write_text((work / "bundle.h").read_text())


def write_packages(folder: Path, name: str) -> None:
    """The files by which CMake, pkg-config and Python find the library."""
    (folder / name).mkdir()
    for template, file in (
        ("bundle.pc.in", f"{name}.pc"),
        ("bundle-config.cmake.in", f"{name}Config.cmake"),
        ("package.py.in", f"{name}/__init__.py"),
    ):
        text = (toolchain.RUNTIME / template).read_text()
        (folder / file).write_text(text.replace("@NAME@", name).replace("@FORMAT@", str(FORMAT)))
    for module in (*Path(portable.__file__).parent.glob("[a-z]*.py"), Path(errors.__file__)):
        imports = r"^from tilewright\.(?:deploy\.portable|problems)\.?"
        text = re.sub(imports, "from .", module.read_text(), flags=re.MULTILINE)
        (folder / name / module.name).write_text(text)
    # Bytecode halves the time to load from a read-only folder. A new process makes it reproducibly.
    compileall = "-ISB", "-m", "compileall", "-q", "--invalidation-mode=checked-hash", name
    subprocess.run([sys.executable, *compileall], cwd=folder, check=True)


def _renamed(source: str, name: str) -> str:
    prefixes = {"bundle_": f"{name}_", "BUNDLE_": f"{name.upper()}_"}
    return re.sub(r"\b(?:bundle|BUNDLE)_", lambda prefix: prefixes[prefix[0]], source)


@contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """An empty folder that takes the destination's place, in one step, if all goes well.

    Whatever the user keeps in an older bundle beside its own files stays there.
    """
    try:
        destination = destination.resolve()
        owned = _files_of(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=destination.parent) as temporary:
            folder = Path(temporary, "bundle")
            folder.mkdir()
            yield folder
            if owned:
                _keep_others(destination, folder, owned)
                _exchange(folder, destination)
            else:
                folder.rename(destination)
    except OSError as error:
        raise InputError(f"cannot write the bundle {destination}: {error}") from None


def _files_of(destination: Path) -> set[str]:
    """The names that an older bundle owns there. Refuses to replace anything else."""
    if not destination.exists() or not any(destination.iterdir()):
        return set()
    try:
        manifest = json.loads((destination / MANIFEST).read_bytes())
        name, _ = manifest["name"], manifest[FORMAT_FIELD]
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(
            f"{destination} has files but no bundle's {MANIFEST}; use a new or empty folder"
        ) from None
    files = "{}", "{}.h", "{}.pc", "{}Config.cmake", "lib{}.so", "lib{}.a"
    return {MANIFEST, *(file.format(name) for file in files)}


def _keep_others(old: Path, new: Path, owned: set[str]) -> None:
    """By hard links, so that the old folder is whole until it is replaced."""
    for path in old.iterdir():
        if path.name in owned:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / path.name, symlinks=True, copy_function=os.link)
        else:
            os.link(path, new / path.name, follow_symlinks=False)


def _exchange(new: Path, old: Path) -> None:
    libc = ctypes.CDLL(None)
    if libc.renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        # NFS cannot exchange, so there the bundle is absent for a moment, though never partial.
        aside = old.rename(new.with_name("old"))
        try:
            new.rename(old)
        except BaseException:
            aside.rename(old)
            raise
