"""A sum of integers that can pass s32 is right or refused."""

import numpy as np
import pytest

import tilewright as tw
from support.kernels import assert_right
from tilewright.problems import parse
from tilewright.schedules.registry import spaces_for
from tilewright.targets import host

BOTH = "--attr-zero-points=src:common:255+wei:common:127"


@pytest.mark.parametrize(
    ("text", "most"),
    [
        ("matmul --dt=u8:s8:f32 1x{0}:{0}x1", 65793),
        ("matmul --dt=s8:s8:s32 1x{0}:{0}x1", 131071),
        ("matmul --dt=u8:s8:f32 " + BOTH + " 1x{0}:{0}x1", 33025),
        ("matmul --dt=u8:s8:f32 --grouped=0:2:1+1 2x{0}:2x{0}x4", 65793),
        ("matmul --dt=u8:s8:f32 --encoding=csr+0.5:: 2x{0}:{0}x4", 65793),
        ("matmul --dt=u8:s8:f32 --attr-dropout=0.5 2x{0}:{0}x4", 65793),
        ("brgemm --dt=u8:s8:f32 --bs=2 1x{0}:{0}x4", 32896),
        ("ip --dt=u8:s8:f32 mb1ic{0}ih2iw2oc4", 16448),
        ("conv --dt=u8:s8:f32 mb1ic{0}oc4ih3kh3", 7310),
        ("deconv --dt=u8:s8:f32 mb1ic{0}oc4ih2oh6kh4sh2", 16448),
        ("rnn --alg=VANILLA_LSTM --cfg=u8u8u8u8 --prop=FWD_I l1t1mb1sic4slc{0}dhc4", 65793),
        ("reorder --sdt=s8 --ddt=s8 --oflag=s8s8_comp:1 2x{0}", 131071),
    ],
)
def test_the_first_length_that_can_overflow_is_refused(text, most):
    assert spaces_for(parse(text.format(most)), host.resolve())
    too_long = parse(text.format(most + 1))  # A database may have it.
    with pytest.raises(tw.InputError, match="overflow s32"):
        tw.compile(too_long)


@pytest.mark.parametrize("target", ["host", "avx2", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("options", "depth", "src", "wei", "term"),
    [
        ("--dt=u8:s8:s32", 65793, 255, -128, -32640),
        ("--dt=s8:s8:s32", 131071, -128, -128, 16384),
        ("--dt=s8:s8:s32", 131071, 127, -128, -16256),
        (f"--dt=u8:s8:s32 {BOTH}", 33025, 0, -128, 65025),
        ("--dt=u8:s8:f32 --attr-scales=wei:3:f32:4096x1", 2**17, 255, -128, -32640),
    ],
)
def test_the_longest_sums_are_exact(options, depth, src, wei, term, target):
    inputs = {"src": src, "wei": wei} | ({"wei_scales": 1} if "scales" in options else {})
    dst = assert_right(f"matmul {options} 2x{depth}:{depth}x16", target, inputs=inputs)
    assert (dst == term * depth).all()


def test_reductions_and_pooling_have_no_limit():
    inputs = {"src": 2**30}
    assert assert_right("reduction --sdt=s32 --ddt=f32 1x8:1x1", inputs=inputs) == 2**33
    assert np.all(assert_right("pool --alg=avg_p --dt=s32 mb1ic1ih3kh3", inputs=inputs) == 2**30)
