"""Kernels for Intel's matrix units: results on an emulator, and what `ocloc` makes of them."""

import dataclasses
import platform
import re
import shutil
import subprocess
import sys

import pytest

from support import xe
from tilewright.problems import parse
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config
from tilewright.targets import host

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is for x86")

INT4 = (
    "matmul --dt=bf16:u4:bf16 --attr-fpmath=bf16:true --attr-scales=wei:per_ocic:bf16:32x1 "
    "--attr-zero-points=wei:per_ocic:u4:32x1"
)
RAGGED = {
    "opencl:pvc": [
        "matmul --dt=bf16 --attr-post-ops=relu 19x104:104x40",
        "matmul --dt=f16 --stag=ba --wtag=ba --dtag=ba 9x72:72x20",
        "matmul --dt=bf16 --bia-dt=f32 --attr-post-ops=sum 3x7x33:3x33x21",
        "matmul --dt=u8:s8:u8 --attr-zero-points=src:common:3+wei:common:2 7x144:144x80",
        "matmul --dt=bf16 --grouped=0:4:11+0+3+6 20x64:4x64x32",
        "matmul --dt=f16 --weights=variable --size=m=0:20@8+k=0:70@32 {m}x{k}:{k}x16",
        f"{INT4} 5x544:544x20",
        "conv --dt=bf16 g2mb1ic32oc40ih3kh3sh2ph1",
        "sdpa --dt=bf16 --mask=causal_bottom_right --ktag=abdc 1x2x65x32:1x1x32x70:1x1x70x8",
    ],
    "opencl:dg2": [
        "matmul --dt=bf16:f8_e4m3:bf16 --attr-fpmath=bf16:true 9x70:70x12",
        "matmul --dt=s8:s4:f32 --attr-scales=src:per_ocic:f32:1x32+wei:per_oc 7x64:64x12",
        "conv --dt=u8:u8:s32 mb1ic8oc12ih3kh3ph1",
        "sdpa --dt=f16 --keys=variable --mask=buffer_2d 1x4x3x24:1x2x24x20:1x2x20x8",
    ],
}


SCRIPT = """
import dataclasses, os, resource, tilewright as tw
from tilewright.dsl.opencl.block_io import Surface
from tilewright.schedules.registry import default_config
from tilewright.targets import host
from tilewright.tuner.measure import jobs

for target, texts in RAGGED.items():
    for text in texts:
        jobs.check_guarded(tw.problem(text), host.resolve(target), 0, 0)
        print("right:", target, text, flush=True)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
problem, machine = tw.problem("matmul --dt=bf16 8x32:32x16"), host.resolve("opencl:pvc")
find, config = Surface.find, default_config(problem, machine)
for change in {"width": 60}, {"pitch": 72}, {"height": 99}, {}:
    Surface.find = lambda *a: (found := find(*a)) and dataclasses.replace(found, **change)
    binary = jobs.build(problem, machine, config)
    if not os.fork():
        print("timed", jobs.trial(binary, None, machine, jobs.Objective(), 1))
        break
    os.wait()
"""


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """By a process that has the emulator as its OpenCL driver."""
    command = [sys.executable, "-c", f"RAGGED = {RAGGED}{SCRIPT}"]
    environment = xe.emulator(tmp_path_factory.mktemp("xe"))
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def default_program(text, target):
    problem, machine = parse(text), host.resolve(target, runnable=False)
    return compiler.schedule(problem, machine, default_config(problem, machine))


@pytest.mark.parametrize("target", RAGGED)
def test_ragged_problems_are_right(said, target):
    assert all(f"right: {target} {text}" in said for text in RAGGED[target]), said
    machine = host.resolve(target, runnable=False)
    taken = {default_config(parse(text), machine).schedule for text in RAGGED[target]}
    assert taken == {"gemm", "flash"}


@pytest.mark.parametrize(
    ("text", "loads"),
    [
        ("--dt=bf16 8x32:32x32", {"16b_8r16x2c", "transform_16b_32r16x2c"}),
        ("--dt=bf16 --wtag=ba 8x32:32x32", {"16b_8r16x2c", "transpose_32b_16r8x1c"}),
        ("--dt=bf16 8x24:24x32", {"transform_16b_32r16x2c"}),  # A is too narrow.
        ("--dt=bf16 8x36:36x32", {"transform_16b_32r16x2c"}),  # Its pitch is unaligned.
        ("--dt=bf16 2x3x40:2x40x32", {"transform_16b_32r16x2c"}),  # So is its second matrix.
    ],
)
def test_block_loads_take_only_matrices_within_their_limits(text, loads):
    sources = (default_program(f"matmul {text}", target).assembly() for target in RAGGED)
    assert [set(re.findall(r"intel_sub_group_2d_block_read_(\w+)", s)) for s in sources] == [
        loads,
        set(),
    ]


def test_the_emulator_traps_what_is_undefined_and_has_no_clock(said):
    rules = "width is a multiple of 4 bytes, from 64", "pitch is a multiple", "lies in a buffer"
    assert [rule for rule in rules if rule not in said] == [], said
    assert "OpenCL error -7" in said and "\ntimed" not in f"\n{said}"


@pytest.mark.skipif(not shutil.which("ocloc"), reason="no ocloc")
@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("opencl:pvc", "matmul --dt=bf16 4096x4096:4096x4096"),
        ("opencl:pvc", "sdpa --dt=f16 --ktag=abdc 1x8x512x32:1x8x32x512:1x8x512x32"),
        ("opencl:dg2", f"{INT4} 16x4096:4096x4096"),
    ],
)
def test_dpas_is_in_an_inner_loop_and_nothing_spills(target, text):
    kernels = xe.disassembly(default_program(text, target))
    assert any("dpas" in loop for each in kernels for loop in xe.inner_loops(each))
    assert [line for each in kernels for line in xe.scratch_accesses(each)] == []


@pytest.mark.skipif(not shutil.which("ocloc"), reason="no ocloc")
def test_a_spill_would_be_noticed():
    program = default_program("matmul --dt=bf16 32x64:64x64", "opencl:pvc")
    kernel, *_ = xe.disassembly(dataclasses.replace(program, options=""))
    assert xe.scratch_accesses(kernel)
