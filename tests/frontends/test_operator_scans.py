"""Scans and folds in users' operators, on the schedule for lines and in plain passes."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from support.kernels import machine_or_skip
from tilewright import lang
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config
from tilewright.targets import host

pytestmark = pytest.mark.usefixtures("own_drivers")

TARGETS = ["host", pytest.param("cuda", marks=pytest.mark.gpu)]
LANES = ["along", "across"]
RNG = np.random.default_rng(0)
X = RNG.standard_normal((19, 150), np.float32)


def problem_of(function, schedule=None, **arrays):
    shapes, types = zip(*((a.shape, a.dtype) for a in arrays.values()), strict=True)
    return lang.operator(schedule)(function)(*shapes, dtype=types)


def run(function, target="host", lanes=None, schedule=None, **arrays):
    config = {"lanes": lanes} if lanes else None
    return tw.compile(problem_of(function, schedule, **arrays), target=target, config=config)(
        **arrays
    )


def stepped(first, step, x):
    """Along the last axis, in float64."""
    values = [first]
    for column in x.astype("f8").T:
        values.append(step(values[-1], column))
    return np.stack(values[1:], -1)


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5)


def running(x):
    shape = lang.shape(x)
    total = lang.scan(shape, -1, 0, lambda p, i, j: p + x[i, j])
    return {
        "total": total,
        "peak": lang.scan(shape, 1, -np.inf, lambda p, i, j: lang.maximum(p, total[i, j])),
        "mean": lang.scan(shape, 1, lambda i: x[i, 0], lambda p, i, j: x[i, j] - p * 0.75 / 2),
        "count": lang.scan(shape, 1, 0, lambda p, i, j: p + (x[i, j] > 0)),
        "last": lang.compute(shape[:1], lambda i: total[i, shape[1] - 1]),
    }


def assert_running(got, x):
    close(got.total, total := x.astype("f8").cumsum(1))
    close(got.peak, np.maximum.accumulate(total, 1))
    close(got.mean, stepped(x[:, 0], lambda p, x: x - p * 0.375, x))
    np.testing.assert_array_equal(got.count, (x > 0).cumsum(1, "i4"), strict=True)
    close(got.last, total[:, -1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("lanes", LANES)
def test_associative_steps(target, lanes):
    assert_running(run(running, target, lanes, x=X), X)


def decayed_and_gated(x):
    sums = lang.scan(lang.shape(x), 1, 1, lambda p, i, j: p * 0.9375 + x[i, j])
    return lang.compute(lang.shape(x), lambda i, j: sums[i, j] * x[i, j])


@pytest.mark.parametrize(("length", "launches"), [(1_000_000, 3), (1_000_003, 4)])
def test_many_blocks_share_a_long_scan_and_write_the_output_if_chunks_divide_it(length, launches):
    problem = lang.operator()(decayed_and_gated)((1, length))
    machine = host.resolve("cuda", runnable=False)
    grids = compiler.schedule(problem, machine, default_config(problem, machine)).run
    assert len(grids) == launches
    assert grids[0].blocks * grids[0].threads > 100_000


@pytest.mark.parametrize("target", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("length", [20_000, 20_011])
def test_a_long_scan_in_chunks(target, length):
    machine_or_skip(target)
    x = RNG.standard_normal((1, length), np.float32)
    wanted = stepped(np.ones(1), lambda p, x: p * 0.9375 + x, x) * x
    close(run(decayed_and_gated, target, x=x), wanted)


@pytest.mark.parametrize("target", TARGETS)
def test_scans_at_every_size_of_a_range(target):
    problem = lang.operator()(running)((3, tw.Size("n", 1, 3000)))
    kernel = tw.compile(problem.near({"n": 1500}), target=target)
    for n in 1, 15, 16, 17, 1029:
        assert_running(kernel(x=(x := RNG.standard_normal((3, n), np.float32))), x)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("schedule", [None, "elementwise"])
def test_any_step_of_several_values_read_in_any_order(target, schedule):
    def oscillator(x):
        def step(p, i, j):
            return lang.tanh(p[0] - p[1] + x[i, 149 - j]), p[0] * 0.5

        a, b = lang.scan((19, 150), 1, (0.25, 0), step)
        return lang.compute(
            (19, 150), lambda i, j: a[i, 149 - j] + lang.where(j > 0, b[i, j - 1], 0)
        )

    a, b = stepped(
        np.outer([0.25, 0], np.ones(19)),
        lambda p, x: np.stack([np.tanh(p[0] - p[1] + x), p[0] / 2]),
        X[:, ::-1],
    )
    close(
        run(oscillator, target, None, schedule, x=X),
        a[:, ::-1] + np.pad(b, [(0, 0), (1, 0)])[:, :-1],
    )


def test_a_state_that_is_summed_over_is_never_stored():
    def selective(u, a, c):
        h = lang.scan((50, 40, 4), 0, 0, lambda p, t, d, n: p * a[d, n] + u[t, d])
        y = lang.reduce((50, 40), 4, lambda t, d, n: h[t, d, n] * c[t, n])
        return {"y": y, "state": lang.compute((40, 4), lambda d, n: h[49, d, n])}

    problem, machine = lang.operator()(selective)((50, 40), (40, 4), (50, 4)), host.resolve()
    program = compiler.schedule(problem, machine, default_config(problem, machine))
    assert not any(program.memory.used.values())
    assert lang.loop_nest(problem).count("in range(50)") == 1


AWKWARD = np.array(
    [
        [1, 3, 3, 2, 3, -1, 0, 0, -1],
        [0, np.nan, np.inf, 5, -np.nan, -np.inf, 1, 1, 1],
        [-np.inf] * 9,
        [-0.0, 0, -0.0, -1, -2, -2, 0, -1e-45, -2],
    ],
    "f4",
).repeat(5, 1)[:, RNG.permutation(45)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("lanes", LANES)
def test_ties_and_nan_in_rankings(target, lanes):
    def ranks(x):
        values, indices = lang.top_k((4,), 45, lambda i, j: x[i, j], 3)
        ends = (f((4,), 45, lambda i, j: x[i, j]) for f in (lang.argmax, lang.argmin))
        return dict(
            zip(("values", "indices", "most", "fewest"), (values, indices, *ends), strict=True)
        )

    got = run(ranks, target, lanes, x=AWKWARD)
    order = np.lexsort([-AWKWARD, ~np.isnan(AWKWARD)])[:, :3]
    np.testing.assert_array_equal(got.indices, order)
    np.testing.assert_array_equal(got.values, np.take_along_axis(AWKWARD, order, 1))
    np.testing.assert_array_equal([got.most, got.fewest], [AWKWARD.argmax(1), AWKWARD.argmin(1)])


@pytest.mark.parametrize("target", TARGETS)
def test_a_router_keeps_its_product_on_the_contraction_schedule(target):
    def router(x, w):
        scores = lang.reduce((19, 24), 150, lambda i, e, k: x[i, k] * w[k, e])
        return lang.top_k((19,), 24, lambda i, e: scores[i, e], 2)[1]

    w = RNG.standard_normal((150, 24), np.float32)
    assert problem_of(router, x=X, w=w).like.driver == "matmul"
    np.testing.assert_array_equal(run(router, target, x=X, w=w), np.argsort(-X @ w)[:, :2])


def test_near_ties_do_not_fail_the_check():
    def nearly(x):
        return lang.argmax(
            (19,),
            2,
            lambda i, k: lang.where(
                k == 0,
                lang.exp(x[i, 0]),
                1 / lang.exp(-x[i, 0]) * (1 + x[i, 1] * (i % 2)) + x[i, 2] * 1e-7,
            ),
        )

    assert run(nearly, x=X).shape == (19,)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("lanes", LANES)
def test_welford_loses_nothing_to_a_large_mean(target, lanes):
    def moments(x):
        return dict(zip("mv", lang.welford((19,), 150, lambda i, k: x[i, k]), strict=True))

    mean, variance = run(moments, target, lanes, x=(x := X + 1000))
    close(mean, x.astype("f8").mean(1))
    np.testing.assert_allclose(variance, x.astype("f8").var(1), rtol=2e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_rows_with_several_outputs_and_a_mean_over_all(target):
    def both_softmaxes(x):
        def merged(a, b):
            peak = lang.maximum(a[0], b[0])
            return peak, a[1] * lang.exp(a[0] - peak) + b[1] * lang.exp(b[0] - peak)

        peak, total = lang.fold((19,), 150, (-3e38, 0.0), lambda i, k: (x[i, k], 1), merged)
        logs = lang.compute((19, 150), lambda i, j: x[i, j] - peak[i] - lang.log(total[i]))
        return {
            "logs": logs,
            "odds": lang.compute((19, 150), lambda i, j: lang.cast(lang.exp(logs[i, j]), "f32")),
            "loss": lang.reduce((1,), 19, lambda _, i: lang.cast(logs[i, i] / -19, "f32")),
        }

    x = X.astype(ml_dtypes.bfloat16)
    got, wide = run(both_softmaxes, target, None, "rows", x=x), x.astype("f8")
    logs = wide - np.log(np.exp(wide).sum(1, keepdims=True))
    np.testing.assert_allclose(got.logs.astype("f8"), logs, rtol=2**-8)
    close(got.odds, np.exp(logs))
    close(got.loss, -logs.diagonal().mean())


@pytest.mark.parametrize("target", TARGETS)
def test_ragged_bags_never_read_past_their_ids(target):
    def bags(table, ids, ends):
        def term(b, j, k):
            at = ends[b] + k
            return lang.where(at < ends[b + 1], lang.take(table, lang.take(ids, at), j), 0)

        return lang.reduce((3, 150), 4, term)

    ids, ends = np.array([5, 18, 0, 99, 2, 2]), np.array([0, 4, 4, 6], "i4")
    wanted = [X[ids[a:b].clip(0, 18)].sum(0) for a, b in [(0, 4), (4, 4), (4, 6)]]
    assert "lines" in lang.loop_nest(problem_of(bags, table=X, ids=ids, ends=ends))
    close(run(bags, target, table=X, ids=ids, ends=ends), wanted)


def ahead(x):
    s = lang.scan((19, 150), 1, 0, lambda p, i, j: x[i, j] + s[i, j + 1])
    return s


def scanning(step, first=0, axis=1):
    return lambda x: lang.scan((19, 150), axis, first, lambda p, i, j: step(x, p, i, j))


def folding(first, combine):
    return lambda x: lang.fold(
        (19,), 150, first, lambda i, k: (x[i, k], k), lambda a, b: combine(x, a, b)
    )[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (ahead, "reads s before that is defined; a scan cannot read ahead"),
        (scanning(lambda x, p, i, j: p[i, j + 1]), "cannot read ahead"),
        (scanning(lambda x, p, i, j: lang.reduce((1,), 2, lambda _, k: p)[0]), "state of a scan"),
        (scanning(lambda x, p, i, j: p + x[i, j + 1]), "may read past"),
        (scanning(lambda x, p, i, j: p, axis=2), "no axis 2"),
        (scanning(lambda x, p, i, j: p, first=lambda i, j: 0), "but the axis"),
        (scanning(lambda x, p, i, j: p[0], first=(0, 0)), "gives 1 values, and `first` has 2"),
        (folding((0, 0), lambda x, a, b: (a[0] + x[0, 0], b[1])), "only its two tuples"),
        (folding((0, 0), lambda x, a, b: (a[0], b[0])), "start that value at 0.0"),
        (lambda x: lang.top_k((19,), 150, lambda i, j: x[i, j], 65)[0], "from 1 to 64"),
    ],
)
def test_a_mistake_is_refused_in_the_authors_terms(function, reason):
    def mistaken(x):
        return function(x)

    with pytest.raises(tw.InputError, match=rf"scans.py:\d+: .*{reason}"):
        problem_of(mistaken, x=X)


def test_steps_for_plain_reductions_refuse_a_scan():
    class Plain(lang.Schedule):
        def plan(self, loops, c):
            loops.compute("sums")

    def cumulative(x):
        return lang.scan((19, 1), 0, 0, lambda p, i, j: p + x[i, j], "sums")

    with pytest.raises(tw.UnsupportedError, match="no sum"):
        run(cumulative, schedule=Plain, x=X)
    with pytest.raises(tw.UnsupportedError, match="rows schedule does not apply"):
        run(cumulative, schedule="rows", x=X[:, :1])
