"""Dropout, stochastic rounding and computed scales."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_right
from support.training_cases import STAGED
from tilewright.kernels.reference.staged import _uniform


@pytest.mark.parametrize("text", STAGED)
def test_against_the_reference(text):
    assert_right(text)


def test_the_generator_is_philox():
    """The known answer of Random123 for a counter and a key of zeros."""
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    np.testing.assert_array_equal(_uniform(0, 0, np.arange(4)), (words >> 8) / 2**24)


def test_dropout_keeps_the_mean_and_follows_its_arguments():
    kernel, src = tw.compile("eltwise --attr-dropout=0.25:7 100x1000"), np.ones((100, 1000), "f4")
    dst, mask = kernel(src=src)
    np.testing.assert_allclose(dst, mask / 0.75, rtol=1e-6)
    assert abs(mask.mean() - 0.75) < 0.005
    assert (kernel(src=src, dropout_seed=7).dropout_mask == mask).all()
    assert abs((kernel(src=src, dropout_seed=2**40).dropout_mask == mask).mean() - 0.625) < 0.01
    assert not kernel(src=src, dropout_probability=1.0).dst.any()


def test_stochastic_rounding_has_no_bias():
    kernel = tw.compile("reorder --ddt=bf16 --attr-rounding-mode=dst:stochastic 100000")
    dst = kernel(src=np.full(100000, -1 - 2**-9, "f4")).astype(np.float64)
    assert set(dst) == {-1, -1 - 2**-7}
    assert abs(dst.mean() + 1 + 2**-9) < 2**-14


def test_an_mx_scale_brings_a_group_to_the_top_of_its_type():
    kernel = tw.compile("reorder --ddt=f8_e4m3 --attr-scales=dst:mx:e8m0:1x32 3x32")
    dst, scales = kernel(src=np.outer([3.0, 0, 511], np.ones(32)).astype("f4"))
    assert scales.astype(np.float64).ravel().tolist() == [2**-7, 2**-127, 1]
    assert dst.astype(np.float64)[:, 0].tolist() == [384, 0, 448]
