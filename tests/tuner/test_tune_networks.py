"""Models and graphs are tuned in context, and confirmed as wholes."""

import dataclasses
import pickle
import random

import numpy as np
import pytest

import tilewright as tw
from support.graphs import gated_mlp
from tilewright.deploy import networks
from tilewright.deploy.database import exchange, upkeep
from tilewright.deploy.database.records import IN_CONTEXT, Objective, Records, Task, Trial
from tilewright.deploy.database.writing import Database
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.cpu.sharing import divided
from tilewright.schedules.registry import default_config, spaces_for
from tilewright.targets import host
from tilewright.targets.machine import Machine
from tilewright.tuner.measure.context import copies_for
from tilewright.tuner.network import search
from tilewright.tuner.network.timer import NetworkTimer, Variant

RNG = np.random.default_rng(0)


def two_layers():
    g = tw.Graph("two")
    x, first, second = (
        g.input("x", (12, 40)),
        g.constant("a", (40, 256)),
        g.constant("b", (256, 40)),
    )
    h = g.eltwise("relu", g.binary("add", g.matmul(x, first), g.constant("c", (256,))))
    network = g.partition(y=g.matmul(h, second))
    given = {n: RNG.standard_normal(s.shape, np.float32) / 4 for n, s in network.inputs.items()}
    return network, given, np.maximum(given["x"] @ given["a"] + given["c"], 0) @ given["b"]


def store(db, network, *speedups):
    """Trials of these choices, as if they had been timed together."""
    machine = host.resolve("host", None)
    space = NetworkSpace(network, machine)
    trials = []
    for choices, speedup in speedups:
        kernel = next(iter(network.arranged(choices).kernels))
        config = space.joined({kernel: default_config(kernel, machine)} if choices else {}, choices)
        version = networks.version_of(space, config)
        trials.append(Trial(config, version, seconds=1 / speedup, speedup=speedup, confirmed=True))
    with Database(db) as database:
        database.add(networks.task_of(network, machine), trials)


def test_a_graph_is_tuned_in_context_and_a_rerun_adds_nothing(tmp_path):
    (network, given, y), db = two_layers(), tmp_path / "tuning.db"
    results = tw.tune(network, db, trials=8, progress=False)
    assert [result.trials for result in results] == [8] * len(results)
    match = tw.deploy.query(db, network)
    assert (match.kind, str(match.objective)) == ("exact", "context")
    with Records(db) as records:
        lines = list(exchange.export_lines(records))
        [whole] = [each for each in upkeep.summaries(records) if each.task.is_network]
    assert not whole.stale and whole.best.seconds == match.seconds
    assert whole.best.speedup >= 1 == whole.trials[0].speedup
    np.testing.assert_allclose(tw.compile(network, db)(**given), y, atol=1e-4)

    tw.tune(network, db, trials=8, progress=False)
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    with Records(db) as records, Database(tmp_path / "copy.db") as copy:
        assert list(exchange.export_lines(records)) == lines
        exchange.import_file(copy, tmp_path / "log.jsonl")
    assert tw.deploy.query(tmp_path / "copy.db", network) == match


def test_the_choices_that_won_are_what_is_queried_compiled_and_exported(tmp_path):
    (network, given, y), db = two_layers(), tmp_path / "tuning.db"
    choices = {"fuse_0": 0, "layout_0": "padded"}
    store(db, network, ({}, 1), (choices, 1.2))
    assert choices.items() <= tw.deploy.query(db, network).config.items()
    [exported] = tw.export(network, tmp_path / "bundle", db=db)
    assert choices.items() <= exported.config.items()
    for kernel in (tw.compile(network, db), tw.deploy.load(tmp_path / "bundle").kernel(network)):
        np.testing.assert_allclose(kernel(**given), y, atol=1e-4)
    [profile] = tw.profile(network, given, db=db, rounds=1)
    assert {each.problem for each in profile} == set(network.arranged(choices).kernels)
    assert len(profile) == 3


def test_a_network_stays_untuned_if_that_was_faster(tmp_path):
    (network, *_), db = two_layers(), tmp_path / "tuning.db"
    store(db, network, ({}, 1), ({"fuse_0": 0}, 0.9))
    assert dict(tw.deploy.query(db, network).config) == {"schedule": "network"}


def test_a_record_is_for_its_own_steps_schedules_and_objective(tmp_path, monkeypatch):
    (network, *_), db = two_layers(), tmp_path / "tuning.db"
    store(db, network, ({"fuse_0": 0}, 1.2))
    namesake = dataclasses.replace(gated_mlp()[0], label="two")
    assert tw.deploy.query(db, namesake).kind == "none"
    assert tw.deploy.query(db, network, objective="warm").kind == "none"
    assert tw.deploy.query(db, pickle.loads(pickle.dumps(network))).kind == "none"
    with monkeypatch.context() as patch:
        patch.setattr(GemmSpace, "version", 99)
        assert tw.deploy.query(db, network).kind == "none"

    machine, kernel = host.resolve("host", None), next(iter(network.kernels))
    space = spaces_for(kernel, machine)[0]
    later = Trial(space.default(), space.version, seconds=1, speedup=1, measured=5)
    with Database(db) as database:
        database.add(Task(kernel.key, machine, Objective(cold_cache=True)), [later])
    assert str(tw.deploy.query(db, network).objective) == "cold"
    assert tw.deploy.query(db, network, objective="context").objective == IN_CONTEXT


