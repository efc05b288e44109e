import ml_dtypes
import numpy as np
import pytest

import tilewright as tw


@pytest.mark.parametrize(
    ("problem", "text"),
    [
        (tw.matmul((2, 3), (3, 4)), "matmul 2x3:3x4"),
        (
            tw.matmul((5, 2, 3), (3, 4), dtype=ml_dtypes.bfloat16, bias=True, activation="silu"),
            "matmul --dt=bf16 --bia-dt=bf16 --bia_mask=4 --attr-post-ops=swish:1 5x2x3:1x3x4",
        ),
        (
            tw.linear((2, 3), (4, 3), dtype=("torch.float16", np.dtype("int8"), "f32")),
            "ip --dir=FWD_I --dt=f16:s8:f32 --attr-fpmath=f16:true mb2ic3oc4",
        ),
        (
            tw.conv((1, 4, 9, 8), (6, 2, 3, 1), stride=2, padding=(1, 0), dilation=2, groups=2),
            "conv --dir=FWD_I g2mb1ic4oc6_ih9oh4kh3sh2ph1dh1_iw8ow4kw1sw2pw0dw1",
        ),
        (
            tw.conv((1, 3, 9), (2, 3, 3), bias=True, activation="relu6", channels_last=False),
            "conv --stag=ncw --dtag=ncw --attr-post-ops=clip:0:6 mb1ic3oc2iw9kw3",
        ),
        (
            tw.attention((1, 4, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8), is_causal=True),
            "sdpa --ktag=abdc --mask=causal_top_left 1x4x5x8:1x2x8x7:1x2x7x8",
        ),
        (tw.softmax((2, 3, 4)), "softmax --axis=2 2x3x4"),
        (tw.layer_norm((2, 3)), "lnorm --dir=FWD_I --flags=CH --eps=1e-5 2x3"),
        (tw.rms_norm((2, 3), eps=0.5), "lnorm --dir=FWD_I --flags=CM --eps=0.5 2x3"),
    ],
    ids=str,
)
def test_a_constructor_gives_the_problem_of_its_text(problem, text):
    assert problem == tw.problem(text)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tw.matmul(np.ones((2, 3)), (3, 4)), "src must be a shape"),
        (lambda: tw.matmul((2, 3), (3, 4), dtype="complex64"), "dtype 'complex64'"),
        (lambda: tw.matmul((2, 3), (3, 4), activation="swiglu"), "activation: 'swiglu'"),
        (lambda: tw.linear((2, 3), (3, 4)), "src has 3 features"),
        (lambda: tw.conv((1, 4, 9), (2, 3, 3)), "src has 4 channels"),
        (lambda: tw.conv((1, 3, 2), (2, 3, 3), stride=2), "covers 3, but the padded input only 2"),
        (lambda: tw.conv((1, 3, 9), (2, 3, 3), dilation=0), "dilation: '0'"),
        (lambda: tw.softmax((2, 3), dim=-3), "dim: '-3'"),
    ],
)
def test_mistakes(call, words):
    with pytest.raises(tw.InputError, match=words):
        call()
