"""Attention whose batch and lengths are known only at run time."""

import pytest

import tilewright as tw
from support.kernels import assert_right_at_sizes, machine_or_skip
from tilewright.problems import parse
from tilewright.schedules.registry import default_config

SIZES = "--size=b=0:3@1+q=0:70@{}+k=0:500@400"
SHAPES = "{b}x6x{q}x24:{b}x3x24x{k}:{b}x3x{k}x20"


@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (1, "--ktag=abdc --mask=causal_bottom_right"),
        (1, "--dt=bf16 --mask=batch_1d --keys=variable"),
        (64, "--dt=bf16 --ktag=abdc --mask=causal_bottom_right"),
        (64, "--mask=buffer --qtag=acbd --dtag=acbd"),
    ],
)
def test_each_part_is_right_at_every_size(queries, options):
    assert_right_at_sizes(f"sdpa {SIZES.format(queries)} {options} {SHAPES}", threads=2)


def test_one_query_of_ungrouped_heads():
    assert_right_at_sizes("sdpa --size=q=1:3@1+k=1:40@9 1x2x{q}x8:1x2x8x{k}:1x2x{k}x8")


def test_slices_of_a_fused_projection_and_of_a_cache_are_read_in_place():
    strides = "{96*new}x16x96x1:2048x1024x1x16:2048x1024x16x1:"
    shapes = "2x4x{new}x16:2x2x16x{past+new}:2x2x{past+new}x16"
    options = f"--size=past=0:60+new=1:3 --mask=causal_bottom_right --strides={strides}"
    assert_right_at_sizes(f"sdpa {options} {shapes}")


def test_decoding_shares_a_long_cache_among_threads():
    problem = parse("sdpa --size=k=1:65536@4096 --ktag=abdc 1x9x1x64:1x3x64x{k}:1x3x{k}x64")
    config = default_config(problem, machine_or_skip(threads=2))
    assert (config.threads, config.splits) == (2, 2)


def test_heads_cannot_vary():
    with pytest.raises(tw.InputError, match="heads and head sizes are fixed"):
        parse("sdpa --size=d=1:64 1x2x4x{d}:1x2x{d}x4:1x2x4x8")
