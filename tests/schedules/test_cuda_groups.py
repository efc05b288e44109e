"""Grouped matmul on the tensor cores, whose offsets are read on the device."""

import numpy as np
import pytest

import tilewright as tw
from support import machine_or_skip
from support.cuda_cases import BF16, grouped
from tilewright.problems import parse
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, for_target
from tilewright.targets import host

SIZES, K, N = (260, 40, 0, 100), 256, 264
ROWS = sum(SIZES)
OFFSETS = [
    (260, 300, 300, 400),
    (0, 0, 0, 0),
    (400, 400, 400, 400),
    (1, 2, 399, 7),
    (15, 143, 272, 400),
    (-5, 129, 2**31 - 1, 0),
    (300, -(2**31), 100, 400),
]


@pytest.mark.parametrize("tag", ["abc", "acb"])
def test_it_is_one_launch_that_reads_the_weights_where_they_lie(tag):
    machine = host.resolve("cuda:sm_90a", runnable=False)
    problem = for_target(parse(grouped(SIZES, K, N, f"--dt=bf16 --wtag={tag}")), "cuda")
    program = compiler.schedule(problem, machine, default_config(problem, machine))
    assert program.instructions.startswith("wgmma")
    assert (len(program.run), len(program.pack)) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "config"),
    [
        ("bf16", {"team": "cooperative", "rows": 128, "split": 1, "down": 2, "across": 1}),
        ("bf16", {"team": "pingpong", "rows": 64, "columns": 128, "down": 1, "across": 2}),
        ("bf16", {"team": "cooperative", "rows": 64, "columns": 64, "split": 2}),
        ("s8", {"rows": 64, "warpgroups": 2, "split": 2}),
    ],
)
def test_one_captured_call_follows_any_offsets(weights, config):
    """Small integers make every sum exact, so a row of the wrong group cannot pass."""
    machine_or_skip("cuda")
    torch = pytest.importorskip("torch")
    text = grouped(SIZES, K, N, f"--dt=bf16:{weights}:f32 {BF16} --weights=variable")
    kernel, rng = tw.compile(text, target="cuda", config=config), np.random.default_rng(0)
    src, wei = rng.integers(-8, 8, (ROWS, K)), rng.integers(-8, 8, (len(SIZES), K, N))
    stored = torch.int8 if weights == "s8" else torch.bfloat16
    given = {"src": torch.tensor(src).bfloat16().cuda(), "wei": torch.tensor(wei).to(stored).cuda()}
    offsets = torch.zeros(len(SIZES), dtype=torch.int32, device="cuda")
    around = torch.empty(3, ROWS, N, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(**given, offsets=offsets, dst=around[1])
    products = src.astype(float) @ wei.astype(float)
    for ends in OFFSETS:
        offsets.copy_(torch.tensor(ends))
        around.fill_(0.5)
        graph.replay()
        group = np.maximum.accumulate(ends[:-1]).searchsorted(np.arange(ROWS), "right")
        np.testing.assert_array_equal(around[1].cpu(), products[group, np.arange(ROWS)], str(ends))
        assert (around[::2] == 0.5).all()
