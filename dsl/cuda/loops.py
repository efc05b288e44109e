"""What a CUDA schedule is given: the steps of any GPU, and those for the tensor cores."""

from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.im2col import gradient_windows, windowed
from tilewright.dsl.cuda.images import channels_last
from tilewright.dsl.cuda.operands import Operand, operand
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.warp_mma import WarpMma
from tilewright.dsl.cuda.wgmma import Wgmma
from tilewright.dsl.gpu import loops
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.targets.cuda.hardware import capability, require_hopper, require_storable


class Loops(loops.Loops[Grid]):
    """All the steps of `gpu.Loops`, and those for the tensor cores."""

    grid_type, max_threads, instructions = Grid, 1024, ""

    @property
    def max_cluster(self) -> int:
        return 8 if capability(self.machine) >= 90 else 1

    @property
    def overlaps(self) -> bool:
        return capability(self.machine) >= 90

    def wgmma(self, a: DType | str | None, b: DType | str | None, n: int) -> Wgmma:
        """The tensor cores' instruction for operands of these types, and tiles of 64 x `n`."""
        require_hopper(self.problem, self.machine)
        if a is None or b is None:
            raise InputError("an operand that is computed has no type, so name one, such as bf16")
        mma = Wgmma(DType(a), DType(b), n)
        self.instructions = self.instructions or f"wgmma.{mma.name}"
        return mma

    def mma(self, a: DType | str, b: DType | str) -> WarpMma:
        """The instruction by which one warp multiplies operands of these types, on any GPU."""
        require_storable(self.problem, self.machine)
        mma = WarpMma(DType(a), DType(b))
        if capability(self.machine) < mma.capability:
            raise UnsupportedError(
                f"mma.sync of {a} needs sm_{mma.capability} or later, not {self.machine.target}"
            )
        self.instructions = self.instructions or f"mma.sync.{mma.name}"
        return mma

    def operand(
        self,
        op: Contraction,
        which: str,
        type: DType,
        k_tile: int,
        copy: bool = False,
        pad: bool = False,
    ) -> Operand:
        """The contraction's "a" or "b" as a matrix that TMA loads, `k_tile` of K at a time.

        TMA reads an argument where it lies if that has the `type`, is contiguous along K (or, for
        16 bits, along M or N), and has strides that are multiples of 16 bytes. Anything else is an
        error unless it may `copy`: then a launch of its own writes a padded copy, once for a
        constant and otherwise in each call. A constant is then always copied, except that the
        weights of a grouped matmul, which are many, stay where they are if they can. With
        `pad`, it is copied in any case: TMA is slow at partial lines that every block fetches.
        """
        require_hopper(self.problem, self.machine)
        return operand(self, op, which, type, k_tile, copy or pad, pad)

    def im2col(self, op: Contraction, type: DType, k_tile: int) -> tuple[Operand, Operand]:
        """A and B of a convolution. TMA gathers A from the image, and B is copied as that `type`.

        K runs over taps and then channels, and each tap's channels are padded to whole `k_tile`s.
        A deconvolution is one convolution for each residue of its strides, which are the batch.
        """
        require_hopper(self.problem, self.machine)
        return windowed(self, op, type, k_tile)

    def gradient_im2col(
        self, op: Contraction, type: DType, k_tile: int
    ) -> tuple[Contraction, Operand]:
        """B of the gradient of a convolution's 16-bit weights, which TMA gathers from the image.

        K runs over pixels. The contraction is returned with each tap's columns padded to 64.
        """
        require_hopper(self.problem, self.machine)
        return gradient_windows(self, op, type, k_tile)

    def channels_last(self, op: Contraction, merged: bool = False) -> Contraction:
        """A convolution, or the gradient of its weights, that reads its channels in vectors.

        Unless the image lies so, a launch copies it, with zeros up to 16 bytes after each group.
        If `merged`, a line of taps shares that padding, which suits a first layer's few channels.
        """
        return channels_last(self, op, merged)

    def program(self) -> CudaProgram:
        """The launches, ready to compile."""
        pack = self.pack
        if pack or not self.run:
            # An empty launch starts once those before it have ended. After it, packed weights are
            # safe to read even for an early launch.
            with (fence := Grid("fence", 1, 32)).trace(self._evaluator):
                pack = [*pack, fence]
        instructions = self.instructions or "cuda cores"
        return CudaProgram(self.problem, self.machine, instructions, pack, self.run, self.sizes)
