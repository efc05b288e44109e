"""The declaration is the source of truth: every schedule follows an edit of it, or refuses."""

import pkgutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support.declarations import edited, edits_of, evaluated
from support.emulation import emulated
from support.kernels import machine_or_skip
from support.line_operators import looked_up
from tilewright import kernels, lang
from tilewright.dsl.cuda import launcher
from tilewright.dsl.expr import compute, shape_of
from tilewright.dsl.expr.declaration import Declaration
from tilewright.problems import parse
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime import module_cache
from tilewright.runtime.executable import Executable
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, for_target, space_of
from tilewright.targets import host
from tilewright.tuner.check.case import Case
from tilewright.tuner.measure.device import device_for


@lang.operator("contraction")
def products(src, wei):
    (m, k), (_, n) = lang.shape(src), lang.shape(wei)
    total = lang.reduce((m, n), k, lambda i, j, k: src[i, k] * wei[k, j])
    return lang.compute((m, n), lambda i, j: total[i, j] + 1)


ATTENTION = "--mask=causal_bottom_right 1x4x9x16:1x2x16x20:1x2x20x8"
ATTENTION_EDITS = [
    *(("scaled", name) for name in ("query", "key", "value")),
    *(("bent", name) for name in ("scores", "dst")),
]
GROUPED = "matmul --grouped=0:3:3+0+6 --bia-dt=f32 9x16:3x16x16"

# The module of a schedule, a problem, and the space to take where that has another name.
CASES = [
    ("cpu.attention", f"sdpa {ATTENTION}"),
    ("cpu.contraction", products((5, 16), (16, 16))),
    ("cpu.conv", "conv mb1ic8oc8ih5kh3ph1"),
    ("cpu.conv", "conv --dir=BWD_D mb1ic8oc8ih5kh3ph1"),
    ("cpu.depthwise", "conv g8mb1ic8oc8ih5kh3ph1"),
    ("cpu.depthwise_gradient", "conv --dir=BWD_W g8mb2ic8oc8ih5kh3ph1"),
    ("cpu.depthwise_gradient", "conv --dir=BWD_W g4mb2ic16oc16ih5kh3ph1"),
    ("cpu.direct_gradient", "conv --dir=BWD_W mb2ic3oc20ih5kh3ph1"),
    ("cpu.elementwise", "eltwise --alg=linear --alpha=2 3x20"),
    ("cpu.gemm", "matmul 5x16:16x16"),
    ("cpu.gradient_passes", "pool --dir=BWD_D --alg=avg_p mb1ic8ih5kh3ph1"),
    ("cpu.gradient_rows", "softmax --dir=BWD_D --axis=1 3x20"),
    ("cpu.im2col", "conv mb4ic8oc16ih5kh3ph0"),
    ("cpu.lengthwise", "matmul 5x64:64x2"),
    ("cpu.lines", looked_up((30, 20), (9, 3), dtype=("f32", "s32"))),
    ("cpu.merged", "conv --dt=bf16:bf16:f32 mb1ic16oc16ih5kh3ph1"),
    ("cpu.overlap_add", "conv mb1ic32oc2ih5kh3ph1"),
    ("cpu.overlap_add", "conv --dir=BWD_D mb1ic2oc32ih6kh3sh2ph1"),
    ("cpu.rows", "softmax --axis=1 3x20"),
    ("cpu.separable", "conv --attr-post-ops=dw:k3s1p1 mb1ic8oc8ih5kh1"),
    ("cpu.sparse", "matmul --encoding=csr+0.5:: 5x16:16x16"),
    ("cpu.sparse", "matmul --encoding=:csr+0.5: 5x16:16x16"),
    ("cpu.split_gemm", "matmul 4x8192:8192x16"),
    ("cpu.swapped", "matmul 32x16:16x2"),
    ("cpu.weight_gradient", "conv --dir=BWD_W mb2ic8oc8ih5kh3ph1"),
    ("cpu.weight_gradient", "conv --dir=BWD_W mb2ic32oc8ih4kh3ph1"),
    ("cpu.window", "pool --dir=FWD_I --alg=avg_p --tag=axb mb1ic8ih5kh3ph1"),
    ("cpu.winograd", "conv --alg=wino mb1ic8oc8ih5kh3ph1"),
    ("cpu.wrapped", "conv --dt=bf16:bf16:f32 mb1ic32oc16ih5kh3ph1"),
    ("composite.grouped", GROUPED, "gemm"),
    ("cuda.attention", f"sdpa --dt=bf16 {ATTENTION}"),
    ("cuda.attention_backward", f"sdpa --dir=BWD_D --dt=bf16 {ATTENTION}"),
    ("cuda.attention_fp8", f"sdpa --dt=f8_e4m3:f8_e4m3:f8_e4m3:bf16 {ATTENTION}"),
    ("cuda.attention_mma", f"sdpa {ATTENTION}"),
    ("gpu.columns", "reduction --alg=sum 300x20:1x20"),
    ("gpu.custom", products((5, 16), (16, 16))),
    ("gpu.depthwise", "conv g8mb1ic8oc8ih5kh3ph1"),
    ("gpu.depthwise_gradient", "conv --dir=BWD_W g8mb2ic8oc8ih5kh3ph1"),
    ("cuda.gemm", "matmul --dt=bf16 64x64:64x64"),
    ("cuda.gemm", "matmul --dt=bf16 --attr-post-ops=gate:relu 64x64:64x64"),
    ("cuda.gemm", "conv --dt=bf16 mb1ic64oc64ih5kh3ph1"),
    ("cuda.gemm", GROUPED.replace("matmul", "matmul --dt=bf16")),
    ("cuda.gemm", "conv --dir=BWD_WB --dt=bf16 mb1ic64oc64ih5kh3ph1"),
    ("gpu.general", GROUPED),
    ("gpu.gradient_rows", "lnorm --dir=BWD_DW --flags=CH 3x20"),
    ("cuda.mixed", "matmul --dt=bf16:s8:bf16 --attr-fpmath=bf16:true 8x128:128x64"),
    ("cuda.multistage", "conv --dt=bf16 mb1ic3oc16ih5kh3ph1"),
    ("gpu.lines", looked_up((30, 20), (9, 3), dtype=("f32", "s32"))),
    ("gpu.online", f"sdpa {ATTENTION}"),
    ("opencl.flash", f"sdpa --dt=bf16 {ATTENTION}"),
    ("opencl.gemm", "matmul --dt=bf16 8x32:32x16"),
    ("opencl.gemm", "conv --dt=bf16 mb1ic16oc16ih2kh3ph1"),
    ("gpu.rows", "softmax --axis=1 3x20"),
    ("gpu.tiled", "matmul 64x64:64x64"),
    ("gpu.tiled", "conv --dir=BWD_W mb8ic16oc16ih5kh3ph1"),
    ("gpu.transpose", "reorder --stag=ab --dtag=ba 20x24"),
]


