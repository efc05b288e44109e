"""The AMX kernels' own machine code, under emulation where the host has no tiles."""

import subprocess
from pathlib import Path

import pytest

from support import assert_right, assert_sampled_configs_right, machine_or_skip
from support.emulation import AMX_EMULATOR, counting_tile_instructions, is_native

TYPES = ("bf16", "u8:s8:f32", "s8:s8:s32", "u8:u8:s32", "s8:u8:bf16")

needs_the_emulator = pytest.mark.skipif(
    is_native("amx") or not is_native("avx2"), reason="only an x86 host without AMX emulates it"
)


@pytest.mark.parametrize("dt", TYPES)
def test_ragged_sizes(dt):
    options = f"--dt={dt} --bia-dt=f32 --attr-post-ops=relu"
    assert_sampled_configs_right(f"matmul {options} 37x131:131x53", 2, "amx", threads=2)


@pytest.mark.parametrize(("rows", "vectors"), [(32, 2), (16, 4), (64, 1), (48, 1), (16, 3)])
def test_every_grid_of_tiles(rows, vectors):
    assert_right("matmul --dt=bf16 70x96:96x80", "amx", {"rows": rows, "vectors": vectors})


@needs_the_emulator
@pytest.mark.parametrize(("dt", "step"), [("bf16", 32), ("u8:s8:f32", 64)])
def test_loads_stores_and_configurations_are_as_few_as_can_be(dt, step):
    with counting_tile_instructions() as count:
        assert_right(f"matmul --dt={dt} 128x768:768x128", "amx", {"threads": 2}, threads=2)
    tiles_of_dst = 8 * 8
    assert count["multiply"] == tiles_of_dst * 768 // step
    assert count["load"] <= count["multiply"]
    assert count["zero"] == count["store"] == tiles_of_dst
    assert count["configure"] == count["release"] == 2


@pytest.fixture(scope="module")
def intrinsics(tmp_path_factory):
    machine_or_skip("avx2")
    program = tmp_path_factory.mktemp("amx") / "intrinsics"
    sources = Path(__file__).with_name("amx_intrinsics.c"), AMX_EMULATOR
    flags = "-O1", "-mamx-tile", "-mamx-int8", "-mamx-bf16"
    subprocess.run(["cc", *flags, *sources, "-o", program, "-lm"], check=True)
    return lambda scenario: subprocess.run([program, scenario], capture_output=True, text=True)


def test_the_compilers_intrinsics_give_the_products_that_plain_c_does(intrinsics):
    assert intrinsics("products").returncode == 0


@pytest.mark.parametrize(
    "scenario", ["unconfigured", "released", "other-thread", "shapes", "same-tile", "too-large"]
)
def test_a_misuse_of_tiles_faults(intrinsics, scenario):
    assert intrinsics(scenario).returncode < 0
