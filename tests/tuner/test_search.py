"""The search and the budget, on real spaces whose timings are simulated."""

import itertools
import math
import random
import statistics
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tilewright.deploy.database.exchange import export_lines
from tilewright.deploy.database.records import Objective, Roof, Task, Trial
from tilewright.deploy.database.writing import MemoryDatabase
from tilewright.problems import parse
from tilewright.schedules.registry import SPACES
from tilewright.schedules.space import Space, knob
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS
from tilewright.tuner.model.correction import Correction
from tilewright.tuner.search import tasks as planning
from tilewright.tuner.search.model import CostModel
from tilewright.tuner.search.priors import PriorRecords
from tilewright.tuner.search.search import Search
from tilewright.tuner.search.tasks import Budget, TaskScheduler

MACHINE = Machine("simulated", CPU_TARGETS["avx512"], 4)


class Toy(Space):
    """A tile should divide the rows and fill the cache; one other knob matters, and two do not."""

    name, drivers, version = "toy", ("matmul",), 1
    rows = knob(lambda space, c: range(1, 17))
    depth = knob(lambda space, c: [2**n for n in range(2, 12)])
    unroll = knob(lambda space, c: (1, 2, 4, 8))
    order = knob(lambda space, c: "abcd")
    idle = knob(lambda space, c: range(8))

    def default(self):
        return self.nearest({"rows": 16, "depth": 16})

    def described(self, c):
        """The estimate knows of waste, a feature shows the cache, and nothing shows `unroll`."""
        total = self.problem.inputs["src"].shape[0]
        cycles = 1 + -total % c.rows / total + 1 / c.rows
        return {"cycles": math.log(cycles), "cache": math.log2(c.rows * c.depth / 2048)}

    def seconds(self, c):
        f = self.described(c)
        return math.exp(f["cycles"]) * (1 + abs(f["cache"]) / 9 + (c.unroll != 4) / 9)


@pytest.fixture
def toy_spaces(monkeypatch):
    monkeypatch.setitem(SPACES, "cpu", (Toy,))


def trial_of(space, config, scale=1.0, **fields):
    speedup = space.seconds(space.default()) / space.seconds(config)
    return Trial(config, 1, seconds=scale / speedup, speedup=speedup, **fields)


def searched(rows, trials, trees, describe=Toy.described):
    problem = parse(f"matmul {rows}x64:64x64")
    search = Search(problem, Task(problem.key, MACHINE), trees and CostModel(trees))
    while len(search.trials) < trials:
        while survey := search.survey(8):
            search.model.add({config: describe(search.spaces[0], config) for config in survey})
        for config in search.propose(8):
            search.trials[config] = trial_of(search.spaces[0], config)
        search.pending.clear()
    return search


@pytest.fixture(scope="module")
def trees():
    problems, rng = [], random.Random(0)
    for rows in (20, 27, 44):
        space = Toy(parse(f"matmul {rows}x64:64x64"), MACHINE)
        configs = [space.sample(rng) for _ in range(100)]
        problems.append(([*map(space.described, configs)], [*map(space.seconds, configs)]))
    return Correction.learned(problems)


def test_the_model_needs_half_the_trials_of_no_model_and_a_quarter_of_random(toy_spaces, trees):
    shares = {"model": [], "no model": [], "random": []}
    for rows in (22, 26, 30, 39, 50):
        search = searched(rows, 16, trees)
        space, rng = search.spaces[0], random.Random(rows)
        grid = itertools.product(range(1, 17), (2**n for n in range(2, 12)))
        best = min(
            space.seconds(space.nearest({"rows": r, "depth": d, "unroll": 4})) for r, d in grid
        )
        shares["model"].append(best / space.seconds(search.winner.config))
        shares["no model"].append(best / space.seconds(searched(rows, 32, None).winner.config))
        shares["random"].append(best / min(space.seconds(space.sample(rng)) for _ in range(64)))
    mean = {name: statistics.fmean(found) for name, found in shares.items()}
    assert mean["model"] > max(0.95, mean["no model"], mean["random"])


def test_trials_overrule_a_model_that_is_wrong_or_silent(toy_spaces, trees):
    best = searched(30, 32, trees).winner.speedup
    backwards = searched(30, 48, trees, lambda s, c: {"cycles": -math.log(s.seconds(c)) / 4})
    silent = searched(30, 48, trees, lambda s, c: None)
    assert min(backwards.winner.speedup, silent.winner.speedup) > 0.93 * best
    assert len(silent.model.expected) < 20


def test_configs_that_their_schedule_refuses_are_not_tried(toy_spaces, trees):
    def describe(space, c):
        return {"cycles": math.inf} if c.idle % 2 else space.described(c)

    search = searched(30, 24, trees, describe)
    refused = set(filter(search.model.is_refused, search.model.expected))
    assert len(refused) > 10 and refused.isdisjoint(search.trials)


