"""Comparing a stored output with its reference."""

import numpy as np

from tilewright.kernels.reference.bounds import Array, Bounds
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.tuner.check.errors import WrongResultError

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_LARGEST_E4M3 = 448
_LAST_FLOAT_IN_S32 = 2**31 - 128


class Expectation:
    """Bounds rounded to an output's type once, so that each comparison is a few passes.

    If `spec` is only a box of the output, `origin` is where that starts.
    """

    def __init__(self, name: str, spec: TensorSpec, bounds: Bounds, origin: Shape = ()) -> None:
        self.name, self.type, self._origin = name, spec.type, origin or (0,) * len(spec.shape)
        value, low, high = (
            np.broadcast_to(np.asarray(part, np.float64), spec.shape)
            for part in (bounds.value, bounds.low, bounds.high)
        )
        # Rounding is monotonic, so the value itself may stand in for a bound that is NaN.
        low, high = np.fmin(low, value), np.fmax(high, value)
        undefined = np.isnan(value)
        self.free = np.isneginf(low) & np.isposinf(high)
        with np.errstate(all="ignore"):
            self.value = _rounded(value, spec.type)
            self.low, self.high = _rounded(low, spec.type), _rounded(high, spec.type)
            if spec.type.is_integer:
                self.free |= undefined
                self.nan_allowed = self.free
                if spec.type is DType.S32:
                    self.low = np.where(low >= 2**31, _LAST_FLOAT_IN_S32, self.low)
            else:
                self.nan_allowed = undefined | self.free | _overflows(low, high, spec.type)
                self.low = np.where(undefined, np.nan, self.low)
                if spec.type.bits < 32:  # Conversions may flush what is denormal as a float32.
                    self.low[(low > 0) & (low < _SMALLEST_NORMAL)] = 0
                    self.high = np.where((high < 0) & (high > -_SMALLEST_NORMAL), 0, self.high)
        self.measured = np.isfinite(self.low) & np.isfinite(self.high) & ~self.nan_allowed
        self.vacuous = bool((undefined | self.free).all())
        self.largest = float(np.abs(self.value).max(initial=0, where=self.measured))

    def shrink(self) -> int:
        """Hold the same values in fewer bytes, at some cost to each comparison; say how many."""
        if self.type.bits <= 16:
            type = (DType.F16 if self.type is DType.F16 else DType.BF16).numpy
            self.value, self.low, self.high = (
                part.astype(type) for part in (self.value, self.low, self.high)
            )
        self.free, self.nan_allowed, self.measured = (
            mask if mask.any() != mask.all() else np.array(mask.any())
            for mask in (self.free, self.nan_allowed, self.measured)
        )
        return self.nbytes

    @property
    def nbytes(self) -> int:
        masks = self.free, self.nan_allowed, self.measured
        return int(3 * self.value.nbytes + sum(mask.nbytes for mask in masks))

    def sentinel(self) -> Array:
        """A wrong value for every element, to show up those that a kernel leaves unwritten."""
        if self.type.is_integer or self.type is DType.F4_E2M1:
            least, greatest = self.type.limits if self.type.is_integer else (-6, 6)
            values = np.where(self.high < greatest, greatest, least)
        else:
            values = np.where(self.nan_allowed, np.float32(1), np.float32(np.nan))
        return values.astype(self.type.numpy)

    def compare(self, stored: Array) -> float:
        """The greatest absolute error. Raises if an element is wrong."""
        with np.errstate(all="ignore"):
            type = "float64" if self.value.itemsize == 8 else "float32"
            got, value, low, high = (
                part.astype(type, copy=False) for part in (stored, self.value, self.low, self.high)
            )
            right = (low <= got) & (got <= high)
            if not right.all():
                right |= self.free | (self.nan_allowed & np.isnan(got))
            if not right.all():
                raise WrongResultError(self._describe(np.asarray(~right), got, value, low, high))
            return float(np.abs(got - value).max(initial=0, where=self.measured))

    def _describe(self, wrong: Array, got: Array, value: Array, low: Array, high: Array) -> str:
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        index = [int(i) + start for i, start in zip(first, self._origin, strict=True)]
        return (
            f"{np.count_nonzero(wrong)} of {wrong.size} elements are wrong: {self.name}{index} is "
            f"{got[first]:.9g}, expected {value[first]:.9g} "
            f"(from {low[first]:.9g} to {high[first]:.9g})"
        )


def _rounded(values: Array, type: DType) -> Array:
    """Values as the type would store them, held in a float type that has them all."""
    if type.is_integer:
        least, greatest = type.limits
        whole = np.clip(np.rint(values), float(least), float(greatest))
        return np.asarray(whole, np.float32 if type.bits <= 8 else np.float64)
    if type is DType.F64:
        return np.array(values)
    single = values.astype(np.float32)
    if type is DType.F8_E4M3:
        single = np.asarray(np.clip(single, -_LARGEST_E4M3, _LARGEST_E4M3))
    return single.astype(type.numpy, copy=False).astype(np.float32, copy=False)


def _overflows(low: Array, high: Array, type: DType) -> Array | bool:
    """Where a type without infinities may store NaN instead of its greatest value."""
    if type is not DType.F8_E4M3:
        return False
    overflows: Array = np.isnan(np.maximum(-low, high).astype(np.float32).astype(type.numpy))
    return overflows
