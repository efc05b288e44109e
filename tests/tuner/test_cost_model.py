"""What the cost model reads from scheduled programs, against what is known of them."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.deploy.database.records import Objective
from tilewright.problems import custom
from tilewright.schedules.registry import for_target, spaces_for
from tilewright.targets.backend import CUDA
from tilewright.targets.machine import KIB, Machine
from tilewright.targets.target import CPU_TARGETS
from tilewright.tuner.model import correction
from tilewright.tuner.model.caches import footprint
from tilewright.tuner.model.describe import describe
from tilewright.tuner.report.outcome import outcome
from tilewright.tuner.search.tasks import Result

ROOT = Path(__file__).parents[2]
CPU = Machine("simulated", CPU_TARGETS["avx512"], 2, 32 * KIB, 1024 * KIB)
HOPPER = CUDA.resolve("cuda:sm_90a", None, False)


@pytest.fixture(scope="module", autouse=True)
def operators():
    for file in ("benchmarks/tuner_schedules.py", "examples/hopper_matmul.py", "examples/blur.py"):
        custom.load(ROOT / file)


def features(text, machine=CPU, objective=None, **knobs):
    problem = for_target(tw.problem(text), machine.target)
    space = spaces_for(problem, machine)[0]
    config = space.nearest({**space.default(), **knobs})
    return describe(problem, machine, config, objective or Objective())


def cycles(row, name=None):
    return math.exp(row["cycles"]) * (row[f"{name} share"] if name else 1)


@pytest.mark.parametrize("m, n", [(96, 128), (100, 150)])
def test_multiplies_are_counted_through_ragged_edges(m, n):
    machine = Machine("simulated", CPU.target, 1)
    row = features(f"tiled_product {m}x200:200x{n}", machine, rows=6, vectors=4, down=4)
    assert cycles(row, "vector") == pytest.approx(m * 200 * math.ceil(n / 16) / 2, rel=0.03)


def test_a_users_register_tile_waits_for_latency_if_small_and_spills_if_large():
    small, good, large = (
        features("tiled_product 96x200:200x192", rows=rows, vectors=vectors)
        for rows, vectors in ((2, 1), (6, 4), (12, 4))
    )
    assert [row["sums"] for row in (small, good, large)] == [2, 24, 48]
    assert cycles(small, "chain") == pytest.approx(4 * cycles(small, "vector"))
    assert good["spill rate"] == 0 < large["spill rate"]
    trees = correction.shipped("cpu")
    assert trees([small, good, large]).argmin() == 1


def test_the_busiest_thread_sets_the_time():
    even, uneven = (
        features(f"tiled_product {m}x500:500x64", rows=6, vectors=4, down=8) for m in (96, 144)
    )
    assert even["idle share"] < 0.01 and uneven["idle share"] == pytest.approx(0.25, abs=0.03)


def test_a_panel_that_overflows_a_cache_is_fetched_again_for_each_tile():
    def fetched(k):
        row = features(f"tiled_product 768x{k}:{k}x64", rows=6, vectors=4, down=16)
        return cycles(row, "from L2") * 32 / (384 * k * 4)  # over the bytes of a thread's rows

    assert fetched(32) < 5 and fetched(1000) == pytest.approx(1 + 64 / 6, rel=0.2)


def test_cold_caches_are_filled_from_memory():
    warm, cold = (features("eltwise 100x100", objective=Objective(each)) for each in (False, True))
    assert warm["from memory share"] < 0.01 and cycles(cold, "from memory") >= 40_000 / 4


def test_footprints_are_in_lines_and_windows_overlap():
    assert footprint(4, [(4, 64), (4096, 10)])[:2] == (2560, 256)
    assert footprint(64, [(1024, 20), (1024, 3)]).size == 22 * 64
    assert footprint(4, [(4096, 8)]).crowding == 64


def test_a_sliding_window_computes_less_than_an_inlined_stage():
    inlined, sliding = (features(f"{name}_blur 130x514") for name in ("inlined", "sliding"))
    assert 1.7 < cycles(inlined, "vector") / cycles(sliding, "vector") < 2.1


def test_the_hopper_example_has_its_tensor_cycles_and_its_pipeline():
    text = "hopper_matmul --dt=bf16 1536x1024:1024x2816"  # one tile for each multiprocessor
    deep, shallow, alone = (
        features(text, HOPPER, **knobs) for knobs in ({}, {"stages": 2}, {"cluster": 1})
    )
    assert cycles(deep, "tensor") == pytest.approx(2 * 128 * 256 * 1024 / 4096, rel=0.01)
    assert deep["depth"] - shallow["depth"] >= 2 and cycles(deep) < cycles(shallow)
    # A pair of blocks fetches B once: 128 + 256 / 2 lines of a step instead of 128 + 256.
    assert cycles(deep, "all L2") / cycles(alone, "all L2") == pytest.approx(9 / 13, rel=0.01)
    assert features(text, HOPPER, buffers=0)["wasted share"] > deep["wasted share"] == 0


def test_occupancy_follows_threads_and_registers():
    small, large = (
        features("shared_product 4096x64:64x4096", HOPPER, rows=n, columns=n, y=16, x=16)
        for n in (2, 8)
    )
    assert small["registers"] + 60 <= large["registers"] and small["resident"] > large["resident"]


def test_a_refused_config_takes_for_ever_and_a_composite_has_no_model():
    little = Machine("simulated", HOPPER.target, 132, 100 * KIB)
    assert features("hopper_matmul --dt=bf16 256x256:256x256", little) == {"cycles": math.inf}
    assert features("rnn --alg=VANILLA_LSTM l1t2mb2sic16") is None


@pytest.mark.parametrize(
    "text, machine",
    [
        ("matmul --dt=bf16 40x96:96x64", Machine("simulated", CPU_TARGETS["amx"], 56)),
        ("matmul --size=m=1:64@16 {m}x64:64x64", CPU),
        ("conv --dir=BWD_D mb1ic16ih8oc16kh3ph1", CPU),
        ("sdpa --mask=causal_top_left 1x2x40x16:1x2x16x40:1x2x40x16", CPU),
        ("reorder --stag=ab --dtag=ba 70x90", CPU),
        ("matmul --dt=f16 --wtag=ba 64x4096:4096x256", HOPPER),
        ("softmax --axis=1 64x300", HOPPER),
    ],
)
def test_built_in_schedules_are_described(text, machine):
    row = features(text, machine)
    assert all(map(math.isfinite, row.values())) and 100 < cycles(row) < 1e6


def test_the_trees_learn_ratios_and_not_a_machines_speed(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [{"cycles": a, "hidden": b} for a, b in rng.uniform(0, 0.3, (300, 2))]
    times = np.exp([row["cycles"] + 0.2 * (row["hidden"] > 0.1) for row in rows])
    learned = correction.Correction.learned(
        [(rows[:100], times[:100]), (rows[100:200], 50 * times[100:200])]
    )
    learned.save(tmp_path / "made-up.json")
    monkeypatch.setattr(correction, "FOLDER", tmp_path)
    monkeypatch.setitem(sys.modules, "xgboost", None)
    errors = correction.shipped("made-up")(rows[200:]) - np.log(times[200:])
    assert np.quantile(abs(errors - np.median(errors)), 0.9) < 0.02


def test_the_shipped_trees_and_their_data_are_small():
    assert 0 < sum(path.stat().st_size for path in correction.FOLDER.iterdir()) < 200_000
    assert sum(path.stat().st_size for path in ROOT.glob("logs/**/*.json*")) <= 2_000_000


def test_the_outcome_weighs_gains_and_shares_by_time():
    def result(weight, seconds, speedup, share):
        return Result("", CPU, weight, 1, 0, None, seconds, speedup, share)

    assert outcome([result(3, 1e-3, 2, 0.9), result(1, 1e-3, 1, 0.5)]) == (
        "Tuning made it 1.75x as fast, from 7 ms to 4 ms. "
        "It runs at 80% of the machine's limit, so 20% is left."
    )
    partly = outcome([result(1, 1e-3, 1, 1.2), result(1, 3e-3, 1, None)])
    assert "nothing faster" in partly and "The 25% with a limit runs at 100%" in partly
    assert outcome([result(1, None, None, None)]) == "No problem has a config that works."
