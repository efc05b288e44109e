"""A program for an OpenCL device: its source, in the tables that launcher.h builds and runs."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.dsl.gpu.launcher import Array, Field, Tables, address
from tilewright.dsl.gpu.program import GpuProgram
from tilewright.dsl.opencl.grid import Grid
from tilewright.dsl.opencl.source import source_of
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime import toolchain
from tilewright.targets.opencl.hardware import architecture

_PARAMETER_BYTES, _POINTER_BYTES, _SCALAR_BYTES = 1024, 16, 8


@dataclass(frozen=True)
class OpenClProgram(GpuProgram[Grid], Tables[Grid]):
    """`options` are for the driver's compiler."""

    options: str = ""

    def assembly(self) -> str:
        """The device's driver makes the machine code, from this."""
        return source_of(self.pack + self.run)

    def head(self, prefix: str) -> str:
        sources = (
            f"static const char {grids[0].name}_source[] = {json.dumps(source_of(grids))};\n"
            for grids in filter(None, (self.pack, self.run))
        )
        return '#include "launcher.h"\n' + "".join(sources)

    def image(self, prefix: str, grids: Sequence[Grid]) -> Field:
        device, source = (
            architecture(self.machine.target),
            f"{grids[0].name}_source" if grids else 0,
        )
        return source, f'"{self.options}"', device.dpas_lanes, 64 if device.block_io else 16

    def grid(self, grid: Grid, bases: Sequence[str]) -> Field:
        most = (_PARAMETER_BYTES - _SCALAR_BYTES * len(grid.scalars)) // _POINTER_BYTES
        if len(grid.pointers) > most:
            raise UnsupportedError(
                f"an OpenCL kernel takes at most {most} tensors, and this has {len(grid.pointers)}"
            )
        return (
            *(f'"{grid.name}"', grid.blocks * grid.wanted, grid.threads),
            *(len(grid.pointers), len(grid.scalars)),
            Array("const Address", [address(place, bases) for place in grid.pointers]),
            Array("const Scalar", list(grid.scalars)),
            Array("const char", [int(scalar.type[-2:]) // 8 for scalar in grid.scalars]),
        )

    def _tables(self) -> Tables[Grid]:
        return self

    def _object(self, source: str) -> bytes:
        return host_object(source)


def host_object(source: str) -> bytes:
    """Compile C that includes launcher.h or workspace.h."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "launcher.c").write_text(source)
        headers = f"-I{Path(__file__).parent}", f"-I{toolchain.RUNTIME}"
        toolchain.run("cc", "-c", "-O1", "-fPIC", *headers, "launcher.c", cwd=Path(folder))
        return Path(folder, "launcher.o").read_bytes()