class Subject:
    def __init__(self, module, problem, space=None):
        family, name = module.split(".")
        self.on_gpu = family in ("gpu", "cuda", "opencl")
        if self.on_gpu:
            target = "opencl:pvc" if family == "opencl" else "cuda:sm_90a"
            self.machine = host.resolve(target, runnable=False)
        else:
            with emulated(target := "amx" if name in ("merged", "wrapped") else "host"):
                self.machine = machine_or_skip(target, 2)
        problem = parse(problem) if isinstance(problem, str) else problem
        self.problem = for_target(problem, self.machine.target)
        self.config = space_of(self.problem, self.machine, {"schedule": space or name}).default()
        self.edits = edits_of(kernels.declare(self.problem))

    @contextmanager
    def editing(self, edits):
        module = kernels.module_of(self.problem)
        usual = module.declare

        def declare(problem, **options):
            declared = usual(problem, **options)
            return edited(declared, edits) if problem is self.problem else declared

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "declare", declare)
            yield

    def program(self, edits):
        """None if the edits are refused."""
        try:
            with self.editing(edits):
                return compiler.schedule(self.problem, self.machine, self.config)
        except UnsupportedError:
            return None

    def assert_computes(self, program, edits):
        case, device = Case(self.problem), device_for(self.machine)
        inputs = {name: case.buffers[name].read().copy() for name in self.problem.inputs}
        with emulated(self.machine.target.name):
            device.load(device.link(program.compile(self.config, "kernel")), case).run()
        with self.editing(edits):
            (wanted,) = meaning(kernels.declare(self.problem), inputs).values()
        (found,) = case.outputs().values()
        slack = 1e-2 if "bf16" in self.problem.text else 1e-4
        np.testing.assert_allclose(found, wanted, rtol=0, atol=slack * np.abs(wanted).max())


def device_source(program):
    """The device's code, and the host's, which describes the tensors to TMA."""
    program = getattr(program, "program", program)
    if program.machine.target.name == "opencl:pvc":
        return program.assembly()
    routines = {"run": program.run, "pack": program.pack}
    return program.source(), launcher.host_source(program.problem, routines, program.sizes, "k")[0]


