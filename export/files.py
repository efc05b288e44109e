"""The files of a bundle: its libraries, and the packages by which programs find them."""

import re
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from tilewright.problems import errors, ports, sizes
from tilewright.runtime import portable, toolchain

_FIRST_GLIBC = {"x86_64": "GLIBC_2.2.5", "aarch64": "GLIBC_2.17"}
# Functions that glibc has moved into libc since 2.28, and those of libm that it has versioned anew.
_MOVED = {
    "libdl.so.2": "dlopen dlsym",
    "libpthread.so.0": "pthread_getspecific pthread_key_create pthread_once pthread_setspecific",
}
_REVISED = "exp exp2 exp10 exp10f fmod fmodf hypot hypotf log log2 pow"


def write_libraries(
    folder: Path,
    name: str,
    architecture: str,
    tables: str,
    objects: Sequence[bytes],
    on_device: bool,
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
        if on_device:  # Python launches these itself, since it manages device memory around them.
            public += f"{name}_code*; "
        (work / "exports").write_text(f"{{ global: {public}local: *; }};\n")
        shared = f"-Wl,-soname,lib{name}.so,-Bsymbolic,--version-script=exports,--no-undefined"
        archive, first = f"{folder}/lib{name}.a", _FIRST_GLIBC[architecture]
        versions = (f"--redefine-sym={each}={each}@{first}" for each in _REVISED.split())
        inputs = "-Wl,--whole-archive", "versioned.a", "-Wl,--no-whole-archive,--as-needed", *_MOVED
        flags = *toolchain.C_FLAGS, shared, *toolchain.RUNTIME_LINK_FLAGS
        _write_stubs(work, architecture)
        for tool, *arguments in (
            ("cc", *toolchain.C_FLAGS, "-c", "bundle.c"),
            ("ar", "rcsD", archive, "bundle.o", *files),
            ("objcopy", *versions, archive, "versioned.a"),
            ("cc", *inputs, *flags, "-o", f"{folder}/lib{name}.so"),
        ):
            toolchain.run(tool, *arguments, cwd=work, architecture=architecture)
        (folder / f"{name}.h").write_text((work / "bundle.h").read_text())


def _write_stubs(work: Path, architecture: str) -> None:
    """Libraries to link against, so that a bundle asks for each function where glibc 2.28 has it.

    An old version alone is not enough: that loader also insists on the library that was named.
    """
    (work / "versions").write_text(f"{_FIRST_GLIBC[architecture]} {{ global: *; }};\n")
    for library, functions in _MOVED.items():
        (work / "stub.c").write_text("".join(f"void {f}(void) {{}}\n" for f in functions.split()))
        flags = "-shared", "-nostdlib", f"-Wl,-soname,{library},--version-script=versions"
        toolchain.run("cc", *flags, "stub.c", "-o", library, cwd=work, architecture=architecture)


def write_packages(folder: Path, name: str, version: int) -> list[str]:
    """The files for CMake, pkg-config and Python. Gives the Python package's, `__init__.py` last.

    Its modules lie in a folder named for their contents, so that replacing `__init__.py` takes a
    reader from all of one release's to all of another's.
    """
    imports = re.compile(r"^from tilewright\.(?:runtime\.portable|problems)\.?", re.MULTILINE)
    sources = (
        *sorted(Path(portable.__file__).parent.glob("*.py")),
        *(Path(str(m.__file__)) for m in (errors, ports, sizes)),
    )
    modules = {path.name: imports.sub("from .", path.read_text()) for path in sources}
    inner = f"_{zlib.crc32(repr(modules).encode()):08x}"
    (folder / name / inner).mkdir(parents=True)
    for file, text in modules.items():
        (folder / name / inner / file).write_text(text)
    for template, file in (
        ("bundle.pc.in", f"{name}.pc"),
        ("bundle-config.cmake.in", f"{name}Config.cmake"),
        ("package.py.in", f"{name}/__init__.py"),
    ):
        text = (toolchain.RUNTIME / template).read_text().replace("@MODULES@", inner)
        (folder / file).write_text(text.replace("@NAME@", name).replace("@FORMAT@", str(version)))
    # Bytecode halves the time to load from a read-only folder. A new process makes it reproducibly.
    compileall = "-ISB", "-m", "compileall", "-q", "--invalidation-mode=checked-hash", name
    subprocess.run([sys.executable, *compileall], cwd=folder, check=True)
    return [*(f"{inner}/{file}" for file in modules), "__init__.py"]


def _renamed(source: str, name: str) -> str:
    prefixes = {"bundle_": f"{name}_", "BUNDLE_": f"{name.upper()}_"}
    return re.sub(r"\b(?:bundle|BUNDLE)_", lambda prefix: prefixes[prefix[0]], source)
