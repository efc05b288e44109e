"""A model's weights file: each variant's packed weights, and those that are read as they are.

It starts and ends with a mark, as runtime/c/weights.c reads it. Equal sections are stored once.
"""

import ctypes
import hashlib
import struct
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tilewright.exporter.plan import ExportedKernel
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.model import Model
from tilewright.runtime.executable import Executable
from tilewright.runtime.module import CompiledModule
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.memory import LINE, Array, address
from tilewright.targets.host import require

_PAGE = 4096
_ALIGNMENT = 256
_MAGIC = b"TlWrWgts"


@dataclass(frozen=True)
class Weights:
    """`plain` has the offsets of arguments, and `packed` those of variants: 0 if packed at load."""

    file: str
    size: int
    stamp: int
    plain: dict[str, int]
    packed: list[int]


class _Sections:
    def __init__(self, file: BinaryIO) -> None:
        self.stamp, self._file = 0, file
        self._offsets: dict[bytes, int] = {}
        file.seek(_PAGE)

    def add(self, memory: Array, size: int) -> int:
        data = memoryview((ctypes.c_char * size).from_address(address(memory)))
        if (digest := hashlib.sha1(data).digest()) not in self._offsets:
            self._offsets[digest] = self._file.tell()
            for each in (data, bytes(-size % _ALIGNMENT)):
                self._file.write(each)
                self.stamp = zlib.crc32(each, self.stamp)
        return self._offsets[digest]


def write_weights(path: Path, model: Model, kernel: ExportedKernel) -> Weights:
    arguments = {fields["name"]: Argument(**fields) for fields in kernel.arguments}
    memory = {name: arguments[name].memory(model.weights[name])[0] for name in model.weights}
    read: set[str] = set()
    with path.open("wb") as file:
        sections, packed = _Sections(file), []
        for module in kernel.modules:
            read.update(module.run.arguments)
            if module.pack and _packs_here(module):
                packed.append(sections.add(Executable(module).packed(memory), module.packed_bytes))
            else:
                packed.append(0)
                read.update(module.pack.arguments if module.pack else ())
        plain = {n: sections.add(memory[n], arguments[n].nbytes) for n in memory if n in read}
        size = file.tell() + LINE
        mark = _MAGIC + struct.pack("<QQ", size, sections.stamp)
        file.write(mark.rjust(LINE, b"\0"))
        file.seek(0)
        file.write(mark)
    return Weights(path.name, size, sections.stamp, plain, packed)


def _packs_here(module: CompiledModule) -> bool:
    """A GPU packs its own as it takes them from the file."""
    if module.target.backend.on_device:
        return False
    try:
        require(module.target)
    except UnsupportedError:
        warnings.warn(
            f"this host cannot run {module.target}, so each process that takes that target will "
            "pack the weights as it opens the model, into memory of its own; export on such a host "
            "to have them packed in the file",
            stacklevel=4,
        )
        return False
    return True