def meaning(declaration, inputs):
    if declaration.problem.driver == "deconv":  # It mirrors the gradient of a convolution.
        inputs = {"src": inputs["diff_dst"], "wei": inputs["wei"].swapaxes(0, 1)}
    if not hasattr(declaration, "parts"):
        return evaluated(declaration, inputs)
    for part, declared in zip(declaration.problem.parts(), declaration.parts, strict=True):
        outputs = evaluated(declared, {own: inputs.get(name) for own, name in part.names.items()})
        inputs[part.names["dst"]] = outputs["dst"]
    return outputs


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_an_edit_changes_the_kernel_or_is_refused(case):
    subject = Subject(*case)

    def taken(edits):
        """Groups of the edits that are not refused, each with its program."""
        if program := subject.program(edits):
            return [(program, edits)]
        if len(edits) == 1:
            return []
        gentle = [edit for edit in edits if edit[0] in ("scaled", "bent")]
        first = gentle if 0 < len(gentle) < len(edits) else edits[: len(edits) // 2]
        return taken(first) + taken([edit for edit in edits if edit not in first])

    if not subject.on_gpu:  # One run vouches for all the edits in it.
        groups = taken(sorted(subject.edits))
        every = [edit for _, edits in groups for edit in edits]
        assert every, "no edit is followed"
        together = len(groups) > 1 and subject.program(every)
        for program, edits in [(together, every)] if together else groups:
            subject.assert_computes(program, edits)
        return
    usual = subject.program([])
    before = device_source(usual)
    programs = {edit: subject.program([edit]) for edit in subject.edits}
    assert [edit for edit, p in programs.items() if p and device_source(p) == before] == []


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_attention_follows_its_operands_logit_and_result(target):
    subject = Subject(f"{target}.attention", f"sdpa --dt=bf16:bf16:bf16:f32 {ATTENTION}")
    program = subject.program(ATTENTION_EDITS)
    assert program
    if not subject.on_gpu:
        subject.assert_computes(program, ATTENTION_EDITS)
    with subject.editing([("shorter", "total")]), pytest.raises(UnsupportedError, match="total"):
        compiler.schedule(subject.problem, subject.machine, subject.config)


@pytest.mark.gpu
@pytest.mark.parametrize("edits", [ATTENTION_EDITS[:3], ATTENTION_EDITS])
@pytest.mark.parametrize("split", [1, 3])
def test_attention_on_a_gpu_computes_what_is_declared(edits, split):
    text = "sdpa --dt=bf16:bf16:bf16:f32 --mask=causal_bottom_right 1x4x9x16:1x2x16x400:1x2x400x8"
    subject = Subject("cuda.attention", text)
    subject.machine = machine_or_skip("cuda")
    space = space_of(subject.problem, subject.machine, subject.config)
    subject.config = space.nearest({**space.default(), "columns": 64, "split": split})
    subject.assert_computes(subject.program(edits), edits)


def doubled(define):
    def declare(*arguments):
        return {
            name: compute(shape_of(t), lambda *at, t=t: t(*at) * 2.0, "doubled")
            for name, t in define(*arguments).items()
        }

    return declare


def doubled_state(cell):
    return lambda p: [*cell(p)[:-1], {"h": lambda v: v.o * 2.0}]


def doubled_result(declare):
    return lambda p: Declaration(p, doubled(lambda: declare(p).outputs)())


def small_graph():
    graph = tw.Graph()
    return graph.partition(dst=graph.softmax(graph.input("x", (3, 8)), 1))


DROPOUT, GRADIENT = (
    "eltwise --alg=exp --attr-dropout=0.5:1 3x8",
    "sdpa --dir=BWD_D 1x1x4x8:1x1x8x5:1x1x5x8",
)

# Chains that have no one declaration: a part of what is declared, an edit, and what that doubles.
CHAINS = [
    ("attention_gradient", GRADIENT, "backward.sdpa.diff_scores", doubled, "diff_key"),
    ("range", "eltwise --size=n=1:4 --alg=exp {n}x8", "eltwise.declare", doubled_result, "dst"),
    ("network", small_graph, "softmax.declare", doubled_result, "dst"),
    (
        "recurrence",
        "rnn --activation=TANH t1mb2sic8",
        "rnn_cells.forward",
        doubled_state,
        "dst_layer",
    ),
    ("staged", DROPOUT, "eltwise.declare", doubled_result, "dst"),
    (
        "staged",
        "eltwise --alg=exp --attr-dropout=0.5:1:undef 3x8",
        "staged.results",
        doubled,
        "dst",
    ),
]


@pytest.mark.parametrize(("_", "problem", "part", "edit", "output"), CHAINS)
def test_a_chain_follows_its_parts(_, problem, part, edit, output, monkeypatch):
    problem = parse(problem) if isinstance(problem, str) else problem()
    machine, path = machine_or_skip("host", 1), f"tilewright.kernels.{part}"
    config = default_config(problem, machine)

    def result():
        if problem.driver == "graph":  # It has no reference, and so no case.
            kernel = Executable(compiler.build(problem, machine, config), 1).kernel
            return kernel(x=np.arange(24, dtype="f4").reshape(3, 8))
        case, device = Case(problem), device_for(machine)
        device.load(device.link(compiler.build(problem, machine, config)), case).run()
        return case.outputs()[output]

    usual = result()
    monkeypatch.setattr(path, edit(pkgutil.resolve_name(path)))
    monkeypatch.setattr(module_cache, "remembered", lambda *arguments: arguments[-1]())
    assert np.abs(usual).max() > 0.01
    np.testing.assert_allclose(result(), 2 * usual, atol=1e-5)


def test_every_schedule_has_a_case():
    files = Path(compiler.__file__).parent.rglob("schedule.py")
    found = {".".join(file.parts[-3:-1]) for file in files}
    assert found == {case[0] for case in CASES} | {f"composite.{chain[0]}" for chain in CHAINS}
