"""Convolutions whose results are known, and geometries that cannot be."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_right
from tilewright.kernels.reference import expected
from tilewright.problems.errors import InputError

INTEGER_TARGETS = ("host", "avx512_vnni", "amx")


@pytest.mark.parametrize("target", INTEGER_TARGETS)
def test_signed_weights_are_not_halved(target):
    text = "conv --dir=FWD_I --dt=s8:s8:s32 mb1ic3ih64oc8kh5"
    assert (assert_right(text, target, inputs={"src": 1, "wei": 1}) == 75).all()


@pytest.mark.parametrize("target", INTEGER_TARGETS)
def test_padding_stands_for_the_zero_point(target):
    zeros = "--attr-zero-points=src:common:31+dst:common:15"
    text = f"conv --dir=FWD_I --dt=u8:s8:f32 {zeros} mb1ic64ih14oc24oh14kh5ph2"
    assert (assert_right(text, target, inputs={"src": 31}) == 15).all()


def test_the_scale_of_dst_comes_before_saturation():
    text = "conv --dir=FWD_I --dt=s8:s8:s8 --attr-scales=dst:common:2 g4ic20ih5oc20oh5kh3ph1"
    wei = np.zeros((4, 5, 5, 3, 3))
    wei[:, :, 0, 1, 1] = -74
    assert (assert_right(text, inputs={"src": 2, "wei": wei}) == -74).all()


def test_a_window_of_padding_alone_gives_the_bias():
    bias = np.float32([1, 2, 3, 4])
    dst = assert_right("conv mb6ic4ih32iw32oc4kh3kw3ph1pw3", inputs={"bia": bias})
    assert (dst[..., [0, -1]] == bias[:, None, None]).all()


def test_padding_as_wide_as_the_kernel():
    dst = assert_right("conv --dir=FWD_I mb1ic1iw16oc1kw8pw7", inputs={"src": 1, "wei": 1})
    assert dst.ravel().tolist() == [*range(1, 8), *[8] * 9, *range(7, 0, -1)]


def test_signed_deconvolution_on_amx():
    assert_right("deconv --dt=s8:s8:s32 mb1ic64ih7oc32kh3sh2ph1", "amx")


def test_a_deconvolution_spreads_each_input():
    inputs = {"src": [1, 100], "wei": [1, 2, 3]}
    dst = assert_right("deconv --dir=FWD_I mb1ic1oc1iw2kw3sw2", inputs=inputs)
    assert dst.ravel().tolist() == [1, 2, 103, 200, 300]


@pytest.mark.parametrize("dt", ["f32", "bf16"])
@pytest.mark.parametrize("channels", ["ic3oc8", "ic17oc8", "g9ic9oc9"])
def test_a_nan_reaches_only_the_windows_that_hold_it(dt, channels):
    src = np.float32([1] * 6 + [np.nan] + [1] * 6)
    dst = assert_right(f"conv --dt={dt} mb1{channels}iw13kw3pw1", inputs={"src": src})
    assert np.flatnonzero(np.isnan(dst.astype(np.float32)).any((0, 1))).tolist() == [5, 6, 7]


def test_the_dw_post_op_pads_the_tensor_between_with_zeros():
    inputs = {"src": 1, "wei": 1, "bia": 1, "post_op0": 1, "post_op0_bias": 0.5}
    dst = assert_right("conv --attr-post-ops=dw:k3s1p1 mb1ic2oc1ih3kh1", inputs=inputs)
    assert (dst[0, 0] == 3 * np.outer([2, 3, 2], [2, 3, 2]) + 0.5).all()


@pytest.mark.parametrize("driver", ["conv", "deconv"])
def test_the_reference_agrees_with_pytorch(driver):
    torch = pytest.importorskip("torch")
    problem = tw.problem(f"{driver} g2mb2ic4oc6ih9iw8kh3kw2sh2sw3ph2pw1dh1dw0")
    rng = np.random.default_rng(0)
    inputs = {name: rng.random(spec.shape, np.float32) for name, spec in problem.inputs.items()}
    src, wei, bias = (torch.tensor(inputs[name]).double() for name in ("src", "wei", "bia"))
    layer = torch.conv2d if driver == "conv" else torch.conv_transpose2d
    wei = (wei if driver == "conv" else wei.transpose(1, 2)).flatten(0, 1)
    wanted = layer(src, wei, bias, stride=(2, 3), padding=(2, 1), dilation=(2, 1), groups=2)
    np.testing.assert_allclose(expected(problem, inputs)["dst"].value, wanted, rtol=1e-6)


def test_an_eltwise_post_op_has_no_scale():
    old, new = (f"deconv --attr-post-ops=relu:0.5{end} ic1oc1iw4kw3" for end in (":0:0.75", ""))
    assert tw.problem(old) == tw.problem(new)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("conv g3ic4oc6ih5kh3", ["3 groups", "ic4", "oc6"]),
        ("deconv g4ic4oc6ih5kh3", ["4 groups", "ic4", "oc6"]),
        ("conv ic1oc1ih3kh7ph1", ["covers 7", "only 5"]),
        ("conv ic1oc1iw6kw3dw2", ["covers 7", "only 6"]),
        ("pool ic1ih3kh7ph1", ["covers 7", "only 5"]),
        ("conv ic1oc1ih9oh2kh3ph0", ["ih9", "oh2"]),
        ("deconv ic1oc1iw2kw3pw2", ["2 x 2", "4 outputs"]),
        ("conv --attr-post-ops=dw:k3s1p1 ic1oc1ih5kh3", ["1x1", "3x3"]),
    ],
)
def test_an_impossible_geometry_is_refused_with_its_numbers(text, numbers):
    with pytest.raises(InputError) as refusal:
        tw.compile(text)
    assert all(number in str(refusal.value) for number in numbers)
