"""Any steps in a user's plan give a right kernel, or are refused in the author's terms."""

import random
from types import SimpleNamespace

import pytest

import tilewright as tw
from support import assert_right
from tilewright import lang

pytestmark = pytest.mark.usefixtures("own_drivers")


def product(schedule, m=18, n=21, k=11):
    @lang.operator(schedule)
    def product(a, b):
        return lang.reduce((m, n), k, lambda i, j, k: a[i, k] * b[k, j])

    return product((m, k), (k, n))


def stepping(steps, edge=None):
    class Own(lang.Schedule):
        def plan(self, loops, c):
            (m, n), (depth,) = loops.dims, loops.reduced
            (mo, r), (no, j), k = m.split(edge, mo=4, r=1), n.split(no=8, j=1), depth.whole()
            total, result = loops.total(mo, no, k, r, j), loops.result(mo, no, r, j)
            p = loops.plan()
            steps(p, SimpleNamespace(**locals()))
            return p

    return Own


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda p, s: p.parallelize(s.total, [s.mo], 2), "each thread has a total of its own"),
        (lambda p, s: p.parallelize(s.total, [s.k], 2), "k0 is reduced"),
        (lambda p, s: p.parallelize(s.result, [s.no], 2), "has mo outside no"),
        (lambda p, s: p.parallelize(s.result, [s.r], 2), "r is not the first axis"),
        (lambda p, s: p.parallelize(s.result, s.mo, 2), "a list of axes"),
        (lambda p, s: p.parallelize(s.result, [s.mo], 0), "threads must be"),
        (lambda p, s: p.vectorize(s.total, s.r), "vectorize the innermost loop, j"),
        (lambda p, s: p.vectorize(s.result, s.k), "result has no loop k0"),
        (lambda p, s: p.vectorize(s.j, s.result), "takes a stage"),
        (lambda p, s: p.reorder(s.result, s.r, s.mo), "r is a part of mo"),
        (lambda p, s: p.compute_at(s.result, s.total, s.mo), "takes the producer first"),
        (lambda p, s: [p.unroll(s.total, s.r), p.compute_at(s.total, s.result, s.no)], "anew"),
        (lambda p, s: [p.unroll(s.total, s.j), p.vectorize(s.total, s.j)], "cannot also be"),
        (lambda p, s: s.m.split(mo=6, mt=4, r=1), "mt=4 must divide mo=6"),
        (lambda p, s: s.m.split("mx", mo=6, r=1), "no axis 'mx'"),
        (lambda p, s: s.m.split(mo=0, r=1), "a positive integer"),
        (lambda p, s: s.loops.result(s.mo, s.no, s.r, s.j), r"result\(\) once"),
        (lambda p, s: s.c.rows, "no knob named 'rows'"),
    ],
)
def test_a_mistake_is_refused_by_name(steps, reason):
    with pytest.raises(tw.TilewrightError, match=rf"test_written_plans.py:\d+: .*{reason}"):
        tw.compile(product(stepping(steps)), threads=2)


def test_what_would_exhaust_the_stack_or_the_compiler_is_refused():
    with pytest.raises(tw.TilewrightError, match="too many for registers"):
        tw.compile(product(stepping(lambda p, s: p.keep_in_registers(s.total)), 4096, 4096))
    with pytest.raises(tw.TilewrightError, match="4096 copies"):
        tw.compile(product(stepping(lambda p, s: p.unroll(s.total, s.k)), k=4096))


def test_a_knob_must_offer_values():
    class Own(stepping(lambda p, s: None)):
        @lang.knob
        def rows(self, c):
            return []

    with pytest.raises(tw.InputError, match=r"py:\d+: the knob rows must give"):
        tw.compile(product(Own))


def random_schedule(seed):
    class Own(lang.Schedule):
        def plan(self, loops, c):
            rng = random.Random(seed)

            def split(dim):
                units = rng.choice([[1], [4, 1], [16, 1], [6, 3, 1], [8, 8, 1]])
                named = {f"{dim.index.name}_{i}": unit for i, unit in enumerate(units)}
                return dim.split(rng.choice([None, *named]), **named)

            def interleaved(*runs):
                turns = [iter(run) for run in runs]
                order = [turn for turn, run in zip(turns, runs, strict=True) for _ in run]
                return [next(turn) for turn in rng.sample(order, len(order))]

            kept = interleaved(*map(split, loops.dims))
            total = loops.total(*interleaved(kept, split(loops.reduced[0])))
            result, p = loops.result(*kept), loops.plan()

            def stage_and(count):
                stage = rng.choice([total, result])
                return stage, *rng.sample(stage.axes, count)

            steps = [
                lambda: p.reorder(*stage_and(2)),
                lambda: p.compute_at(total, result, rng.choice(kept)),
                lambda: p.reorder(*stage_and(2)),
                lambda: p.keep_in_registers(total),
                lambda: p.parallelize(
                    rng.choice([total, result, result]), kept[: rng.randint(1, 2)], 2
                ),
                lambda: p.unroll(*stage_and(1)),
                lambda: p.vectorize(total, total.axes[-1]),
                lambda: p.vectorize(result, kept[-1]),
                lambda: p.vectorize(*stage_and(1)),
            ]
            chosen = [step for step in steps if rng.random() < 0.35]
            for step in rng.sample(chosen, len(chosen)) if rng.random() < 0.3 else chosen:
                step()
            return p

    return Own


def test_random_steps_are_right_or_refused():
    seeds, refusals = range(16), []
    for seed in seeds:
        try:
            assert_right(product(random_schedule(seed)))
        except tw.UnsupportedError as refusal:
            refusals.append(str(refusal))
    assert 0 < len(refusals) < len(seeds)
    assert not [refusal for refusal in refusals if "TVM" in refusal or "\n" in refusal]
