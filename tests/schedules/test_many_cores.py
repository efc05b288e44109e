"""Untuned kernels on many threads: even shares, counted from their loops, and right results."""

import numpy as np
import pytest

from support.kernels import assert_right
from tilewright.problems import parse
from tilewright.schedules import compiler
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.cpu.sharing import Tasks
from tilewright.schedules.registry import default_config, spaces_for
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS
from tilewright.tuner.measure.partition import partition

IMAGE = "--stag=axb --dtag=axb"


def machine(threads):
    return Machine("generic", CPU_TARGETS["avx512"], threads)


def counted(text, threads, /, **knobs):
    problem, many = parse(text), machine(threads)
    space = spaces_for(problem, many)[0]
    return partition(problem, many, space.nearest({**space.default(), **knobs}))


def test_work_follows_ragged_blocks_and_idle_threads_count():
    knobs = {"threads": 4, "vectors": 4, "rows": 6, "n_block": 64, "m_block": 42}
    found = counted("matmul 120x2048:2048x64", 4, **knobs)
    [region] = found.regions
    assert region / region.max() == pytest.approx([1, 1, 36 / 42], abs=0.01)
    assert found.imbalance == pytest.approx(42 * 4 / 120, abs=0.01)


def test_every_region_waits_for_its_own_busiest_thread():
    found = counted("matmul 8x32768:32768x32", 16)
    products, sums = found.regions
    assert (len(products), len(sums)) == (16, 1)
    assert found.busiest == products.max() + sums.max()


@pytest.mark.parametrize("weighed", [(), (2, 2, 3, 3, 3, 1)])
def test_the_estimate_is_that_of_every_task_added_up(weighed):
    loops = [[2, 2, 3, 3, 3, 1], [5, 5, 5], [4] * 7]
    work = np.einsum("i,j,k", *loops).ravel()
    runs = [work[len(work) * t // 10 : len(work) * (t + 1) // 10].sum() for t in range(10)]
    found, by_length = Tasks(loops, weighed).imbalance(10), max(runs) / np.mean(runs)
    assert found < 1.1 < by_length if weighed else found == pytest.approx(by_length)


@pytest.mark.parametrize(
    ("text", "threads"),
    [
        ("matmul 200x3000:3000x520", 56),
        ("matmul 100x50257:50257x130", 128),
        ("matmul --dt=u8:s8:f32 48x65536:65536x96", 56),
        (f"conv {IMAGE} mb2ic256oc256ih37kh3dh11ph12", 56),
        (f"conv {IMAGE} mb3ic96oc160ih19kh3ph1", 16),
        ("sdpa --ktag=abdc --mask=causal_top_left 1x6x1500x64:1x6x64x1500:1x6x1500x64", 128),
        ("rnn --alg=VANILLA_GRU t4mb48sic768", 128),
    ],
)
def test_the_busiest_thread_has_little_more_than_the_mean(text, threads):
    assert parse(text).operations >= 10e6 * threads
    assert partition(parse(text), machine(threads)).imbalance <= 1.15


def test_weights_are_packed_by_the_threads_that_read_them():
    problem, many = parse("matmul 96x1024:1024x2048"), machine(56)
    plans = compiler.schedule(problem, many, default_config(problem, many)).plans
    shared = [[axis.dim.index.name for axis in p._order(p.stages.in_order[-1])[:2]] for p in plans]
    assert [plan.threads for plan in plans] == [56, 56]
    assert shared == [["w", "n"], ["batch", "n"]]


@pytest.mark.parametrize(
    ("text", "threads", "config"),
    [
        ("matmul --attr-post-ops=relu 50x600:600x1100", 56, {"k_block": 128}),
        ("matmul --bia-dt=f32 --attr-post-ops=sum+relu 19x9001:9001x35", 16, {}),
        ("matmul --dt=bf16 --weights=variable --wtag=acb 2x3x8191:2x8191x20", 128, {}),
        ("ip --dt=u8:s8:u8 --attr-scales=wei:per_oc mb5ic28672oc40", 56, {}),
        (f"conv {IMAGE} mb2ic16oc48ih19kh3dh5ph6", 56, {}),
        (f"conv {IMAGE} g48mb1ic48oc48ih9kh7ph3", 16, {}),
        (f"conv --alg=wino {IMAGE} mb1ic32oc48ih30kh3ph1", 16, {}),
        ("conv --dir=BWD_W mb4ic8oc24ih28kh3ph1", 56, {}),
        ("sdpa --ktag=abdc --mask=causal_top_left 1x6x333x32:1x3x32x333:1x3x333x32", 128, {}),
        ("rnn --alg=VANILLA_LSTM t2mb20sic80", 128, {}),
        ("gnorm --tag=axb --flags=CH g32mb1ic320ih64", 128, {}),
        ("softmax --axis=1 5x70001", 56, {}),
    ],
)
def test_results_are_right_on_more_threads_than_cores(text, threads, config):
    every = {} if text.startswith("rnn") else {"threads": threads}
    assert_right(text, config=every | config, threads=threads)


@pytest.mark.parametrize(
    "options",
    [
        "--dt=f32:u4:f32 --attr-fpmath=strict:true --attr-scales=wei:per_ocic:f32:64x1"
        " --attr-zero-points=wei:per_ocic:u4:64x1",
        "--dt=u8:s8:f32 --attr-zero-points=src:common:3+wei:common:-2",
        "--dt=u8:s4:f32 --attr-scales=wei:per_ocic:bf16:32x1",
    ],
)
def test_sums_of_rows_are_right_where_columns_come_first(options, monkeypatch):
    monkeypatch.setattr(GemmSpace, "columns_first", True)
    config = {"schedule": "gemm", "threads": 16, "n_block": 64, "m_block": 16}
    assert_right(f"matmul {options} 40x512:512x1024", config=config, threads=16)


def test_a_split_sum_repeats_exactly():
    first, second = (assert_right("matmul 3x16411:16411x17", threads=16) for _ in range(2))
    assert default_config(parse("matmul 3x16411:16411x17"), machine(16)).splits == 16
    np.testing.assert_array_equal(first, second)
