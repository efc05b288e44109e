"""Pooling, resampling and the primitives that move elements, on inputs whose results are known."""

import ml_dtypes
import numpy as np
import pytest

from support import assert_right


def test_the_divisor_of_an_average_at_the_border():
    padded, unpadded = (
        assert_right(f"pool --alg={alg} mb1ic1ih5oh3kh2sh2", inputs={"src": 1})[0, 0]
        for alg in ("avg_p", "avg_np")
    )
    assert padded.tolist() == [[1, 1, 0.5], [1, 1, 0.5], [0.5, 0.5, 0.25]]
    assert (unpadded == 1).all()


def test_padding_never_wins_a_maximum():
    assert (assert_right("pool --dt=s8 --tag=axb ic19ih5kh3ph1", inputs={"src": -5}) == -5).all()
    dst = assert_right("pool --dt=s8:f32 mb1ic1iw2kw2pw2", inputs={"src": [-5, -7]})
    assert dst.ravel().tolist() == [-128, -5, -5, -7, -128]


def test_resampling_takes_the_centres_of_pixels():
    near, linear = (
        assert_right(f"resampling --alg={alg} mb1ic1iw2ow4", inputs={"src": [0, 8]}).ravel()
        for alg in ("nearest", "linear")
    )
    assert (near.tolist(), linear.tolist()) == ([0, 0, 8, 8], [0, 2, 6, 8])


def test_lrn_divides_by_the_whole_window_at_the_border():
    dst = assert_right("lrn mb1ic3ls3alpha3beta1k1", inputs={"src": 1})
    np.testing.assert_allclose(dst, [[1 / 3, 1 / 4, 1 / 3]], rtol=1e-6)


@pytest.mark.parametrize("shapes", ["2x0:2x3", "2x3:2x0"])
def test_concat_with_an_empty_input_gives_the_other(shapes):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    dst = assert_right(f"concat {shapes}", inputs={f"src{int(shapes[2] == '0')}": values})
    assert np.array_equal(dst, values)


def test_shuffle_transposes_an_axis():
    dst = assert_right("shuffle --group=2 1x6", inputs={"src": np.arange(6)})
    assert dst.tolist() == [[0, 2, 4, 1, 3, 5]]


def test_s32_arithmetic_is_exact_and_saturates():
    inputs = {"src0": [2**24 + 1, 2**31 - 1, -(2**31)], "src1": [2, 1, -1]}
    dst = assert_right("binary --sdt=s32:s32 --ddt=s32 3:3", inputs=inputs)
    assert dst.tolist() == [2**24 + 3, 2**31 - 1, -(2**31)]


def test_a_copy_keeps_every_bit():
    bits = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    inputs = {"src": bits.view(ml_dtypes.bfloat16)}
    dst = assert_right("reorder --sdt=bf16 --ddt=bf16 --dtag=ba 256x256", inputs=inputs)
    assert np.array_equal(dst.view(np.uint16), bits)


def test_compensation_sums_the_stored_codes():
    text = "reorder --ddt=s8 --oflag=s8s8_comp:1+zp_comp:1 2x3"
    out = assert_right(text, inputs={"src": [[0.5, 1.5, 300], [-1, -2, -300]]})
    assert out["zp_comp"].tolist() == [[-129], [131]]
    assert np.array_equal(out["s8s8_comp"], 128 * out["zp_comp"])
