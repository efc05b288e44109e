"""Narrow floats against ml_dtypes: every code, and the values around every rounding boundary."""

import numpy as np
import pytest

import tilewright as tw
from support import machine_or_skip
from tilewright.problems.dtypes import DType

TARGETS = ("avx2", "avx512_bf16", "neon")
NARROW = ("bf16", "f16", "f8_e4m3", "f8_e5m2", "f4_e2m1")


def every_value(name):
    type = DType(name)
    return np.arange(2**type.bits, dtype=f"u{type.numpy.itemsize}").view(type.numpy)


def convert(values, source, result, target):
    machine_or_skip(target)
    kernel = tw.compile(f"reorder --sdt={source} --ddt={result} {values.size}", target=target)
    return kernel(src=values).astype(np.float32)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NARROW)
def test_every_code_is_read_exactly(name, target):
    values = every_value(name)
    np.testing.assert_array_equal(convert(values, name, "f32", target), values.astype(np.float32))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NARROW)
def test_values_round_to_the_nearest_and_ties_to_even(name, target):
    exact = np.unique(every_value(name).astype(np.float32))
    exact = exact[np.isfinite(exact) & ((abs(exact) >= 2.0**-126) | (exact == 0))]
    ties = exact[:-1] / 2 + exact[1:] / 2
    ties = ties[abs(ties) >= 2.0**-126]  # vcvtneps2bf16 flushes denormals
    values = np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), ties])
    expected = values.astype(DType(name).numpy).astype(np.float32)
    np.testing.assert_array_equal(convert(values, "f32", name, target), expected)
