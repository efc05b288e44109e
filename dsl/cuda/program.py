"""A program for an NVIDIA GPU, which nvcc compiles."""

import tvm

from tilewright.dsl.cuda import nvcc
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.launcher import CudaTables
from tilewright.dsl.gpu.program import GpuProgram, lowered, printed
from tilewright.targets.cuda.hardware import architecture


class CudaProgram(GpuProgram[Grid]):
    def source(self) -> str:
        """The CUDA C++ that TVM generates."""
        target = tvm.target.Target({"kind": "cuda", "arch": architecture(self.machine)})
        functions = {grid.name: grid.function for grid in self.pack + self.run}
        return printed(lowered(functions, target), target)

    def assembly(self) -> str:
        return nvcc.ptx(self.source(), architecture(self.machine))

    @property
    def _packs(self) -> bool:
        """The last of `pack` is only a fence."""
        return len(self.pack) > 1

    def _tables(self) -> CudaTables:
        return CudaTables()

    def _object(self, source: str) -> bytes:
        return nvcc.host_object(source, nvcc.cubin(self.source(), architecture(self.machine))[0])
