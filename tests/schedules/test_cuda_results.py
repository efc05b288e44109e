"""Every GPU schedule against the references, on ragged shapes. Also run under compute-sanitizer."""

import numpy as np
import pytest

from support import assert_right, assert_sampled_configs_right
from support.cuda_cases import CASES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("schedule", "text", "configs"),
    [
        pytest.param(schedule, text, configs, id=f"{schedule}: {text}")
        for schedule, cases in CASES.items()
        for text, configs in cases
    ],
)
def test_ragged_problems_are_right_on_every_path(schedule, text, configs):
    for config in ({}, *configs):
        assert_right(text, "cuda", {"schedule": schedule, **config})


@pytest.mark.parametrize("schedule", CASES)
def test_random_configs_are_right(schedule):
    assert_sampled_configs_right(CASES[schedule][0][0], 4, "cuda")


def test_a_tail_of_the_sum_does_not_read_the_next_row():
    src = np.full((16, 32, 40), np.nan)
    src[:, 0] = 1
    dst = assert_right("matmul --dt=bf16 16x32x40:16x40x64", "cuda", inputs={"src": src})
    assert np.isfinite(dst[:, 0].astype(np.float32)).all()


def test_8_bit_products_do_not_saturate():
    dst = assert_right("matmul --dt=u8:s8:s32 1x2:2x1", "cuda", inputs={"src": 255, "wei": 127})
    assert dst.item() == 64770


def test_a_variance_does_not_cancel():
    dst = assert_right("lnorm --dir=FWD_I 1x4", "cuda", inputs={"src": 40000 + np.arange(4)})
    assert dst[0, 0] == -dst[0, 3] < -1


def test_a_wholly_masked_row_of_attention_is_zero():
    mask = np.zeros((1, 1, 70, 200))
    mask[..., 3, :], mask[..., 4, :], mask[..., 5, 1:] = -np.inf, -1e30, -np.inf
    text = "sdpa --dt=bf16 --mask=buffer_2d 1x2x70x64:1x2x64x200:1x2x200x64"
    dst = assert_right(text, "cuda", inputs={"mask": mask}).astype(np.float32)
    assert not dst[:, :, 3].any()
    assert dst[:, :, 4:6].any()


@pytest.mark.parametrize("length", [-1, 1, 63, 64, 201, 500])
def test_keys_past_a_given_length_are_never_read(length):
    text = "sdpa --dt=f16 --ktag=abdc --keys=variable --mask=causal_bottom_right "
    text += "1x4x3x64:1x2x64x300:1x2x300x64"
    used = np.where(np.arange(300) < length, np.cos(np.arange(300)), np.nan)
    inputs = {"key_length": length, "key": used, "value": used[:, None]}
    config = {"schedule": "attention", "columns": 64, "split": 1 + length % 2 * 2}
    assert np.isfinite(assert_right(text, "cuda", config, inputs)).all()
