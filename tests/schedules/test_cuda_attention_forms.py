"""Attention in f32 and fp8, and its fused gradient, on inputs that random ones would not be."""

import numpy as np
import pytest

from support import assert_right
from support.kernels import assert_right_at_sizes
from tilewright.problems import parse
from tilewright.schedules.registry import default_config, for_target
from tilewright.targets import host

HEADS = "--ktag=abdc 1x2x150x64:1x1x64x1100:1x1x1100x64"
FP8 = "--dt=f8_e4m3:f8_e4m3:f8_e4m3:bf16"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@pytest.mark.parametrize(
    ("options", "architecture", "schedule"),
    [
        ("--dt=f32", "sm_90a", "attention_mma"),
        ("--dt=bf16", "sm_90a", "attention"),
        ("--dt=bf16", "sm_80", "attention_mma"),
        (FP8, "sm_90a", "attention_fp8"),
        (FP8, "sm_86", "attention_mma"),
        (f"{FP8} --attr-acc-mode=f32", "sm_90a", "online"),
        (f"{FP8} --attr-scales=value:4", "sm_90a", "general"),
        ("--dir=BWD_D --dt=f16", "sm_90a", "attention_backward"),
        ("--dir=BWD_D --dt=f32", "sm_90a", "attention_gradient"),
    ],
)
def test_which_schedule_is_the_default(options, architecture, schedule):
    machine = host.resolve(f"cuda:{architecture}", runnable=False)
    problem = for_target(parse(f"sdpa {options} {HEADS}"), machine.target)
    assert default_config(problem, machine)["schedule"] == schedule


@pytest.mark.gpu
def test_f32_sums_of_one_sign_do_not_drift():
    inputs = {"query": abs(normal(150, 64)) / 8, "value": 1.5 + normal(1100, 64) / 100}
    assert_right(f"sdpa {HEADS}", "cuda", {"split": 1}, inputs)


@pytest.mark.gpu
def test_an_infinite_f32_value_stays_infinite():
    value = normal(1100, 64)
    value[7, 3] = -np.inf
    assert np.isneginf(assert_right(f"sdpa {HEADS}", "cuda", inputs={"value": value})[..., 3]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [-1, 1, 201])
@pytest.mark.parametrize("layouts", ["--ktag=abdc", "--vtag=abdc"])
def test_mma_never_reads_keys_past_a_given_length(length, layouts):
    text = (
        f"sdpa {layouts} --keys=variable --mask=causal_bottom_right 1x4x3x64:1x2x64x300:1x2x300x64"
    )
    used = np.where(np.arange(300) < length, np.cos(np.arange(300)), np.nan)
    inputs = {"key_length": length, "key": used, "value": used[:, None]}
    assert np.isfinite(assert_right(text, "cuda", inputs=inputs)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["attention_fp8", "attention_mma"])
def test_each_fp8_scale_counts(schedule):
    scales = "--attr-scales=query:common:1+key:common:1+value:common:1"
    inputs = {"query_scales": -3, "key_scales": 0.7, "value_scales": 0.01}
    assert_right(f"sdpa {FP8} {scales} {HEADS}", "cuda", {"schedule": schedule}, inputs)


@pytest.mark.gpu
def test_gradients_do_not_cancel_where_values_share_an_offset():
    inputs = {"value": 50 + normal(1100, 64), "diff_dst": 1 + normal(150, 64)}
    assert_right(f"sdpa --dir=BWD_D --dt=f16 {HEADS}", "cuda", inputs=inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("slope", [-0.02, 0.002, 0.02, 0.5])
def test_gradients_follow_a_maximum_that_keeps_moving(slope):
    text = f"sdpa --dir=BWD_D --dt=f16 --mask=buffer_1d {HEADS}"
    assert_right(text, "cuda", inputs={"mask": slope * (np.arange(1100) - 1100)})


@pytest.mark.gpu
def test_a_wholly_masked_row_has_no_gradient():
    mask = np.zeros((150, 1100))
    mask[3], mask[4, :900], mask[5, 1:], mask[:, 9] = -np.inf, -1e30, -np.inf, -np.inf
    text = f"sdpa --dir=BWD_D --dt=bf16 --mask=buffer_2d {HEADS}"
    found = assert_right(text, "cuda", inputs={"mask": mask})
    assert not found["diff_query"][:, :, 3].any()
    assert not found["diff_value"][:, :, 9].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "options"),
    [
        ("{q}", "--size=b=0:3@1+q=0:200@150+k=0:500@400 --ktag=abdc --mask=causal_bottom_right"),
        ("{q}", "--size=b=0:3@1+q=0:9@1+k=0:500@400 --mask=buffer --qtag=acbd --dtag=acbd"),
        ("2", "--size=b=0:3@1+k=0:500@400 --ktag=abdc --keys=variable --mask=causal_bottom_right"),
    ],
)
def test_f32_is_right_at_every_size(queries, options):
    text = f"sdpa {options} {{b}}x6x{queries}x24:{{b}}x3x24x{{k}}:{{b}}x3x{{k}}x20"
    assert_right_at_sizes(text, target="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["--dt=f16", "--dt=bf16 --mask=causal_bottom_right"])
@pytest.mark.parametrize(
    "config", [{"warpgroups": 2, "columns": 64}, {"warpgroups": 1, "split": 3}]
)
def test_maxima_that_rise_slowly_or_leap_keep_their_rows_right(options, config):
    """Blocks of keys are taken from the last to the first, and each row has a slope of its own."""
    query, key = normal(150, 128) / 4, normal(128, 1100) / 4
    query[:, 0], key[0] = np.geomspace(0.01, 30, 150) * np.resize([1, 1, -1], 150), -np.arange(1100)
    text = f"sdpa {options} 1x2x150x128:1x1x128x1100:1x1x1100x128"
    assert_right(text, "cuda", config, {"query": query, "key": key})
