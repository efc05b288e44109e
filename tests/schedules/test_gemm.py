"""The contraction schedules, over random problems and configs, and in their machine code."""

import itertools
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from support import assert_right, assert_sampled_configs_right, machine_or_skip
from support.assembly import inner_loops
from support.random_matmul import random_matmul
from tilewright import kernels
from tilewright.dsl.expr import compute
from tilewright.dsl.expr.declaration import placeholders, summed
from tilewright.problems import parse
from tilewright.runtime.executable import Executable
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, spaces_for
from tilewright.targets import host

INT4 = "--dt=bf16:u4:bf16 --attr-fpmath=bf16:true --attr-scales=wei:per_ocic:bf16:128x1"


def described(target):
    """A machine to compile for, whether or not the host can run its code."""
    return host.resolve(target, 2, runnable=False)


@pytest.mark.parametrize("target", ["avx2", "avx512", "avx512_bf16", "amx"])
@pytest.mark.parametrize("seed", range(10))
def test_random_problems_and_configs(target, seed):
    text = random_matmul(random.Random(f"{target} {seed}"))
    assert_right(text, target, threads=3)
    assert_sampled_configs_right(text, 1, target, threads=3, seed=seed)


@pytest.mark.parametrize(
    "text",
    [
        "ip --dt=bf16 --stag=abx --attr-post-ops=sum+relu mb5ic7ih3oc35",
        "ip --dt=s8:s8:u8 --attr-scales=wei:per_oc+dst:common:4 mb33ic130oc17",
        "brgemm --bs=5 --beta=0.5 --bia-dt=f32 13x21:21x70",
        "brgemm --dt=u8:s8:s32 --bs=3 --weights=variable 17x35:35x18",
        "matmul --dt=bf16 3x2100:2100x40",
        "matmul --dt=bf16 --stag=ba 37x70:70x40",
        "matmul --dt=u8:s8:f32 --attr-scales=src:3:f32:1x64+wei:3:f32:32x1 5x1984:1984x17",
        "matmul --weights=variable --wtag=ba 2x517:517x35",
        "matmul --attr-fpmath=bf16 20x70:70x33",
        f"matmul {INT4} --attr-zero-points=wei:per_ocic:u4:128x1 2x1024:1024x70",
    ],
)
def test_every_schedule_that_takes_a_problem(text):
    assert_sampled_configs_right(text, 2, threads=2)


@pytest.mark.parametrize(
    "text",
    [
        "matmul --dt=f16 37x70:70x43",
        "matmul --dt=f16:s4:f16 --attr-fpmath=f16:true --attr-scales=wei:3:f16:32x1 17x64:64x20",
        "sdpa --dt=f16 --mask=causal_bottom_right 1x2x21x22:1x1x22x39:1x1x39x19",
    ],
)
def test_f16_on_tiles(text):
    assert default_config(parse(text), described("amx_fp16")).dot == "tdpfp16ps"
    assert_right(text, "amx_fp16", threads=1)


@pytest.mark.parametrize("dt", ["f32", "bf16", "u8:s8:f32"])
def test_one_kernel_serves_any_number_of_rows(dt):
    kernel = tw.compile(f"matmul --dt={dt} --runtime_dims_masks=1:0 64x50:50x70")
    specs, rng = parse(kernel.problem).inputs, np.random.default_rng(0)
    wei = rng.integers(-2, 3, (50, 70))
    layer = kernel.bind(wei=wei.astype(specs["wei"].dtype))
    for rows in (*range(18), 63, 64, 65, 301):
        src = rng.integers(0, 3, (rows, 50))
        assert np.array_equal(layer(src=src.astype(specs["src"].dtype)), src @ wei)


