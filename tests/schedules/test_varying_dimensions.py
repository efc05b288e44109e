"""Sums, products and windows are right along a dimension that is known only at run time."""

import numpy as np
import pytest

import tilewright as tw
from support.kernels import assert_right_at_sizes
from tilewright.problems import parse, sizes

# A sample point, as in @16, makes one part, which must be right over all of its ranges.
ROWS = [
    "softmax --size=n=0:5@4+l=0:200@64 --axis=1 {n}x{l}",
    "softmax --size=l=1:70@9 --alg=logsoftmax --axis=1 3x{l}x20",
    "reduction --size=n=1:3+l=0:150 --alg=mean {n}x{l}x24:{n}x1x24",
    "reduction --size=h=1:9@4+w=1:20@1 --alg=max 2x5x{h}x{w}:2x5x1x1",
    "lnorm --size=c=1:100@8 --flags=CH 5x{c}",
    "gnorm --size=n=1:3@1+h=1:30@16+w=1:30@16 --tag=axb --flags=CH g4mb{n}ic24ih{h}iw{w}",
    "bnorm --size=n=0:3@2+h=1:20@8 --tag=aBx8b --flags=CH mb{n}ic5ih{h}",
]
PRODUCTS = [
    "matmul --size=n=0:40@20 --weights=variable --wtag=acb 2x3x16:2x16x{n}",
    "matmul --size=l=0:70@32 --weights=variable 2x{l}x{l}:2x{l}x16",
    "matmul --size=k=0:70@32 --weights=variable --dt=s8:s8:f32 5x{k}:{k}x16",
    "brgemm --size=m=0:20@4 --bs=3 {m}x8:8x16",
]
WINDOWS = [
    "pool --size=n=0:2@1+h=1:20@8+w=1:30@8 --tag=axb mb{n}ic24ih{h}iw{w}kh3kw3sh2sw2ph1pw1",
    "pool --size=w=1:90@16 --alg=avg_np mb1ic3iw{w}kw3sw2pw1",
    "lrn --size=h=1:12@4 --alg=within --tag=axb mb2ic7ih{h}",
    "resampling --size=h=1:12@8+o=1:20@8 --alg=linear --tag=axb mb2ic16ih{h}oh{o}",
    "conv --size=n=0:5@2 mb{n}ic16ih5oc16kh3ph1",
    "conv --size=h=1:9@4+w=1:20@4 --dt=s8:s8:f32 mb1ic16ih{h}iw{w}oc16kh3kw3sh2sw2ph1pw1",
    "conv --size=h=1:24@8 mb1ic3ih{h}oc16kh7sh2ph3",
    "conv --size=h=1:20@4 g24mb1ic24ih{h}oc24kh3ph1",
    "conv --size=n=1:3@1+h=1:9@2 mb{n}ic24ih{h}oc24kh1sh2",
    "conv --size=n=0:5@1 --alg=wino mb{n}ic16ih4oc16kh3ph1",
    "conv --size=h=1:12@2 --attr-post-ops=dw:k3s2p1 mb1ic8ih{h}oc16kh1",
    "deconv --size=h=1:12@4 mb1ic16ih{h}oc16kh4sh2ph1",
]
COMPOSITES = [
    "rnn --size=n=1:3@1+t=1:5@2 --alg=VANILLA_LSTM --direction=concat l1t{t}mb{n}sic16",
    "softmax --size=l=1:20@4 --attr-dropout=0.5:7 3x{l}",
]


@pytest.mark.parametrize("text", ROWS + PRODUCTS + WINDOWS + COMPOSITES)
def test_right_at_the_ends_and_between(text):
    assert_right_at_sizes(text)


@pytest.mark.parametrize("rows", [1, 64])
def test_a_sum_made_for_short_rows_loses_nothing_over_a_long_one(rows):
    """A running float32 total of three million tenths is off by several per cent."""
    text = f"reduction --size=n=1:64@{rows}+l=1:1000000000@8 --alg=mean {{n}}x{{l}}x2:{{n}}x1x2"
    mean = tw.compile(text)(src=np.full((1, 3_000_000, 2), 0.1, np.float32))
    np.testing.assert_allclose(mean, 0.1, rtol=3e-5)


def test_a_graph_derives_the_sizes_of_its_images():
    height, width = tw.Size("height", 1, 9), tw.Size("width", 1, 5)
    w = np.random.default_rng(0).standard_normal((4, 2, 3, 3), np.float32)

    def kernel(*sides):
        g = tw.Graph()
        y = g.conv(g.input("x", (1, 2, *sides)), g.constant("w", w.shape), stride=2, padding=1)
        return tw.compile(g.partition(y=g.pool("max", y, 3, stride=2, padding=1))).bind(w=w)

    x = np.random.default_rng(1).standard_normal((1, 2, 9, 4), np.float32)
    np.testing.assert_allclose(kernel(height, width)(x=x), kernel(9, 4)(x=x), 1e-5, 1e-5)


def test_right_padding_is_a_size_with_tight_bounds():
    conv = tw.conv((1, 8, (tw.Size("h", 1, 4096) + 1) // 2), (8, 8, 3), stride=2, padding=1)
    ((_, right),) = conv.padding
    assert (sizes.least(right), sizes.greatest(right)) == (0, 1)
    assert parse(conv.text) == conv
    assert conv.at({"h": 13}) == tw.conv((1, 8, 7), (8, 8, 3), stride=2, padding=1)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("conv --size=n=1:8 mb1ic{n}ih5oc8kh3", "ic must be a number"),
        ("conv --size=n=1:8 mb1ic8ih{n}oc8kh3", "range of ih{n} start higher"),
        ("conv --size=n=1:8 --dir=BWD_D mb{n}ic8ih5oc8kh3", "backward propagation needs fixed"),
        ("matmul --size=n=1:8 --encoding=csr+0.9:: {n}x8:8x8", "sparse matmul needs fixed"),
    ],
)
def test_what_cannot_vary_is_named(text, reason):
    with pytest.raises(tw.InputError, match=reason.replace("{", r"\{")):
        parse(text)
