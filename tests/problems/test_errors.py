"""Each mistake is refused with the words and numbers that let a user mend it."""

import pytest

from tilewright.problems import parse
from tilewright.problems.errors import InputError, UnsupportedError

MISTAKES = {
    "": "not a problem",
    "matmull 2x3:3x4": "not a driver: matmul",
    "matmul --dtt=f32 2x3:3x4": "did you mean --dt?",
    "matmul --dt 2x3:3x4": "--dt=VALUE",
    "matmul --dt=float32 2x3:3x4": "--dt=float32: 'float32' is not a data type: f64, f32",
    "matmul --dt=f32:f32 2x3:3x4": "1 or 3",
    "matmul --dt=f32,bf16 2x3:3x4": "one problem",
    "matmul 2x3:3x4 --dt=bf16": "options first",
    "matmul 2x3:4x5": "src 2x3 and wei 4x5 disagree on K",
    "matmul 2x3:3x4:2x4": "found 3 tensors",
    "matmul 4x4:4x4*3": "'4x4*3' is not a list of sizes",
    "matmul 2x3x4:3x4x5": "do not broadcast",
    "matmul --dt=bf16:s8:bf16 2x3:3x4": "--attr-fpmath=bf16:true",
    "matmul --stag=aBx 2x3:3x4": "capitals and blocks",
    "matmul --stag=ab 2x2x3:2x3x4": "all 3 dimensions",
    "matmul --stag=ab --strides=8x1:: 2x3:3x4": "both --stag=ab and --strides",
    "matmul --strides=2x1:: 2x3:3x4": "overlap",
    "matmul --attr-scales=wei:per_ocic:f32:5x1 2x8:8x4": "dimensions of wei, 8x4",
    "matmul --attr-scales=wei:per_oc:f32:4x1 2x8:8x4": "mask must be 3",
    "matmul --attr-scales=wei:per_oc:0.5 2x3:3x4": "only a common wei takes a value",
    "matmul --attr-scales=src:common:-1 2x3:3x4": "not negative",
    "matmul --attr-scales=bia:common 2x3:3x4": "src, wei, dst",
    "matmul --attr-zero-points=src:common:1 2x3:3x4": "integer src, not f32",
    "matmul --dt=u8 --attr-zero-points=src:common:300:u8 2x3:3x4": "from 0 to 255",
    "matmul --attr-post-ops=gelu 2x3:3x4": "gelu_erf, gelu_tanh",
    "matmul --attr-post-ops=add 2x3:3x4": "add:f32",
    "conv --dir=BWD_DW ic1oc1ih3kh3": "BWD_D or BWD_W",
    "conv --dir=BWD_D --dt=s8 ic1oc1ih3kh3": "needs a float",
    "conv --dir=BWD_D --attr-post-ops=relu ic1oc1ih3kh3": "takes no post-ops",
    "eltwise --dir=BWD_D --alg=gelu_erf_dst 8": "has no _dst form",
    "matmul --attr-post-ops=sum:1:0:s8 2x3:3x4": "another size",
    "matmul --attr-post-ops=" + "+".join(["relu"] * 33) + " 2x3:3x4": "more than 32",
    "eltwise " + "x".join("1" * 13): "more than 12 dimensions",
    "eltwise 1000000x1000000x1000000": "this machine's memory",
    "eltwise --alg=soft_relu 4": "divides by alpha",
    "conv g3ic4oc6ih5kh3": "3 groups must divide both ic4 and oc6",
    "conv ic1oc1ih3kh7ph1": "covers 7 on axis h, but the padded input is only 5",
    "conv ic1oc1ih9oh2kh3ph0": "ih9 and oh2",
    "conv ic1oc1ih10kh3sw2": "iw is missing",
    "conv ic1oc1id4kd1iw4kw1": "axes d and w",
    "conv ic1__oc1ih3kh3": "cannot read '_oc1ih3kh3'",
    "conv --attr-post-ops=dw:k3s1p1 ic1oc1ih5kh3": "1x1 conv, not a 3x3",
    "pool --alg=avg_np ic1ih5kh2ph2": "padding of 2",
    "softmax --axis=2 4x5": "--axis=2 is outside 4x5",
    "softmax --inplace=true --ddt=bf16 4x5": "--inplace needs",
    "binary 4x5:4x3": "4x5 and 4x3 do not broadcast",
    "prelu 4x1:4x3": "wei 4x3 does not broadcast to src 4x1",
    "concat 2x3:4x3": "2x3 and 4x3 may differ only on axis 1",
    "reduction 4x5:2x5": "4x5 does not reduce to 2x5",
    "shuffle --group=4 2x6": "--group=4 does not divide 6",
    "gnorm g3ic8": "3 groups must divide ic8",
    "lnorm --flags=R 2x3": "R is not a flag of lnorm",
    "sdpa 1x2x5x8:1x2x7x8:1x2x7x8": "transposed",
    "sdpa 1x4x5x8:1x3x8x7:1x3x7x8": "must divide 4",
    "rnn --alg=VANILLA_GRU sic4dhc8": "sic4 dhc8 dic8: a GRU needs sic = dic",
    "matmul --grouped=0:2:1+2 4x3:2x3x4": "2 groups of 3 rows in all, but the shapes have 2 and 4",
    "matmul --attr-dropout=1.5 2x3:3x4": "from 0 to 1",
    "matmul --attr-scales=dst:mx:e8m0:1x32 2x4:4x32": "fp8 or fp4 dst",
}

NOT_OURS = {
    "zeropad 4x5": "zeropad",
    "rnn --skip-nonlinear=true sic4": "skip-nonlinear",
    "lnorm --attr-dropout=0.5 2x3": "dropout",
    "matmul --attr-rounding-mode=wei:stochastic 2x3:3x4": "only dst",
    "matmul --encoding=csr+0.9:: --attr-scales=src:common 2x3:3x4": "src_scales",
    "matmul --grouped=1:2:1+2 2x3:2x3x4": "only the rows",
}


@pytest.mark.parametrize(("text", "words"), MISTAKES.items())
def test_mistakes(text, words):
    with pytest.raises(InputError) as raised:
        parse(text)
    assert words in str(raised.value)
    assert not isinstance(raised.value, UnsupportedError)


@pytest.mark.parametrize(("text", "words"), NOT_OURS.items())
def test_what_is_well_formed_but_unsupported_is_named(text, words):
    with pytest.raises(UnsupportedError, match=words):
        parse(text)
