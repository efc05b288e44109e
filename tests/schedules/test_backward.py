"""Every gradient against its reference, on ragged shapes."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_right, assert_sampled_configs_right
from support.training_cases import ATTENTION, LAYERS, OTHERS
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config
from tilewright.targets import host
from tilewright.tuner.check.inputs import random_inputs


@pytest.mark.parametrize("text", [*LAYERS, *OTHERS, *ATTENTION])
def test_the_default(text):
    assert_right(text)


@pytest.mark.parametrize("text", LAYERS[:4])
def test_random_configs(text):
    assert_sampled_configs_right(text, 1, "avx2")


@pytest.mark.parametrize(
    "text",
    [
        "conv --dir=BWD_WB --dt=bf16:f32:bf16 g40mb3ic40oc40ih9kh3ph1",
        "conv --dir=BWD_W --stag=abx --dtag=abx g19mb2ic19oc38ih11kh5sh2ph3",
        "conv --dir=BWD_W g17mb1ic17oc17iw40kw25pw12",
        "deconv --dir=BWD_W g7mb2ic7oc7id3kd3sd2pd1",
    ],
)
def test_depthwise_weights(text):
    assert tw.compile(text).config["schedule"] == "depthwise_gradient"
    assert_right(text)
    assert_sampled_configs_right(text, 1, "avx2")


def test_fetching_ahead_past_the_last_pixel():
    config = {"splits": 1, "wei": "panel", "k_block": 128, "lookahead": 1}
    text = "conv --dir=BWD_W mb3ic40oc50ih13kh3ph1"
    assert tw.compile(text, threads=1).config["lookahead"]
    assert_right(text, config=config, threads=1)


def test_linear_weights_that_lie_unlike_src():
    assert_right("ip --dir=BWD_W --stag=axb --wtag=abx mb3ic18ih3oc20")


def test_windows_are_loaded_as_whole_vectors():
    problem = tw.problem("conv --dir=BWD_W mb1ic64oc64ih14kh3ph1")
    machine = host.resolve("avx512", 1, runnable=False)
    assembly = compiler.schedule(problem, machine, default_config(problem, machine)).assembly()
    assert "vfmadd" in assembly
    assert "vinsertps" not in assembly


def test_attention_with_all_heads_in_each_kernel():
    assert_right(ATTENTION[0], config={"heads": "together", "rows": 32})


def test_a_wholly_masked_query_has_no_gradient():
    mask = np.zeros((1, 1, 5, 7))
    mask[..., 2, :] = -np.inf
    text = "sdpa --dir=BWD_D --mask=buffer_2d 1x1x5x8:1x1x8x7:1x1x7x8"
    diffs = assert_right(text, inputs={"mask": mask})
    assert not diffs["diff_query"][0, 0, 2].any()
    assert diffs["diff_query"][0, 0, 3].all()


def test_gradients_repeat_bit_for_bit():
    problem = tw.problem("conv --dir=BWD_WB mb8ic24oc40ih13kh3ph1")
    kernel, inputs = tw.compile(problem, threads=2), random_inputs(problem)
    assert len({b"".join(x.tobytes() for x in kernel(**inputs)) for _ in range(8)}) == 1
