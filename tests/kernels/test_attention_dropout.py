"""Dropout of attention's probabilities, forward and backward."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_right
from tilewright.problems.errors import UnsupportedError

HEADS = "--mask=causal_top_left 2x4x37x16:2x2x16x45:2x2x45x8"


@pytest.mark.parametrize("options", ["--dt=f32", "--dt=bf16", "--dir=BWD_D"])
def test_it_is_what_the_reference_draws(options):
    assert_right(f"sdpa {options} --attr-dropout=0.3 {HEADS}")


def test_draws_have_the_right_rate_and_are_independent():
    kernel = tw.compile("sdpa --attr-dropout=0.25 1x2x256x1:1x2x1x256:1x2x256x256")
    zeros, value = np.zeros((1, 2, 256, 1), "f4"), np.tile(np.eye(256, dtype="f4"), (1, 2, 1, 1))

    def kept(**drawn):
        weights = kernel(query=zeros, key=zeros.swapaxes(2, 3).copy(), value=value, **drawn)[0]
        np.testing.assert_allclose(weights[weights > 0], 1 / 256 / 0.75, rtol=1e-5)
        return weights > 0

    first = kept()
    assert abs(first.mean() - 0.75) < 0.005
    others = [
        kept(dropout_seed=1),
        kept(dropout_offset=1),
        *(np.roll(first, 1, d) for d in range(3)),
    ]
    assert all(abs(np.corrcoef(first.ravel(), x.ravel())[0, 1]) < 0.015 for x in others)
    assert np.array_equal(first, kept())


def test_its_numbers_stay_out_of_the_key_and_no_mask_is_stored():
    first, second = (tw.problem(f"sdpa --attr-dropout={x} {HEADS}") for x in ("0.1:7", "runtime"))
    assert first.key == second.key != tw.problem(f"sdpa {HEADS}").key
    with pytest.raises(UnsupportedError, match="no dropout mask"):
        tw.problem(f"sdpa --attr-dropout=0.1:7:abx {HEADS}")
