"""A user's schedule for a GPU: which one is taken, its mistakes, and its results."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support import machine_or_skip
from tilewright import deploy, lang
from tilewright.dsl.cuda import nvcc
from tilewright.kernels.reference import custom
from tilewright.problems.errors import InputError, TilewrightError
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, spaces_for, steps_version
from tilewright.targets import host
from tilewright.tuner.check.errors import WrongResultError

EXAMPLE = Path(__file__).parents[2] / "examples" / "hopper_matmul.py"
HOPPER = host.resolve("cuda:sm_90a", runnable=False)
RAGGED = (200, 75), (75, 304)


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def on_cuda(steps):
    class Own(lang.Schedule):
        backend = "cuda"

        def plan(self, loops, c):
            steps(loops)

    return Own


def product(schedule, shapes=((128, 64), (64, 256)), dtype="bf16", **more):
    @lang.operator(schedule, **more)
    def own_product(a, b):
        (m, d), (_, n) = lang.shape(a), lang.shape(b)
        return lang.reduce((m, n), d, lambda i, j, k: a[i, k] * b[k, j])

    return own_product(*shapes, dtype=dtype)


def program(problem, machine=HOPPER):
    return compiler.schedule(problem, machine, default_config(problem, machine))


def plain(loops, threads=256):
    for tensor in filter(lang.is_reduction, loops.declaration.tensors()):
        loops.store_reduction(tensor, threads)
    loops.store_elements(loops.declaration.outputs["dst"], loops.place("dst"))


def test_each_back_end_takes_its_own_schedule():
    class Passes(lang.Schedule):
        def plan(self, loops, c):
            loops.passes()

    gpu, cpu = on_cuda(plain), host.resolve("host")
    both = product([Passes, gpu])
    assert [type(spaces_for(both, machine)[0]) for machine in (cpu, HOPPER)] == [Passes, gpu]
    assert spaces_for(product(["contraction", gpu]), cpu)[0].name == "contraction"
    with pytest.warns(UserWarning, match="Own is a schedule for cuda, so own_product takes the c"):
        spaces_for(product(gpu), cpu)
    with pytest.raises(InputError, match="not two for cuda"):
        product([gpu, on_cuda(plain)])
    with pytest.raises(InputError, match="the backend of Odd is 'gpu'; use cpu, cuda"):
        type("Odd", (lang.Schedule,), {"backend": "gpu"})


def test_the_revision_follows_the_code():
    def of(threads):
        problem = product(on_cuda(lambda loops: plain(loops, threads)))
        return steps_version(problem, HOPPER, default_config(problem, HOPPER))

    assert of(128) == of(128) != of(256)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[4, 3, 2]", "[5]", "bytes of shared memory, and a block has 232448"),
        ("128, 256, 64, 2", "128, 100, 64, 2", "multiple of 8 up to 256, not 100"),
        ("128, 256, 64, 2", "128, 256, 20, 2", "multiple of 32 bytes along K"),
        ("128, 256, 64, 2", "512, 64, 64, 2", "at most 256"),
        ("op.b.type, COL", "'f16', COL", "does not multiply bf16 by f16"),
        (", copy=True", "", r"TMA cannot load A: a must be .* \(75, 1\)"),
        ("b: COLUMNS}", "b: 128}", "reads 256 x 16 of bf16 from the tile of B, which has 128"),
        ("cluster=tiles.cluster, ", "", "these tiles need launch"),
        ("tiles.blocks, threads", "tiles.blocks, 256", "are 288 or 384 threads, not 256"),
        ("tiles.blocks, threads", "tiles.blocks, 2048", "at most 1024 threads"),
        ("persistent=True", "early=True", "ends without grid.await_inputs"),
        ("cuda.init_pipelines(grid, pipeline)", "pass", "call init_pipelines"),
        ("epilogue.drain()", "pass", r"drain\(\) of an epilogue"),
        ("pipeline.drain()", "pass", r"drain\(\) of a pipeline"),
        ("a[i, k] * b[k, j]", "a[i, k] * b[k, j] * 0.5", "hoist_scales"),
        ("        op = loops", "        return\n        op = loops", "must make a launch"),
    ],
)
def test_a_mistake_is_named_at_its_line(old, new, message, tmp_path):
    (file := tmp_path / "edited.py").write_text(EXAMPLE.read_text().replace(old, new))
    problem = runpy.run_path(str(file))["hopper_matmul"](*RAGGED, dtype="bf16")
    with pytest.raises(TilewrightError, match=rf"edited.py:\d+: .*{message}"):
        program(problem)


def test_wgmma_is_refused_before_hopper(example):
    with pytest.raises(TilewrightError, match="wgmma needs Hopper"):
        program(product(example["Pipelined"]), host.resolve("cuda:sm_80", runnable=False))


@pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")
def test_the_example_is_short_and_does_not_spill(example):
    assert len(EXAMPLE.read_text().splitlines()) <= 100
    built = program(product(example["Pipelined"], [(4096, 4096)] * 2))
    report = nvcc.cubin(built.source(), "sm_90a")[1]
    assert built.instructions == "wgmma.m64n256k16.f32.bf16.bf16"
    assert " 0 bytes spill stores" in report and "Performance Loss" not in report


def test_a_sample_of_the_plain_loops_sizes_a_large_check(monkeypatch):
    problem = product(None, [(150, 200), (200, 100)], "f32", reference=lambda a, b: a @ b)
    inputs = custom.examples(problem, np.random.default_rng(0))
    whole = custom.reference(problem, inputs)["dst"]
    monkeypatch.setattr(custom, "_MOST_TERMS", 1000)
    monkeypatch.setattr(custom, "_unscheduled", custom._unscheduled.__wrapped__)
    assert custom._unscheduled(problem, "float32")(inputs)["dst"].size < 150 * 100
    sampled = custom.reference(problem, inputs)["dst"]
    ratio = (sampled.high - sampled.low) / (whole.high - whole.low)
    assert ratio.min() > 0.3 and ratio.max() < 1.001


@pytest.mark.gpu
def test_a_wrong_schedule_fails_its_first_build():
    def zeros(loops):
        op = loops.contraction()
        with loops.launch(op.m.size, op.n.size) as grid:
            grid.evaluate.store_output(op, 0, grid.block, grid.thread, lang.cast(0, "float32"))

    machine_or_skip("cuda")
    with pytest.raises(WrongResultError, match="fails its check"):
        tw.compile(product(on_cuda(zeros)), target="cuda")


@pytest.mark.gpu
def test_the_example_runs():
    machine_or_skip("cuda")
    pytest.importorskip("torch")
    subprocess.run([sys.executable, EXAMPLE], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [RAGGED, ((1000, 520), (520, 776))])
def test_the_example_takes_an_epilogue(example, shapes):
    machine_or_skip("cuda")
    torch = pytest.importorskip("torch")

    @lang.operator(example["Pipelined"])
    def own_layer(a, b, bias):
        total = example["hopper_matmul"].function(a, b)
        return lang.compute(lang.shape(total), lambda i, j: lang.maximum(total[i, j] + bias[j], 0))

    shapes = (*shapes, shapes[1][1:])
    a, b, bias = (torch.randint(-4, 5, shape, device="cuda").half() for shape in shapes)
    dst = tw.compile(own_layer(*shapes, dtype="f16"), target="cuda")(a=a, b=b, bias=bias)
    assert torch.equal(dst, (a.double() @ b.double() + bias).relu().half())


@pytest.mark.gpu
def test_it_is_tuned_and_exported(tmp_path):
    machine_or_skip("cuda")
    torch, db = pytest.importorskip("torch"), tmp_path / "tuning.db"
    problem = runpy.run_path(str(EXAMPLE))["hopper_matmul"](*RAGGED, dtype="bf16")
    tw.tune([problem], db, target="cuda", trials=4)
    assert tw.compile(problem, db, target="cuda").match == "exact"
    tw.export([problem], tmp_path / "bundle", db=db, targets="cuda")
    a, b = (torch.randint(-4, 5, shape, device="cuda").bfloat16() for shape in RAGGED)
    kernel = deploy.load(tmp_path / "bundle").kernel(problem.text)
    assert torch.equal(kernel(a=a, b=b), (a.double() @ b.double()).bfloat16())
