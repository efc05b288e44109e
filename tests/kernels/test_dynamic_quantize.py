import numpy as np
import pytest

import tilewright as tw
from support.kernels import assert_right, assert_right_at_sizes, assert_sampled_configs_right


@pytest.mark.parametrize(
    "text",
    [
        "2x19x100:2x19x1",
        "--sdt=bf16 --ddt=s8 --alg=symmetric 5x3x32:5x3x1",
        "--alg=symmetric --stag=axb 2x24x9x7:2x1x1x1",
        "37x50:1x1",
        "--ddt=s8 --alg=symmetric --strides=24x1x144 3x24x9:3x1x9",
    ],
)
def test_sampled_configs_match_the_reference(text):
    assert_sampled_configs_right(f"dynamic_quantize {text}", 2)


def test_rows_may_vary():
    assert_right_at_sizes("dynamic_quantize --size=m=1:64 {m}x48:{m}x1")


def test_rows_of_zeros_of_one_sign_and_of_tiny_values():
    rows = np.array([[0], [1], [-1], [1e-42], [1e30]]) * np.linspace(1, 2, 40)
    assert_right("dynamic_quantize 5x40:5x1", inputs={"src": rows})


def test_values_near_a_half_round_as_onnx_defines():
    scale = np.float32(25.5) / np.float32(255)
    halves = (np.arange(-31, 224, dtype=np.float32) + np.float32(0.5)) * scale
    src = np.hstack(
        [np.float32([-3.1, 22.4]), halves, *(np.nextafter(halves, e) for e in (-99, 99))]
    )
    dst, [scale], [zero] = tw.compile(f"dynamic_quantize --alg=onnx {src.size}:1")(src=src)
    assert scale == (src.max() - src.min()) / np.float32(255)
    np.testing.assert_array_equal(dst, (np.rint(src / scale) + zero).clip(0, 255))


def test_a_nan_spoils_the_scale_of_its_own_row():
    src = np.ones((2, 70), np.float32)
    src[0, 33] = np.nan
    _, scales, _ = tw.compile("dynamic_quantize 2x70:2x1")(src=src)
    np.testing.assert_allclose(scales.ravel(), [np.nan, 1 / 255], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"), [("--ddt=s8 4x8:4x1", "dst must be u8"), ("4x8:4x2", "stay or become 1")]
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(f"dynamic_quantize {text}")
