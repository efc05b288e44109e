"""The portable GPU schedules on this host's OpenCL device, which in CI is PoCL."""

import random

import numpy as np
import pytest

from support import assert_right
from support.cuda_cases import CASES
from support.kernels import assert_right_at_sizes
from tilewright.problems import parse
from tilewright.problems.errors import UnsupportedError
from tilewright.schedules import compiler
from tilewright.schedules.registry import SPACES, space_of
from tilewright.targets import host

TARGET = "opencl:portable"
PROBLEMS = [
    ("tiled", "matmul --dt=bf16 --bia-dt=f32 --attr-post-ops=gelu_erf 37x300:300x21"),
    ("online", "sdpa --dt=f16 --mask=causal_bottom_right 1x4x9x20:1x2x20x70:1x2x70x12"),
    ("rows", "lnorm --dir=FWD_D --flags=CH 3x700"),
    ("gradient_rows", "softmax --dir=BWD_D --axis=1 5x70"),
    ("columns", "reduction --alg=max --sdt=s8 --ddt=s32 90x20:1x20"),
    ("transpose", "reorder --sdt=f8_e4m3 --ddt=f8_e5m2 --stag=ab --dtag=ba 20x24"),
    ("depthwise", "conv --dt=u8:s8:u8 --attr-scales=wei:per_oc g8mb1ic8oc8ih3kh3ph1"),
    ("depthwise_gradient", "conv --dir=BWD_W g8mb2ic8oc8ih3kh3ph1"),
    ("lines", "decayed 3x700"),
    ("general", "reorder --sdt=s4 --ddt=f8_e4m3 --stag=abx --dtag=aBx8b 2x13x5"),
]


@pytest.mark.parametrize(("schedule", "text"), PROBLEMS)
def test_each_schedule_is_right(schedule, text):
    assert_right(text, TARGET, {"schedule": schedule})


def test_a_range_is_right_at_any_size():
    text = "binary --size=n=0:6@2+l=0:40@9 --alg=add {n}x3x{l}:{n}x1x{l}"
    assert_right_at_sizes(text, target=TARGET)


def test_a_chain_passes_parts_of_its_buffers():
    assert_right("rnn --alg=VANILLA_RNN --activation=RELU t3mb2sic5", TARGET)


@pytest.mark.parametrize(
    "schedule", [s.name for s in SPACES["opencl"] if s.name in CASES and s.family == "gpu"]
)
def test_configs_fit_the_least_device(schedule):
    """That has work-groups of 256 and 32 KiB of local memory. The builder refuses any more."""
    machine, rng, built = host.resolve(TARGET, runnable=False), random.Random(0), 0
    for text, _ in CASES[schedule][:2]:
        try:
            space = space_of(parse(text), machine, {"schedule": schedule})
        except UnsupportedError:
            continue
        largest = space.choose(lambda _, values: values[-1])
        for config in (largest, space.sample(rng)):
            program = compiler.schedule(parse(text), machine, config)
            assert all(g.threads <= 256 and g.shared_bytes <= 32 << 10 for g in program.run)
            built += 1
    assert built


@pytest.mark.parametrize("target", [TARGET, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gelu_is_right_at_every_size(target):
    sizes = np.concatenate(
        [np.linspace(0, 9, 3000), np.geomspace(1e-30, 3e38, 998), [np.inf, np.nan]]
    )
    src = np.concatenate([sizes, -sizes[:-2], [0, 0]])
    assert_right("eltwise --alg=gelu_erf 8000", target, inputs={"src": src})
