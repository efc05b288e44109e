"""Tuning over ranges: sample points, one layout, boundaries, and what the records then answer."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from support.kernels import machine_or_skip
from tilewright import deploy
from tilewright.deploy.database.records import Objective, Trial
from tilewright.deploy.database.writing import Database
from tilewright.deploy.ranges import range_space
from tilewright.problems import ranges
from tilewright.problems.samples import parts_of
from tilewright.schedules.registry import default_config, space_of
from tilewright.targets import host
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.measure import jobs
from tilewright.tuner.measure.crossing import moved
from tilewright.tuner.search.priors import PriorRecords
from tilewright.tuner.search.sample_points import planned
from tilewright.tuner.search.tasks import Budget, TaskScheduler

WHOLE = tw.problem("matmul --size=m=1:100 {m}x64:64x192")
HERE = host.resolve(threads=1)


def fixed(rows):
    return tw.problem(f"matmul {rows}x64:64x192")


def simulate(db, weights, trials, seconds_of, stop=lambda batch: False, seconds=None):
    """Tune with made-up times, and nothing built."""
    weights, plans = planned(weights, "host")
    with Database(db) as database:
        how = PriorRecords(database, ()), Budget.of(trials, seconds), 2, 0, plans
        tasks, clock = TaskScheduler(weights, HERE, Objective(), database, *how), 0
        while (batch := tasks.next_batch()) and not stop(batch):
            for config in batch.configs:
                space, clock = space_of(batch.problem, HERE, config), clock + 1
                trial = {"confirmed": batch.final, "measured": clock}
                if batch.problem.is_part:
                    rows = batch.problem.sample_point["m"]
                    trial["seconds"] = seconds_of(rows, config)
                    trial["speedup"] = seconds_of(rows, space.default()) / trial["seconds"]
                tasks.record(batch, Trial(config, space.version_of(config), **trial), None)
            tasks.finish(batch, 0.1)
        return tasks.results()


def by_vectors(rows, config):
    """Few rows want panels of one vector, and many want wide ones."""
    vectors = config.get("vectors", 100)
    return 1e-6 * rows * (vectors if rows < 8 else 1 + 1 / vectors)


def test_a_logs_sizes_move_and_weigh_the_sample_points():
    weights, [plan] = planned({WHOLE: 1, fixed(20): 9, fixed(23): 2, fixed(500): 1}, "host")
    assert {p.sample_point.get("m"): w for p, w in weights.items() if w} == {20: 11, None: 1}
    assert [part.limits for part in plan.parts] == [part.limits for part in parts_of(WHOLE)]


@pytest.mark.parametrize(("calls", "is_narrow"), [(fixed(1), True), (fixed(64), False)])
def test_the_parts_share_the_layout_that_suits_their_weights(tmp_path, calls, is_narrow):
    [result] = simulate(tmp_path / "db", {WHOLE: 1, calls: 100}, 12, by_vectors)
    space = range_space(WHOLE, HERE)
    [layout] = {space.layout(*each) for each in space.parted(result.config)}
    usual = space.layout(*space.parted(space.default())[-1])
    assert (layout["vectors"] < usual["vectors"]) == is_narrow
    assert deploy.query(tmp_path / "db", WHOLE, machine=HERE).config == result.config


def test_records_answer_under_other_names_and_at_any_size(tmp_path):
    [result] = simulate(db := tmp_path / "db", {WHOLE: 1}, 2, by_vectors)
    other = tw.problem("matmul --size=tokens=1:100 {tokens}x64:64x192")
    match = deploy.query(db, other, machine=HERE, strict=True)
    assert [each.config for each in match.parts] == [each.config for each in result.parts]
    assert (match.kind, match.parts[1].part.at) == ("exact", {"tokens": 4})
    for call, name in ((fixed(5), "m"), (other.near({"tokens": 5}), "tokens")):
        match = deploy.query(db, call, machine=HERE)
        assert (match.kind, match.at, match.config) == (
            "nearest",
            {name: 4},
            result.parts[1].config,
        )
        assert match.parts[0].trial.seconds == result.parts[1].seconds
    assert deploy.query(db, fixed(101), machine=HERE).at is None
    assert deploy.query(db, fixed(5), machine=HERE, strict=True).kind == "none"


def test_an_interrupted_run_still_gives_a_legal_config(tmp_path):
    db, stop = tmp_path / "db", lambda batch: batch.problem.sample_point["m"] > 4
    simulate(db, {WHOLE: 1}, 4, by_vectors, stop)
    match = deploy.query(db, WHOLE, machine=HERE)
    assert match.kind == "nearest" and "parts are not tuned" in match.reason
    assert range_space(WHOLE, HERE).is_legal(match.config) and match.parts[0].trial


def test_with_no_time_left_the_parts_are_joined_by_the_query(tmp_path):
    db, is_whole = tmp_path / "db", lambda batch: not batch.problem.is_part
    [result] = simulate(db, {WHOLE: 1}, None, by_vectors, is_whole, seconds=1e-3)
    assert deploy.query(db, WHOLE, machine=HERE, strict=True).config == result.config is not None


def test_boundaries_move_to_where_neighbours_cross():
    parts = list(zip(ranges.split(WHOLE, [{"m": 16}, {"m": 100}]), "ab", strict=True))
    for crossing, low, high in ((20, 16, 25), (80, 63, 100)):
        found = moved(WHOLE, parts, lambda at, *_, crossing=crossing: at["m"] / crossing)
        takes = [ranges.serving(WHOLE, [p for p, _ in found], {"m": m}) for m in (low, high)]
        assert takes == [0, 1]


@pytest.mark.parametrize(
    ("whole", "call", "point"),
    [
        ("matmul --size=b=1:8+l=1:20 {b*l}x4:4x4", "matmul 77x4:4x4", {"b": 7, "l": 11}),
        ("matmul --size=b=1:8+l=1:20 {b*l}x4:4x4", "matmul 23x4:4x4", None),
        ("matmul --size=m=1:8 {m}x4:4x4", "matmul --dt=bf16 3x4:4x4", None),
        ("softmax --size=n=1:9 {n}x{n+1}", "softmax 3x4", {"n": 3}),
        ("softmax --size=n=1:9 {n}x{n+1}", "softmax 3x5", None),
    ],
)
def test_where_a_fixed_problem_falls(whole, call, point):
    assert ranges.point_in(tw.problem(whole), tw.problem(call)) == point


def test_a_part_that_is_right_only_at_its_sample_point_fails_its_check():
    part = tw.problem("eltwise --alg=relu --size=n=1:64@16 {n}")
    short = tw.problem("eltwise --alg=relu 16")
    binary = jobs.build(short, HERE, default_config(short, HERE))
    binary = replace(binary, module=replace(binary.module, problem=part))
    with pytest.raises(WrongResultError, match="at n=1: "):
        jobs.check(binary, HERE)


def test_tune_then_compile(tmp_path):
    whole, db = "matmul --size=m=1:6 {m}x16:16x16", tmp_path / "db"
    [result] = tw.tune(whole, db, trials=1, threads=1, progress=False)
    kernel = tw.compile(whole, db=db, threads=1)
    assert (kernel.match, kernel.config, len(result.parts)) == ("exact", result.config, 2)
    assert tw.compile(whole, config=result.config, threads=1).config == result.config
    src = np.arange(80, dtype="f4").reshape(5, 16)
    np.testing.assert_array_equal(kernel.bind(wei=np.eye(16, dtype="f4"))(src=src), src)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    machine_or_skip("cuda")
    whole, db = "matmul --dt=f16 --size=m=100:400 {m}x256:256x256", tmp_path / "db"
    [result] = tw.tune(whole, db, target="cuda", trials=3, progress=False)
    kernel = tw.compile(whole, db=db, target="cuda")
    assert (kernel.match, kernel.config, result.failures) == ("exact", result.config, 0)
    assert (kernel(src=np.ones((333, 256), "f2"), wei=np.ones((256, 256), "f2")) == 256).all()
    tw.export(whole, tmp_path / "bundle", db=db, targets="cuda")
    deploy.load(tmp_path / "bundle").self_check()
