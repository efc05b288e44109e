"""What an OpenCL schedule is given: the steps of any GPU, and those for Intel's matrix units."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.gpu import loops
from tilewright.dsl.opencl.dpas import Dpas
from tilewright.dsl.opencl.grid import Grid, Simd8Grid, Simd16Grid
from tilewright.dsl.opencl.launcher import OpenClProgram
from tilewright.dsl.opencl.operands import Operand
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.runtime.config import Config
from tilewright.targets.machine import Machine
from tilewright.targets.opencl.hardware import architecture

_REGISTER_OPTIONS = {128: "", 256: "-cl-intel-256-GRF-per-thread"}


class Loops(loops.Loops[Grid]):
    """All the steps of `gpu.Loops`, and those for the matrix units of an Xe."""

    def __init__(self, declaration: Declaration, machine: Machine, c: Config) -> None:
        super().__init__(declaration, machine, c)
        self._lanes = architecture(machine.target).dpas_lanes
        self._instructions, self._options = "opencl c", ""
        self.grid_type = Simd16Grid if self._lanes else Grid
        self.max_threads = max(machine.target.backend.block_threads, 32 * self._lanes)

    def dpas(self, a: DType | str, b: DType | str) -> Dpas:
        """The matrix units' instruction for operands of these types."""
        mma = Dpas(DType(a), DType(b), self._lanes)
        self._instructions = f"dpas.{mma.a}.{mma.b}"
        return mma

    def operand(self, op: Contraction, which: str, mma: Dpas, copy: bool = False) -> Operand:
        """The contraction's "a" or "b", for that instruction.

        Constant weights that block loads cannot read are packed once, in their stored type. With
        `copy`, a launch in each call rewrites an operand of another type, or not contiguous in K.
        """
        if which not in ("a", "b"):
            raise InputError(f'an operand is "a" or "b", not {which!r}')
        return Operand(self, op, which, mma, copy)

    @contextmanager
    def launch_sub_groups(self, blocks: int, count: int, registers: int = 128) -> Iterator[Grid]:
        """A `launch` whose blocks have `count` sub-groups, or warps, of the size that DPAS takes.

        Each has 128 or 256 `registers` of one word a lane. With 256, half as many run at once.
        """
        if registers not in _REGISTER_OPTIONS or not self._lanes:
            raise InputError("sub-groups have 128 or 256 registers, on opencl:pvc or opencl:dg2")
        self._options = self._options or _REGISTER_OPTIONS[registers]
        self.grid_type = Simd8Grid if self._lanes == Simd8Grid.warp_size else Simd16Grid
        with self.launch(blocks, count * self._lanes) as grid:
            yield grid
        self.grid_type = Simd16Grid

    def program(self) -> OpenClProgram:
        """The launches, ready to compile."""
        about = self.problem, self.machine, self._instructions
        return OpenClProgram(*about, self.pack, self.run, self.sizes, self._options)
