"""Arm's dot-product and matrix instructions, under QEMU."""

import itertools
import random
import re

import pytest

from support import assert_right, assert_sampled_configs_right
from support.assembly import inner_loops
from support.random_conv import random_conv
from support.random_matmul import random_matmul
from tilewright.problems import parse
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config
from tilewright.targets import host

INT4 = "matmul --dt=s8:s4:f32 --attr-scales=src:3:f32:1x32+wei:3:bf16:32x1"
IMAGE = "conv --dir=FWD_I --stag=axb --dtag=axb"


def default_of(text, target):
    machine = host.resolve(target, 2, runnable=False)
    return parse(text), machine, default_config(parse(text), machine)


@pytest.mark.parametrize(
    ("target", "text", "instruction"),
    [
        ("neon", "matmul 13x21:21x19", "fma"),
        ("neon_dotprod", "matmul --dt=u8:s8:s32 37x70:70x43", "sdot"),
        ("neon_dotprod", f"{IMAGE} --dt=s8:s8:f32 g19ic19oc19ih7kh3ph1", "sdot"),
        ("neon_dotprod", f"{INT4} 1x96:96x19", "sdot"),
        ("neon_i8mm", f"{INT4} 11x96:96x19", "smmla"),
        ("neon_i8mm", "matmul --dt=s8:s8:f32 --wtag=ba --weights=variable 15x37:37x33", "smmla"),
        ("neon_i8mm", f"{IMAGE} --dt=u8:s8:u8 ic19oc21ih9kh3sh2ph1", "usmmla"),
        ("neon_bf16", "matmul --dt=bf16 1x70:70x43", "bfdot"),
        (
            "neon_bf16",
            "sdpa --dt=bf16 --mask=causal_top_left 1x4x37x22:1x2x22x71:1x2x71x19",
            "bfmmla",
        ),
    ],
)
def test_ragged_shapes(target, text, instruction):
    assert default_of(text, target)[2].dot == instruction
    assert_right(text, target, threads=2)


@pytest.mark.parametrize("draw", [random_matmul, random_conv])
@pytest.mark.parametrize("seed", range(2))
def test_random_problems_and_configs(draw, seed):
    texts = map(draw, itertools.repeat(random.Random(seed)))
    text = next(t for t in texts if "mmla" in default_of(t, "neon_bf16")[2].get("dot", ""))
    assert_sampled_configs_right(text, 1, "neon_bf16", threads=3, seed=seed)


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("neon_dotprod", "matmul --dt=s8:s8:s32 192x1024:1024x384"),
        ("neon_i8mm", f"{IMAGE} --dt=u8:s8:s32 ic64oc96ih32kh3ph1"),
        ("neon_bf16", "matmul --dt=bf16 192x1024:1024x384"),
    ],
)
def test_the_inner_loop_is_mostly_the_instruction_and_spills_nothing(target, text):
    problem, machine, config = default_of(text, target)
    loops = inner_loops(compiler.schedule(problem, machine, config).assembly())
    loop = "\n".join(max(loops, key=lambda lines: sum(config.dot in line for line in lines)))
    assert loop.count(config.dot) > loop.count("\n") / 2
    assert not re.search(r"\[sp|^st", loop, re.MULTILINE)


@pytest.mark.parametrize("target", ["neon_dotprod", "neon_i8mm"])
def test_the_loop_over_4_bit_weights_spills_nothing(target):
    problem, machine, config = default_of(f"{INT4} 192x1024:1024x384", target)
    loops = inner_loops(compiler.schedule(problem, machine, config).assembly())
    loop = "\n".join(max(loops, key=lambda lines: sum(config.dot in line for line in lines)))
    assert config.dot in loop
    assert "[sp" not in loop
