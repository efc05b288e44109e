"""Deconvolution, as one small convolution for each residue of the stride.

Output `q * stride + residue` takes only every few taps of the kernel, and those from neighbouring
inputs around `q`. So no zeros are inserted between the inputs, and none are multiplied.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from tilewright.dsl.expr import Expr, Position, all_of, guarded, read, shape_of
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.quantization import dequantized
from tilewright.kernels.conv import filters, layer, padded
from tilewright.problems.drivers.conv import Deconvolution


@dataclass(frozen=True)
class _Residues:
    """A residue's taps lie `step` apart in the kernel, and are walked backwards."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    dilation: int
    left: int

    @property
    def step(self) -> int:
        return self.stride // gcd(self.stride, self.dilation)

    @property
    def taps(self) -> int:
        return -(-self.kernel // self.step)

    @property
    def quotients(self) -> int:
        return -(-self.outputs // self.stride)

    @property
    def padding(self) -> tuple[int, int]:
        """The zeros before and after the inputs that some residue's taps reach."""
        starts = [self.start(residue) for residue in range(self.stride)]
        last = max(starts) + self.quotients - 1 + self.reach(self.taps - 1)
        return -min(starts), last + 1 - self.inputs

    def tap(self, residue: Position, j: Position | int) -> Position:
        """The kernel's index: one for which `residue + left - tap * dilation` is whole strides."""
        common = self.stride // self.step
        first = (residue + self.left) // common * pow(self.dilation // common, -1, self.step)
        return first % self.step + (self.taps - 1 - j) * self.step

    def has_tap(self, residue: Expr, j: Expr) -> list[Expr]:
        common = self.stride // self.step
        reached = [((residue + self.left) % common).equal(0)] if common > 1 else []
        return reached + ([self.tap(residue, j) < self.kernel] if self.kernel % self.step else [])

    def start(self, residue: Position) -> Position:
        """The input that a residue's tap 0 reads, relative to the quotient."""
        return (residue + self.left - self.tap(residue, 0) * self.dilation) // self.stride

    def reach(self, j: Position) -> Position:
        """How much further its tap j reads."""
        return j * (self.step * self.dilation // self.stride)


def declare(problem: Deconvolution) -> Declaration:
    sizes = problem.src.shape[2:], problem.dst.shape[2:], problem.kernel
    lefts = [left for left, _ in problem.padding]
    axes = list(map(_Residues, *sizes, problem.strides, problem.dilations, lefts))
    inputs = placeholders(problem)
    src = padded(dequantized(inputs, "src"), tuple(axis.padding for axis in axes))
    wei = filters(problem, inputs)
    groups, outputs, channels, *_ = shape_of(wei)

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        (n, g, o, *position), (*js, i) = at, k
        each = list(zip(axes, position[: len(axes)], position[len(axes) :], js, strict=True))
        pixel = [q + a.reach(j) + a.start(r) + a.padding[0] for a, q, r, j in each]
        exists = all_of(condition for a, _, r, j in each for condition in a.has_tap(r, j))
        weight = guarded(exists, read(wei, g, o, i, *(a.tap(r, j) for a, _, r, j in each)))
        return read(src, n, g * channels + i, *pixel) * weight

    shape = [problem.dst.shape[0], groups, outputs, *(a.quotients for a in axes), *problem.strides]
    total = summed(shape, [*(axis.taps for axis in axes), channels], product)

    def interleaved(n: Expr, g: Expr, o: Expr, *position: Expr) -> Expr:
        pairs = list(zip(position, problem.strides, strict=True))
        return read(total, n, g, o, *(x // s for x, s in pairs), *(x % s for x, s in pairs))

    return layer(problem, inputs, interleaved)
