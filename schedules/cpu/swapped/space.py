"""The knobs of the GEMM for the transposed product, and whether that is the faster."""

from math import prod

from tilewright.problems.attributes import Attributes
from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu import estimates
from tilewright.schedules.cpu.estimates import SCATTER_CYCLES, product_cycles, transpose_cycles
from tilewright.schedules.cpu.gemm.shape import gemm_shape
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.space import DelegatingSpace
from tilewright.targets.machine import Machine


class SwappedSpace(DelegatingSpace, delegate=GemmSpace):
    """The knobs are those of `dst' = wei' x src'`, so their rows are columns, and `wei` is src."""

    name = "swapped"
    drivers = ("matmul", "ip", "conv", "deconv")
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        s, (src, dst) = self._usual, self._column_major
        reads, writes = (s.batch * s.m * size for size in (s.k, s.n))
        transpose = transpose_cycles(machine)
        cycles = product_cycles(self.inner.shape, machine, b_is_near=True)
        cycles += reads * (2 / machine.target.lanes if src else transpose)
        cycles += writes * (0 if dst else SCATTER_CYCLES)
        stores = 2 * transpose if isinstance(problem, Convolution) else SCATTER_CYCLES
        usual = product_cycles(s, machine) + 2 * transpose * reads * src
        self._wins = estimates.wins(cycles, usual + stores * writes * dst, s, machine)
        few = 2 * s.n <= machine.target.lanes  # Transposes wait for memory longer than tiles do.
        self._wins &= src or (few and cycles < estimates.lengthwise_cycles(s, machine))

    def model(self) -> Matmul:
        p = self.problem
        assert isinstance(p, ContractionProblem)
        s = self._usual = gemm_shape(p)
        floats = p.src.type is p.wei.type and not p.src.type.is_integer and p.src.type.bits >= 16
        quantized = {q.argument for q in (*p.attributes.scales, *p.attributes.zero_points)}
        blocked = p.src.layout.blocks or p.dst.layout.blocks
        if not floats or quantized - {"dst"} or blocked or s.m < self.machine.target.lanes:
            raise UnsupportedError("M and N are swapped only for many rows of plain floats")
        axis, rows, whole = -2, p.dst.shape[-2], p.driver == "matmul" or len(p.src.shape) == 2
        if isinstance(p, Convolution):
            axis, rows = -1, prod(p.dst.shape[2:])
            whole = prod(p.kernel) == 1 and p.src.shape[2:] == p.dst.shape[2:]
        if not whole:
            raise UnsupportedError("M and N are swapped only in a product of whole matrices")
        src, dst = (spec.layout.strides[axis] == 1 < spec.shape[axis] for spec in (p.src, p.dst))
        self._column_major, batch = (src, dst), s.batch * s.m // rows

        def matrices(like: TensorSpec, sides: tuple[int, int], row_major: bool) -> TensorSpec:
            shape, order = (batch, *sides), (0, 1, 2) if row_major else (0, 2, 1)
            return TensorSpec(shape, like.type, Layout.dense(shape, order))

        a = matrices(p.wei, (s.n, s.k), s.b_along_k or not p.variable_weights)
        b, c = matrices(p.src, (s.k, rows), src), matrices(p.dst, (s.n, rows), dst)
        return Matmul(a, c, b, None, True, attributes=Attributes(fpmath=p.attributes.fpmath))

    def leads(self) -> bool:
        return self._wins

    def default(self) -> Config:
        """Each row of src that is transposed is a stream of its own, so a tile takes few."""
        c = super().default()
        narrow: dict[str, Value] = {"vectors": 1, "rows": self._usual.n, "wei": "step"}
        return self.nearest({**c, **narrow}) if self.inner.transposes(c) else c
