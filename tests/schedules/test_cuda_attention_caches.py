"""Attention for servers on a GPU: run-time sizes, caches, packed batches and pages."""

import numpy as np
import pytest

from support.kernels import assert_right, assert_right_at_sizes
from support.serving_cases import CASES, OUT_OF_RANGE
from tilewright.problems import parse
from tilewright.schedules.registry import default_config
from tilewright.targets import host

HOPPER = host.resolve("cuda:sm_90a", runnable=False)
SHAPES = "{b}x4x{q}x64:{b}x2x64x{k}:{b}x2x{k}x64"
SCALED = "--attr-scales=key:11+value:7 --ktag=adbc --vtag=acbd"

RANGED = [
    f"--size=b=0:40@2+q=0:9@1+k=0:900@800 --dt=f16 --mask=causal_bottom_right --ktag=abdc {SHAPES}",
    f"--size=b=1:90@90+q=1:300@300+k=1:300@300 --dt=f16 --mask=causal_top_left {SHAPES}",
    f"--size=b=1:3@1+q=1:200@99+k=0:300@99 --dt=f16 --mask=batch_2d --qtag=acbd {SHAPES}",
    f"--size=b=1:50@1+q=1:3@1+k=1:700@700 --dt=bf16 --ktag=abdc --keys=lengths {SHAPES}",
    "--size=s=1:9@5+t=0:300@99+n=1:9@9+pool=1:90@45 --packed={s} --pages={n} --keys=lengths "
    f"--append=true --dt=f16:s8:s8:f16 {SCALED} 1x6x{{t}}x128:{{pool}}x2x128x32:{{pool}}x2x32x128",
]


@pytest.mark.parametrize("text", [*CASES.values(), *(f"sdpa {text}" for text in RANGED)])
def test_hopper_takes_it_on_its_tensor_cores(text):
    assert default_config(parse(text), HOPPER)["schedule"] == "attention"


@pytest.mark.gpu
@pytest.mark.parametrize("text", RANGED)
def test_one_part_is_right_at_every_size(text):
    assert_right_at_sizes(f"sdpa {text}", target="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_is_right(name, groups):
    assert_right(CASES[name], "cuda", {"warpgroups": groups, "columns": 128 // groups})


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "inputs"), OUT_OF_RANGE)
def test_an_index_out_of_range_stays_within_its_tensor(name, inputs):
    assert_right(CASES[name], "cuda", inputs=inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lengths", "fp8"])
def test_what_lies_past_a_length_is_ignored(name):
    specs, rng = parse(CASES[name]).inputs, np.random.default_rng(0)
    caches = specs.keys() & {"key", "value", "key_scales", "value_scales"}
    inputs = {n: rng.uniform(0.5, 1.5, specs[n].shape) for n in sorted(caches)}
    for n in caches:
        np.moveaxis(inputs[n], 3 if n.startswith("key") else 2, 0)[75:] = np.nan
    dst = assert_right(CASES[name], "cuda", inputs=inputs | {"key_length": 75})["dst"]
    assert np.isfinite(dst.astype(np.float32)).all()


@pytest.mark.gpu
def test_f32_takes_the_general_schedule():
    assert_right(CASES["paged"].replace("--dt=bf16", "--dt=f32"), "cuda")
