"""Attention for servers on a CPU: caches, packed batches and pages."""

import numpy as np
import pytest

import tilewright as tw
from support.kernels import assert_right, assert_right_at_sizes
from support.serving_cases import CASES, OUT_OF_RANGE
from tilewright.problems import parse


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_an_append_quantizes(name):
    assert_right(CASES[name], threads=2)


@pytest.mark.parametrize(("name", "inputs"), OUT_OF_RANGE)
def test_an_index_out_of_range_stays_within_its_tensor(name, inputs):
    assert_right(CASES[name], inputs=inputs, threads=2)


@pytest.mark.parametrize(
    ("target", "text"),
    [
        (
            "avx2",
            "--size=s=1:5@2+t=0:90@40+k=0:99@50 --packed={s} --keys=packed "
            "1x3x{t}x8:1x1x8x{k}:1x1x{k}x8",
        ),
        (
            "amx",
            "--size=b=1:3@1+q=0:40@40+n=1:9@9+pool=1:30@9 --pages={n} --keys=lengths --append=true "
            "--dt=bf16:s8:s8:f32 --attr-scales=key:11+value:2 --ktag=adbc --mask=batch_1d "
            "{b}x2x{q}x32:{pool}x2x32x5:{pool}x2x5x32",
        ),
    ],
)
def test_the_numbers_of_tokens_sequences_and_pages_may_vary(target, text):
    assert_right_at_sizes(f"sdpa {text}", target=target, threads=3)


def test_generating_token_by_token_equals_one_causal_pass():
    rng, cache = np.random.default_rng(0), (2, 2, 12, 8)
    q, k, v = rng.standard_normal((3, 2, 2, 9, 8), np.float32)
    scores = np.where(np.tri(9, dtype=bool), q @ k.swapaxes(2, 3) / 8**0.5, -np.inf)
    wanted = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) @ v
    step = tw.compile(tw.attention((2, 2, 3, 8), cache, cache, is_causal=True, append=True))
    keys, values = np.full((2, *cache), np.nan, np.float32)
    for first in range(0, 9, 3):
        new = np.s_[:, :, first : first + 3]
        tokens = {"query": q[new], "new_key": k[new].swapaxes(2, 3), "new_value": v[new]}
        length = np.full(2, first + 3, np.int32)
        result = step(key=keys.swapaxes(2, 3), value=values, key_length=length, **tokens)
        np.testing.assert_allclose(result.dst, wanted[new], 1e-5, 1e-5)
    np.testing.assert_array_equal(keys[:, :, :9], k)
    assert np.isnan(values[:, :, 9:]).all()


@pytest.mark.parametrize(
    "text",
    [
        *CASES.values(),
        "sdpa --append=true --strides=192x8x48x1::::192x8x1x48:192x8x48x1 1x2x4x8:1x2x8x9:1x2x9x8",
        "sdpa --append=true --strides=192x8x48x1::: 1x2x4x8:1x2x8x9:1x2x9x8",
    ],
)
def test_the_text_reads_back(text):
    assert parse(parse(text).text) == parse(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--packed=3", "packed queries have a batch of 1"),
        ("--keys=packed", "batch sizes differ"),
        ("--keys=packed --pages=2", "either packed or in pages"),
        ("--pages=0", "--pages=0"),
        ("--append=true --dt=f32:u4:u4:f32", "stores floats or s8"),
        ("--append=true --dt=f32:s8:s8:f32 --attr-scales=key:15", "one f32 scale for each token"),
        ("--append=true --attr-dropout=0.5", "neither dropout"),
        ("--keys=lengths --dir=BWD_D", "under --keys=lengths"),
    ],
)
def test_what_does_not_combine_is_named(options, message):
    with pytest.raises(tw.InputError, match=message):
        parse(f"sdpa {options} 2x2x4x8:2x2x8x16:2x2x16x8")
