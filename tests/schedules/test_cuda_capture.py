"""Every GPU schedule and chain in a CUDA graph, from its very first call, and many arguments."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_right, machine_or_skip, training_cases
from support.cuda_cases import CASES, grouped
from support.graphs import gated_mlp
from tilewright.dsl.cuda import launcher
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.problems import parse
from tilewright.problems.errors import UnsupportedError
from tilewright.schedules.registry import SPACES, for_target, spaces_for
from tilewright.targets import host

CHAINS = [
    *training_cases.ATTENTION,
    *training_cases.RECURRENT[:3],
    training_cases.RECURRENT[2].replace("rnn ", "rnn --prop=BWD_DW "),
    *training_cases.GROUPED[:2],
    *training_cases.STAGED[:2],
    *training_cases.LAYERS[:3],
    "matmul --dt=bf16:bf16:f8_e4m3 --attr-scales=dst:dynamic_fp:f8_e4m3:1x16 9x96:96x48",
]
CAPTURED = [
    *((text, {"schedule": name}) for name, cases in CASES.items() for text, _ in cases[:2]),
    (CASES["gemm"][0][0], {"schedule": "gemm", "rows": 64, "columns": 64, "split": 3}),
    ("matmul --dt=bf16 64x4096:4096x64", {"schedule": "gemm", "split": 16}),
    (grouped((40, 0, 130), 64, 72, "--dt=bf16"), {"schedule": "gemm"}),
    (CASES["attention"][3][0], {"schedule": "attention", "warpgroups": 1, "split": 3}),
    *((text, {}) for text in CHAINS),
]


@pytest.fixture(scope="module")
def torch():
    machine_or_skip("cuda")
    return pytest.importorskip("torch")


def test_the_cases_cover_every_schedule():
    machine = host.resolve("cuda:sm_90a", runnable=False)
    chains = {spaces_for(for_target(parse(text), "cuda"), machine)[0].name for text in CHAINS}
    wanted = {space.name for space in SPACES["cuda"]}
    assert wanted - {"network"} <= chains | CASES.keys()


@pytest.mark.gpu
@pytest.mark.parametrize(("text", "knobs"), CAPTURED)
def test_replays_of_a_first_call_are_right(torch, text, knobs):
    from tilewright.problems.places import PACKED
    from tilewright.runtime.cuda_route import Launcher
    from tilewright.runtime.portable.library import Library
    from tilewright.schedules.compiler import build
    from tilewright.tuner.check.case import Case
    from tilewright.tuner.measure.device import device_for

    problem, machine = for_target(parse(text), "cuda"), machine_or_skip("cuda")
    spaces = spaces_for(problem, machine)
    space = next(s for s in spaces if s.name == knobs.get("schedule", s.name))
    module = build(problem, machine, space.nearest({**space.default(), **knobs}))
    library = Library(device_for(machine).link(module).linked, "kernel")
    cases = [Case(problem, seed) for seed in range(2)]
    memory = {n: torch.tensor(buffer.data, device="cuda") for n, buffer in cases[0].buffers.items()}
    memory[PACKED] = torch.empty(module.packed_bytes, dtype=torch.uint8, device="cuda")
    addresses = {name: tensor.data_ptr() for name, tensor in memory.items()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for routine in filter(None, (module.pack, module.run)):
            Launcher(library, routine)(addresses, torch.cuda.current_stream().cuda_stream)

    def replay(case):
        for name, buffer in case.buffers.items():
            memory[name].copy_(torch.tensor(buffer.data))
        graph.replay()
        for name in problem.outputs:
            case.buffers[name].data[:] = memory[name].cpu().numpy()

    for case in cases:
        case.check(lambda case=case: replay(case))


@pytest.mark.gpu
def test_a_graph_of_primitives_is_captured(torch):
    problem, weights, x, y = gated_mlp()
    layer = tw.compile(problem, target="cuda")
    layer = layer.bind(**{name: torch.tensor(w).cuda() for name, w in weights.items()})
    src = torch.tensor(x).cuda().zero_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dst = layer(x=src)
    graph.replay()
    src.copy_(torch.tensor(x))
    graph.replay()
    np.testing.assert_allclose(dst.cpu(), y, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [200, 600])
def test_many_arguments(count):
    assert_right("concat --axis=0 " + ":".join(["1x8"] * count), "cuda")


def test_more_arguments_than_cuda_takes_are_refused():
    problem = parse("eltwise 8")
    grid = Grid(
        "grid", 1, 32, pointers={GlobalTensor("src", problem.src, i): None for i in range(4096)}
    )
    with pytest.raises(UnsupportedError, match="at most 4095 arguments, and this needs 4096"):
        launcher.host_source(problem, {"run": [grid]}, {}, "kernel")
