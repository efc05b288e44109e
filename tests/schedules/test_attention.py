"""Fused attention: masks, grouped heads, narrow keys, split keys, and its memory."""

import random

import numpy as np
import pytest

from support import assert_right, assert_sampled_configs_right
from tilewright.problems import parse
from tilewright.problems.errors import InputError
from tilewright.schedules import compiler
from tilewright.schedules.registry import spaces_for
from tilewright.targets import host

RAGGED = "1x4x37x24:1x2x24x150:1x2x150x40"


@pytest.mark.parametrize(
    ("options", "target"),
    [
        (f"--mask=causal_top_left {RAGGED}", "avx2"),
        (f"--mask=causal_bottom_right {RAGGED}", "neon"),
        (f"--mask=causal_bottom_right --dt=bf16 {RAGGED}", "amx"),
        (f"--mask=buffer --dt=bf16 --mdt=f32 {RAGGED}", "avx512_bf16"),
        (f"--mask=buffer_1d --dt=f16 --mdt=f16 --ktag=abdc {RAGGED}", "host"),
        (f"--mask=buffer_2d --qtag=acbd --dtag=acbd {RAGGED}", "host"),
        ("--mask=causal_bottom_right 1x1x70x16:1x1x16x9:1x1x9x16", "host"),
        ("--dt=bf16 --ktag=abdc 1x4x1x64:1x1x64x1100:1x1x1100x64", "host"),
        (f"--dt=bf16:f8_e4m3:f8_e5m2:bf16 {RAGGED}", "host"),
        (f"--dt=f32:s8:u8:f32 --attr-scales=key:11 --attr-zero-points=value:7 {RAGGED}", "host"),
    ],
)
def test_the_default_and_a_random_config(options, target):
    assert_right(f"sdpa {options}", target, threads=3)
    assert_sampled_configs_right(f"sdpa {options}", 1, target, threads=3)


def test_a_row_that_is_wholly_masked_gives_zeros():
    mask = np.zeros((37, 150))
    mask[5] = -np.inf
    dst = assert_right(f"sdpa --mask=buffer_2d {RAGGED}", inputs={"mask": mask, "value": 2})
    assert not dst[:, :, 5].any()
    np.testing.assert_allclose(np.delete(dst, 5, axis=2), 2, rtol=1e-5)


@pytest.mark.parametrize("length", [0, 1, 77, 1000])
def test_keys_past_the_run_time_length_are_ignored(length):
    key, value = np.ones((24, 150)), np.arange(150.0)[:, None].repeat(40, 1)
    key[:, length:] = value[length:] = np.nan
    inputs = {"key": key, "value": value, "key_length": length}
    dst = assert_right(f"sdpa --keys=variable {RAGGED}", inputs=inputs)
    np.testing.assert_allclose(dst, max(min(length, 150) - 1, 0) / 2, rtol=1e-4)


def test_scratch_memory_does_not_grow_with_the_keys():
    machine, rng = host.resolve("avx512_bf16", 2, runnable=False), random.Random(0)
    problem = parse("sdpa 1x8x16384x128:1x8x128x16384:1x8x16384x128")
    (space,) = spaces_for(problem, machine)
    for config in (space.default(), space.sample(rng)):
        run = compiler.build(problem, machine, config).run
        assert run.shared_bytes + 2 * run.own_bytes < 8 << 20, config


@pytest.mark.parametrize("scale", [1, 0, -0.37, "runtime"])
def test_the_scale_may_be_any_number(scale):
    options = f"--sm-scale={scale} --mask=causal_bottom_right 1x2x9x8:1x1x8x20:1x1x20x8"
    assert parse(f"sdpa {options}").sm_scale == scale
    assert_right(f"sdpa --dt=bf16 {options}")
    assert_right(f"sdpa --dir=BWD_D {options}")


def test_the_usual_scale_is_no_other_problem():
    usual = parse(f"sdpa {RAGGED}")
    assert parse(f"sdpa --sm-scale={24**-0.5} {RAGGED}").text == usual.text
    assert parse(f"sdpa --sm-scale=1 {RAGGED}").key != usual.key
    with pytest.raises(InputError, match=r"--sm-scale=1e39: .* finite"):
        parse(f"sdpa --sm-scale=1e39 {RAGGED}")


@pytest.mark.parametrize("shapes", ["1x1x4x1:1x1x1x1:1x1x1x8", "1x1x1x1:1x1x1x1:1x1x1x1"])
def test_sizes_of_one(shapes):
    assert_right(f"sdpa {shapes}")