@pytest.mark.parametrize("text", ["matmul --dt=bf16 100x300:300x200", "eltwise 64x64"])
def test_proposals_are_legal_new_and_start_with_the_default(text):
    problem = parse(text)
    search = Search(problem, Task(problem.key, MACHINE), None)
    configs = search.propose(8) + search.propose(8)
    assert configs[0] == search.spaces[0].default() and len(set(configs)) == len(configs)
    assert all(any(config in space for space in search.spaces) for config in configs)


def test_speedups_from_a_disturbed_spell_do_not_crowd_out_the_finalists(toy_spaces):
    search = searched(20, 24, None)
    for place, (config, trial) in enumerate(search.trials.items()):
        speedup, slowdown = (1.15, 1.4) if place >= 16 else (1.08 if place == 5 else 1, 1)
        search.trials[config] = replace(trial, speedup=speedup, seconds=slowdown / speedup)
    assert search.finalists()[:2] == [search.default, list(search.trials)[5]]


def run_tasks(monkeypatch, weights, trials=None, seconds=None, database=None, roof=None, logs=()):
    """Each trial takes 0.1 s of a simulated clock. Gives the results, and the batches."""
    clock, batches = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(planning, "time", SimpleNamespace(monotonic=lambda: clock.now))
    database = database or MemoryDatabase()
    weights = {parse(text): weight for text, weight in weights.items()}
    priors, budget = PriorRecords(database, logs), Budget.of(trials, seconds)
    tasks = TaskScheduler(weights, MACHINE, Objective(), database, priors, budget, 2, 0)
    while batch := tasks.next_batch():
        batches += [batch] * bool(batch.configs)
        space = Toy(batch.problem, MACHINE)
        for config in batch.configs:
            clock.now += 0.1
            stamp = database._rows("SELECT coalesce(max(measured), 0) + 1 FROM trials")[0][0]
            trial = trial_of(space, config, 1e-3, confirmed=batch.final, measured=stamp)
            tasks.record(batch, trial, roof)
        tasks.finish(batch, 0.1 * len(batch.configs), [*map(space.described, batch.survey)])
    return tasks.results(), batches


def test_time_goes_to_the_heavy_problem_and_is_kept(toy_spaces, monkeypatch):
    weights = {"matmul 20x64:64x64": 1, "matmul 27x64:64x64": 200}
    (light, heavy), batches = run_tasks(monkeypatch, weights, seconds=8)
    assert heavy.trials > 3 * light.trials > 0
    assert 70 <= sum(len(batch.configs) for batch in batches) <= 82
    assert [batch.final for batch in batches[-3:]] == [False, True, True]


def test_a_rerun_resumes_and_a_finished_run_does_nothing(toy_spaces, monkeypatch):
    weights, database = {"matmul 20x64:64x64": 1}, MemoryDatabase()
    [first], _ = run_tasks(monkeypatch, weights, trials=10, database=database)
    assert run_tasks(monkeypatch, weights, trials=10, database=database) == ([first], [])
    [second], batches = run_tasks(monkeypatch, weights, trials=13, database=database)
    assert (first.trials, second.trials, len(batches[0].configs)) == (10, 13, 3)
    assert first.config in batches[-1].configs


@pytest.mark.parametrize("budget", [{"trials": 0}, {"seconds": 0}])
def test_a_budget_of_zero_measures_the_default(toy_spaces, monkeypatch, budget):
    [result], _ = run_tasks(monkeypatch, {"matmul 20x64:64x64": 1}, **budget)
    assert (result.trials, result.speedup) == (1, 1)


def test_with_no_budget_it_stops_at_the_limit_or_when_gains_dry_up(toy_spaces, monkeypatch):
    text = "matmul 20x64:64x64"
    [dried], _ = run_tasks(monkeypatch, {text: 1})
    [limited], _ = run_tasks(monkeypatch, {text: 1}, roof=Roof(parse(text).operations / 1e-3, 0))
    assert limited.trials <= 2 and 32 < dried.trials < 200


def test_logs_guide_the_first_batch_but_are_never_taken_as_results(
    toy_spaces, monkeypatch, tmp_path
):
    weights, earlier = {"matmul 20x64:64x64": 1}, MemoryDatabase()
    [known], _ = run_tasks(monkeypatch, weights, trials=40, database=earlier)
    (tmp_path / "log.jsonl").write_text("\n".join(export_lines(earlier)))
    [result], batches = run_tasks(monkeypatch, weights, trials=3, logs=[tmp_path / "log.jsonl"])
    assert result.trials == 3 and known.config in batches[0].configs
