"""One kernel is right at every size of its ranges."""

import numpy as np
import pytest

import tilewright as tw
from support.kernels import assert_right_at_sizes

PROBLEMS = [
    "matmul --size=m=0:90 --attr-post-ops=add:f32:per_tensor+relu {m}x24:24x20",
    "matmul --size=b=0:4+l=1:9 --dt=u8:s8:f32 {b}x{l}x32:1x32x16",
    "matmul --size=b=1:3+l=1:5 --weights=variable {b}x3x{l}x8:{b}x3x8x12",
    "eltwise --size=n=0:9+x=1:50 --alg=relu {n}x{x}x7",
    "binary --size=n=1:6+l=1:40 --alg=add {n}x{l}x24:{n}x1x24",
    "lnorm --size=n=0:4+l=1:5 --flags=CH {n}x{l}x48",
    "concat --size=a=0:20+b=1:20 --axis=1 2x{a}x16:2x{b}x16",
]


@pytest.mark.parametrize("text", PROBLEMS)
def test_right_at_the_ends_and_between(text):
    assert_right_at_sizes(text)


@pytest.fixture(scope="module")
def layer():
    batch, length = tw.Size("batch", 1, 3), tw.Size("length", 0, 6)
    g = tw.Graph()
    x, w = g.input("x", (batch, length, 8)), g.constant("w", (12, 8))
    rows = g.linear(g.reshape(x, (-1, 8)), w)
    heads = g.permute(g.reshape(g.eltwise("relu", rows), (batch, length, 3, 4)), (0, 2, 1, 3))
    gain = g.input("gain", (batch, 1, length, 1))
    weights = np.random.default_rng(0).standard_normal((12, 8), np.float32)
    problem = g.partition(y=g.binary("mul", g.slice(heads, 1, 1, None), gain))
    return tw.compile(problem).bind(w=weights), weights


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 6), (2, 0), (2, 5), (3, 1)])
def test_a_graph_takes_its_sizes_from_its_tensors(layer, batch, length):
    kernel, w = layer
    rng = np.random.default_rng(batch)
    x = rng.standard_normal((batch, length, 8), np.float32)
    gain = rng.standard_normal((batch, 1, length, 1), np.float32)
    heads = np.maximum(x @ w.T, 0).reshape(batch, length, 3, 4).transpose(0, 2, 1, 3)
    for _ in range(2):
        np.testing.assert_allclose(kernel(x=x, gain=gain), heads[:, 1:] * gain, 1e-5, 1e-5)


def test_sizes_that_do_not_fit_are_named(layer):
    def call(x, gain):
        return layer[0](x=np.zeros(x, np.float32), gain=np.zeros(gain, np.float32))

    with pytest.raises(tw.InputError, match="of x makes length 7, outside its range, 0 to 6"):
        call((1, 7, 8), (1, 1, 7, 1))
    with pytest.raises(tw.InputError, match=r"2 of gain is 4.*dimension 1 of x makes length 5"):
        call((1, 5, 8), (1, 1, 4, 1))