@pytest.mark.parametrize(
    ("target", "dt", "instruction"),
    [
        ("avx2", "f32", r"vfmadd\d+ps.*ymm"),
        ("avx2", "u8:s8:s32", r"vpmaddwd.*ymm"),
        ("avx512", "f32", r"vfmadd\d+ps.*zmm"),
        ("avx512", "f64", r"vfmadd\d+pd.*zmm"),
        ("avx512_vnni", "u8:s8:s32", r"vpdpbusd.*zmm"),
        ("avx512_bf16", "bf16", r"vdpbf16ps.*zmm"),
        ("amx", "bf16", "tdpbf16ps"),
        ("amx", "u8:s8:s32", "tdpbusd"),
        ("amx", "s8:s8:s32", "tdpbssd"),
        ("amx", "u8:u8:s32", "tdpbuud"),
        ("amx", "s8:u8:s32", "tdpbsud"),
        ("amx_fp16", "f16", "tdpfp16ps"),
        ("neon", "f32", r"fmla.*\.4s"),
    ],
)
def test_the_inner_loop_has_the_targets_instruction_and_keeps_its_sums(target, dt, instruction):
    problem, machine = parse(f"matmul --dt={dt} 192x1024:1024x384"), described(target)
    assembly = compiler.schedule(problem, machine, default_config(problem, machine)).assembly()

    def count(pattern, loop):
        return sum(bool(re.match(pattern, line)) for line in loop)

    loop = max(inner_loops(assembly), key=lambda loop: count(instruction, loop))
    assert count(instruction, loop) >= max(4, (len(loop) - count("prefetch|nop", loop)) / 5)
    assert not count(r"vmov\w+\t%[yz]mm\d+, .*\)|st[rp]\tq|tilestored|call|bl\t", loop)


def test_tile_instructions_keep_apart_and_use_few_registers():
    problem, machine = parse("matmul --dt=bf16 192x1024:1024x384"), described("amx")
    assembly = compiler.schedule(problem, machine, default_config(problem, machine)).assembly()
    loop = next(loop for loop in inner_loops(assembly) if any("tdp" in line for line in loop))
    places = [place for place, line in enumerate(loop) if "%tmm" in line]
    assert len(places) == 8 and all(b - a > 8 for a, b in itertools.pairwise(places))
    assert len(set(re.findall(r"%tmm\d", assembly))) == 7


def test_editing_the_tensor_expression_changes_the_result():
    problem = parse("matmul 9x20:20x33")
    space, *_ = spaces_for(problem, machine_or_skip())
    src, wei = placeholders(problem).values()
    total = summed((9, 33), [20], lambda at, k: src(8 - at[0], *k) * wei(*k, at[1]))
    usual = kernels.declare(problem)
    edited = replace(usual, outputs={"dst": compute((9, 33), lambda *at: total(*at) + 1.0, "dst")})
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, spec.shape).astype("f") for spec in problem.inputs.values())
    for declaration, expected in ((usual, a @ b), (edited, a[::-1] @ b + 1)):
        program = compiler.schedule(problem, space.machine, space.default(), declaration)
        image = program.compile(space.default(), "k")
        assert np.array_equal(Executable(image).kernel(src=a, wei=b), expected)


@pytest.mark.parametrize("weights", ["constant", "variable"])
def test_scratch_memory_is_blocks_and_at_most_one_packed_operand(weights):
    problem = parse(f"matmul --dt=bf16 --weights={weights} 16384x4096:4096x8192")
    machine, rng = described("avx512_bf16"), random.Random(0)
    space, *_ = spaces_for(problem, machine)
    for config in (space.default(), *(space.sample(rng) for _ in range(4))):
        image = compiler.build(problem, machine, config)
        assert image.run.own_bytes <= 4 * machine.l2, config
        assert image.run.shared_bytes + image.packed_bytes <= 1.01 * problem.wei.nbytes, config


def test_four_bit_weights_stay_compressed():
    zeros = "--attr-zero-points=wei:per_ocic:u4:128x1"
    problem, machine = parse(f"matmul {INT4} {zeros} 1x4096:4096x4096"), described("avx512_bf16")
    image = compiler.build(problem, machine, default_config(problem, machine))
    assert image.packed_bytes <= 1.1 * problem.wei.nbytes
