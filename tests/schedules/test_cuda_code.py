"""What can be known of the GPU schedules without a GPU: their spaces, PTX and register use."""

import random
import re
from pathlib import Path

import pytest

from support.cuda_cases import CASES
from tilewright.dsl.cuda import nvcc
from tilewright.problems import parse, read_workload
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, for_target, space_of, spaces_for
from tilewright.targets import host

FOLDER = Path(__file__).parents[2] / "benchmarks" / "workloads"
WORKLOADS = [FOLDER / f"gpu-{name}.txt" for name in ("decode", "dense", "layers", "unseen")]
HOPPER = host.resolve("cuda:sm_90a", runnable=False)

needs_nvcc = pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")


def on_gpu(text):
    return for_target(parse(text), "cuda")


def default_program(problem, machine=HOPPER):
    return compiler.schedule(problem, machine, default_config(problem, machine))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", CASES)
def test_random_configs_fit_in_shared_memory(schedule):
    rng = random.Random(0)
    for text, _ in CASES[schedule]:
        space = space_of(on_gpu(text), HOPPER, {"schedule": schedule})
        assert space.default() in space
        for config in (space.sample(rng) for _ in range(2)):
            program = compiler.schedule(space.problem, HOPPER, config)
            assert all(grid.shared_bytes <= HOPPER.l1 for grid in program.run), (text, config)


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda path: path.stem)
def test_default_configs_neither_spill_nor_serialize_wgmma(workload):
    for problem in read_workload([str(workload)]).problems:
        _, report = nvcc.cubin(default_program(on_gpu(problem)).source(), "sm_90a")
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, problem
        assert "Performance Loss" not in report, problem


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "knob", "values"),
    [
        ("matmul --dt=bf16 --wtag=ba 999x512:512x999", "rows", (64, 128, 192, 256)),
        ("matmul --dt=bf16:s8:bf16 --attr-fpmath=bf16:true 999x512:512x999", "rows", (128, 256)),
        ("sdpa --dt=bf16 1x1x999x144:1x1x144x999:1x1x999x144", "warpgroups", (3,)),
    ],
)
def test_the_widest_tiles_have_registers_enough_to_compile(text, knob, values):
    space = spaces_for(on_gpu(text), HOPPER)[0]
    for value in values:
        config = space.nearest({"columns": 256, "warpgroups": 4, knob: value})
        assert config[knob] == value
        assert nvcc.cubin(compiler.schedule(space.problem, HOPPER, config).source(), "sm_90a")[0]


@needs_nvcc
@pytest.mark.parametrize(
    ("schedule", "instructions"),
    [
        ("gemm", ["wgmma.mma_async", "cp.async.bulk.tensor", "stmatrix"]),
        ("multistage", ["mma.sync.aligned", "cp.async.c", "ldmatrix"]),
        ("mixed", ["wgmma.mma_async", "cp.async.bulk.tensor", "lop3"]),
        ("attention", ["wgmma.mma_async", "cp.async.bulk.tensor", "ex2.approx"]),
        ("gradient_rows", ["ld.global.v4", "st.global.v4", "prefetch.global"]),
        ("columns", ["ld.global.v4"]),
        ("transpose", ["ld.global.v4", "st.global.v4", "ld.shared"]),
        ("depthwise", ["@p ld.global.v2", "st.global.v2", "fma.rn.f32"]),
        ("rows", ["ld.global.v4", "st.global.v4", "shfl.sync"]),
    ],
)
def test_each_schedule_uses_its_instructions(schedule, instructions):
    problem = on_gpu(CASES[schedule][0][0])
    assert default_config(problem, HOPPER)["schedule"] == schedule
    ptx = default_program(problem).assembly()
    assert [each for each in instructions if each not in ptx] == []


@needs_nvcc
def test_a_convolution_gathers_its_windows_by_tma():
    program = default_program(on_gpu("conv --dt=f16 mb2ic64ih14oc64kh3ph1"))
    assert len(program.run) == 1
    assert ".im2col" in program.assembly()


@needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_120"])
def test_a_gpu_without_wgmma_takes_mma_sync(architecture):
    machine = host.resolve(f"cuda:{architecture}", runnable=False)
    problem = on_gpu("matmul --dt=bf16 --attr-post-ops=relu 2000x2000:2000x2000")
    config = default_config(problem, machine)
    program = compiler.schedule(problem, machine, config)
    assert (config["schedule"], program.instructions[:8]) == ("multistage", "mma.sync")
    assert set(re.findall(r"(\d+) bytes spill", nvcc.cubin(program.source(), architecture)[1])) == {
        "0"
    }


@pytest.mark.parametrize(
    ("layer", "schedule"),
    [
        ("--dt=f16 mb8ic64oc64ih28kh3ph1", "gemm"),
        ("--dt=f16 mb8ic3oc64ih56kh7sh2ph3", "multistage"),
        ("--dt=f16 g8mb8ic64oc64ih28kh3ph1", "multistage"),
        ("--attr-fpmath=tf32 mb8ic64oc64ih28kh3ph1", "multistage"),
        ("--dt=f16 g64mb8ic64oc64ih28kh3ph1", "depthwise_gradient"),
        ("mb8ic64oc64ih28kh3ph1", "tiled"),
    ],
)
def test_the_gradient_of_weights_and_bias_has_a_schedule_that_suits_it(layer, schedule):
    assert default_config(on_gpu(f"conv --dir=BWD_WB {layer}"), HOPPER)["schedule"] == schedule


@pytest.mark.parametrize(
    "text",
    [
        "matmul 64x64:64x64",
        "matmul --dt=f8_e4m3:f8_e4m3:f32 --attr-acc-mode=f32 64x64:64x64",
        "conv --dt=f16 g16mb1ic16ih8oc16kh3ph1",
    ],
)
def test_what_tensor_cores_would_get_wrong_or_waste_stays_off_them(text):
    names = {space.name for space in spaces_for(on_gpu(text), HOPPER)}
    assert names <= {"depthwise", "tiled", "general"}


def test_dense_weights_keep_their_layout_in_the_key_and_quantized_ones_do_not():
    def keys(options):
        return {on_gpu(f"matmul {options} --wtag={tag} 8x64:64x64").key for tag in ("ab", "ba")}

    assert len(keys("--dt=bf16")) == 2
    assert len(keys("--dt=bf16:s8:bf16 --attr-fpmath=bf16:true")) == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("reorder --sdt=f32 --ddt=u4 8x8", "dst of u4"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(text, reason):
    with pytest.raises(UnsupportedError, match=reason):
        spaces_for(on_gpu(text), HOPPER)


def test_an_unknown_architecture_lists_the_known_ones():
    with pytest.raises(InputError, match="cuda:sm_90a"):
        host.resolve("cuda:sm_12", runnable=False)
