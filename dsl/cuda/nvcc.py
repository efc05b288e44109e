"""Running NVIDIA's compiler."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tilewright.problems.errors import TilewrightError
from tilewright.targets import affinity


def find() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)


def ptx(source: str, architecture: str) -> str:
    return _run({"grids.cu": source.encode()}, "-ptx", _gencode(architecture))[0].decode()


def cubin(source: str, architecture: str) -> tuple[bytes, str]:
    """The machine code, and the assembler's report of registers and spills."""
    return _run({"grids.cu": source.encode()}, "-cubin", _gencode(architecture), "-Xptxas=-v")


def host_object(source: str, cubin: bytes) -> bytes:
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
        with affinity.unpinned():
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise TilewrightError(f"nvcc failed: {done.stderr.strip()[:2000]}")
        return Path(folder, "output").read_bytes(), done.stderr
