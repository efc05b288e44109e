"""The geometry of a sliding window, as convolution, deconvolution and pooling write it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from tilewright.problems import descriptors, sizes
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.tensor import Shape

KEYS = tuple(key + axis for axis in "dhw" for key in "iokspd")

Padding = tuple[tuple[int, int], ...]


class _WrittenAxis(NamedTuple):
    input: int
    output: int
    kernel: int
    stride: int
    dilation: int
    padding: tuple[int, int]


@dataclass(frozen=True)
class WindowShape:
    """An entry for each spatial axis. Dilation 1 has no gaps; right padding may be negative."""

    input: Shape
    output: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    padding: Padding

    @classmethod
    def read(cls, found: Mapping[str, str], driver: str) -> Self:
        names = descriptors.axes([axis for axis in "dhw" if _is_present(found, axis, driver)])
        if not names:
            raise InputError("no spatial axis is given, as by ih7kh3")
        return cls(*zip(*(_axis(found, name, driver) for name in names), strict=True))

    @property
    def text(self) -> str:
        keys = {"i": self.input, "o": self.output, "k": self.kernel}
        if set(self.strides) != {1}:
            keys["s"] = self.strides
        keys["p"] = tuple(left for left, _ in self.padding)
        if set(self.dilations) != {1}:
            keys["d"] = tuple(dilation - 1 for dilation in self.dilations)
        return descriptors.spatial_text(**keys)


def extent(kernel: int, dilation: int) -> int:
    """The distance that a window covers."""
    return (kernel - 1) * dilation + 1


def widest(sides: tuple[int, int]) -> int:
    """The most padding at either end of an axis. That on the right may vary with the image."""
    return max(map(sizes.greatest, sides))


def _is_present(found: Mapping[str, str], axis: str, driver: str) -> bool:
    keys = "iokp" if driver == "pool" else "iokpd"
    return descriptors.size(found, "s" + axis, 1) != 1 or any(
        descriptors.size(found, key + axis, 0, least=0) for key in keys
    )


def _axis(found: Mapping[str, str], axis: str, driver: str) -> _WrittenAxis:
    size, kernel = (descriptors.size(found, key + axis) for key in "ik")
    stride = descriptors.size(found, "s" + axis, 1)
    output, left, gaps = (descriptors.size(found, key + axis, 0, least=0) for key in "opd")
    covered = extent(kernel, gaps + 1)
    has_output, shortest = output != 0, sizes.least(size)
    hint = f"; let the range of i{axis}{size} start higher" * isinstance(size, sizes.Size)
    if not has_output and driver == "deconv":
        output = (size - 1) * stride + covered - 2 * left
        if (fewest := sizes.least(output)) <= 0:
            raise InputError(
                f"padding of 2 x {left} leaves none of {fewest + 2 * left} outputs on axis {axis}"
                + hint
            )
    elif not has_output:
        output = _truncated(size - covered + 2 * left, stride) + 1
        if sizes.least(output) <= 0:
            raise InputError(
                f"the kernel covers {covered} on axis {axis}, but the padded input is only "
                f"{shortest + 2 * left} (i{axis}{shortest} p{axis}{left}){hint}"
            )
    steps, length = (size, output) if driver == "deconv" else (output, size)
    total = (steps - 1) * stride + covered - length
    if has_output and "p" + axis not in found:
        left = _truncated(total, 2)
        if isinstance(left, sizes.Size):
            raise InputError(f"the padding would depend on {size}; give it, as in p{axis}1")
    least = -stride if driver == "pool" else 1 - stride
    if left < 0 or sizes.least(total - left) < least or sizes.least(output) < 1:
        raise ConflictError(
            f"i{axis}{size} and o{axis}{output} do not fit a kernel that covers {covered} at "
            f"stride {stride}: padding would be {left} and {total - left}, "
            f"but must be at least 0 and {least}"
        )
    return _WrittenAxis(size, output, kernel, stride, gaps + 1, (left, total - left))


def _truncated(numerator: int, denominator: int) -> int:
    """Division toward zero, as in C, of a number. A size is rounded down."""
    is_negative = not isinstance(numerator, sizes.Size) and numerator < 0
    return -(-numerator // denominator) if is_negative else numerator // denominator