def test_every_choice_of_a_convolution_gives_the_same_result():
    g = tw.Graph("block")
    x = g.input("x", (1, 16, 6, 6), tag="axb")
    h = g.conv(x, g.constant("a", (16, 16, 3, 3)), padding=1)
    h = g.eltwise("relu", g.binary("add", h, x))
    network = g.partition(y=g.conv(h, g.constant("b", (16, 16, 1, 1))))
    given = {n: RNG.standard_normal(s.shape, np.float32) / 4 for n, s in network.inputs.items()}
    assert network.knobs["fuse_0"] == (2, 1, 0)
    wanted = tw.compile(network)(**given)
    for choices in ({"fuse_0": 1, "layout_0": "transposed"}, {"layout_1": "transposed"}):
        other = network.arranged(choices)
        assert other.steps != network.steps and other.outputs == network.outputs
        np.testing.assert_allclose(tw.compile(other)(**given), wanted, atol=1e-4)


class Clock:
    """Stands for the workers: `seconds` gives a step's time, from it and the one before."""

    def __init__(self, network, seconds):
        self.network, self.machine, self.seconds = network, host.resolve("host", 2), seconds
        self.wrong = set()

    steps = NetworkTimer.steps

    def default(self, kernel):
        return default_config(kernel, self.machine)

    def build(self, pairs):
        return dict(pairs)

    def passes(self, kernel, config):
        return config not in self.wrong

    def replay(self, *variants):
        found = []
        for v in variants:
            steps = [(k, v.kernels.get(k) or self.default(k)) for k in self.steps(v)]
            found.append(np.array([[*map(self.seconds, steps, [None, *steps])]] * 5))
        return found


def test_a_layout_is_taken_for_what_the_next_kernel_gains():
    def seconds(step, _):
        src, dst = next(iter(step[0].inputs.values())), step[0].outputs["dst"]
        return 1 + 0.1 * (dst.span > np.prod(dst.shape)) - 0.5 * (src.span > np.prod(src.shape))

    clock = Clock(two_layers()[0], seconds)
    assert search.arrange(clock, Variant({}, {}), lambda: True).choices == {"layout_0": "padded"}


@pytest.mark.parametrize("is_right", [True, False])
def test_kernels_divide_alike_where_a_thread_then_reads_what_it_wrote(is_right):
    g = tw.Graph()
    h = g.matmul(g.input("x", (48, 1024)), g.constant("a", (1024, 2048)))
    network = g.partition(y=g.matmul(h, g.constant("b", (2048, 1024))))

    def by_rows(step):
        return step and step[1].n_block >= step[0].dst.shape[1]

    clock = Clock(network, lambda step, before: 1 - 0.3 * bool(by_rows(step) and by_rows(before)))
    assert not any(by_rows((k, clock.default(k))) for k in network.kernels)
    for kernel in () if is_right else network.kernels:
        clock.wrong.add(
            divided(spaces_for(kernel, clock.machine)[0], clock.default(kernel), "rows")
        )
    turns = iter(range(3))
    best = search.refine(clock, Variant({}, {}), {}, lambda: next(turns, None) is not None, None)
    assert [bool(by_rows(step)) for step in best.kernels.items()] == [is_right] * 2


def test_refining_finds_what_each_kernel_gains_in_place():
    g = tw.Graph()
    x = g.input("x", (48, 512))
    for i, shape in enumerate([(512, 640), (640, 768), (768, 896)]):
        x = g.matmul(x, g.constant(f"w{i}", shape))

    def seconds(step, before):  # The second change slows the next kernel by more than it gains.
        return 1 - 0.2 * (step[1].prefetch == 2048) + harm(before, 0.3) - harm(step, 0.1)

    def harm(step, amount):
        return amount * bool(step and step[1].fetch_dst == 1)

    clock, turns = Clock(g.partition(y=x), seconds), iter(range(120))
    best = search.refine(clock, Variant({}, {}), {}, lambda: next(turns, -1) >= 0, random.Random(0))
    assert [c.prefetch for c in best.kernels.values()] == [2048] * 3
    assert 1 not in [c.fetch_dst for c in best.kernels.values()][:2]


def test_weights_are_as_cold_as_the_footprint_makes_them():
    machine = Machine("any", host.best_target(), 2, l2=1 << 20, l3=32 << 20)
    found = [copies_for(machine, size, 1 << 19) for size in (1 << 20, 10 << 20, 100 << 20, None)]
    assert found == [1, 12, 0, 0]
