"""Running NVIDIA's compiler."""

import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tilewright.problems.errors import TilewrightError
from tilewright.targets import affinity

_Result = TypeVar("_Result")

_turn, _thread = threading.Lock(), threading.local()
_compilers = threading.Semaphore(len(affinity.cpus()))


def together(builds: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """The results of some builds, whose runs of nvcc overlap. In Python and TVM they take turns."""

    def in_turn(build: Callable[[], _Result]) -> _Result:
        with _turn:
            _thread.has_turn = True
            return build()

    pool = ThreadPoolExecutor(len(affinity.cpus()) + 1)
    with _turn_yielded():
        try:
            return list(pool.map(in_turn, builds))
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _turn_yielded() -> Iterator[None]:
    if has_turn := getattr(_thread, "has_turn", False):
        _turn.release()
    try:
        yield
    finally:
        if has_turn:
            _turn.acquire()


def find() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)


def ptx(source: str, architecture: str) -> str:
    return _run({"grids.cu": source.encode()}, "-ptx", _gencode(architecture))[0].decode()


def cubin(source: str, architecture: str) -> tuple[bytes, str]:
    """The machine code, and the assembler's report of registers and spills."""
    return _run({"grids.cu": source.encode()}, "-cubin", _gencode(architecture), "-Xptxas=-v")


def host_object(source: str, cubin: bytes = b"") -> bytes:
    """Compile C that includes launcher.h and embeds grids.cubin."""
    files = {"launcher.c": source.encode(), "grids.cubin": cubin}
    return _run(files, "-c", "-O1", "-Xcompiler=-fPIC", f"-I{Path(__file__).parent}")[0]


def _gencode(architecture: str) -> str:
    return f"-gencode=arch={architecture.replace('sm', 'compute')},code={architecture}"


def _run(files: Mapping[str, bytes], *flags: str) -> tuple[bytes, str]:
    """Compile the first of the files."""
    if (compiler := find()) is None:
        raise TilewrightError(
            "compiling for cuda needs nvcc 12 or later, on PATH or under CUDA_HOME; "
            "an exported bundle does not"
        )
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        command = [compiler, "-w", *flags, next(iter(files)), "-o", "output"]
        with _turn_yielded(), _compilers, affinity.unpinned():
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise TilewrightError(f"nvcc failed: {done.stderr.strip()[:2000]}")
        return Path(folder, "output").read_bytes(), done.stderr
