"""Users' schedules of several stages: inferred bounds, sliding windows and their own intrinsics."""

import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import tilewright as tw
from support import assert_right
from tilewright import lang

pytestmark = pytest.mark.usefixtures("own_drivers")

H, W = 23, 37


def clamped(i, size):
    return lang.minimum(lang.maximum(i, 0), size - 1)


READS = {
    "own": lambda t, y, x: t[y, x],
    "stencil": lambda t, y, x: t[y, x] + t[clamped(y - 1, H), x] * t[clamped(y + 1, H), x],
    "padded": lambda t, y, x: t[y, x] + lang.where((y > 1) & (x < W - 1), t[y - 2, x + 1], 0.0),
    "upsampled": lambda t, y, x: t[y // 2, x // 3] - t[y // 2 + 1, x // 3],
    "strided": lambda t, y, x: t[clamped(2 * y, H), x] + t[clamped(2 * y + 3, H), x],
    "flipped": lambda t, y, x: t[H - 1 - y, W - 1 - x],
    "wrapped": lambda t, y, x: t[(y + 5) % H, x] + t[y, (x + 1) % W],
}


def pipeline(steps, inner="stencil", outer="stencil", diamond=False):
    """src -> first -> second, a sum -> dst."""

    class Own(lang.Schedule):
        def plan(self, loops, c):
            return steps(loops)

    @lang.operator(Own)
    def pipeline(src):
        first = lang.compute((H, W), lambda y, x: READS["padded"](src, y, x), "first")
        second = lang.reduce(
            (H, W), 3, lambda y, x, k: READS[inner](first, y, x) * src[k, x], name="second"
        )
        return lang.compute(
            (H, W), lambda y, x: READS[outer](second, y, x) + (first[y, x] if diamond else 0.0)
        )

    return pipeline((H, W))


def placed(steps):
    def plan(loops):
        (yo, y), (xo, x) = (
            d.split(**{f"{n}o": 8, n: 1}) for d, n in zip(loops.dims, "yx", strict=True)
        )
        first, second = loops.compute("first"), loops.compute("second")
        result, p = loops.result(xo, yo, y, x), loops.plan()
        steps(p, SimpleNamespace(**locals()))
        return p

    return plan


def test_a_stencil_holds_only_what_a_tile_reads():
    def steps(p, s):
        p.compute_at(s.second, s.result, s.yo)
        p.compute_at(s.first, s.result, s.yo)
        p.parallelize(s.result, [s.xo, s.yo], 2)

    problem = pipeline(placed(steps))
    nest = lang.loop_nest(problem)
    assert "second holds 10 x 8\n" in nest
    assert "first holds 12 x 8\n" in nest
    assert_right(problem, threads=2)


def test_a_stage_that_slides_computes_one_row_a_step():
    def steps(p, s):
        for stage in (s.first, s.second):
            p.compute_at(stage, s.result, s.y)
            p.store_at(stage, s.result, s.xo)

    problem = pipeline(placed(steps))
    nest = lang.loop_nest(problem)
    assert "second holds 4 x 8, and slides" in nest
    assert "first holds 8 x 8, and slides" in nest
    assert "for second_i0" not in nest
    assert_right(problem)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (
            lambda p, s: p.compute_at(s.first, s.result, s.y),
            "second reads first outside the loop y",
        ),
        (lambda p, s: p.store_at(s.second, s.result, s.yo), "needs a compute_at"),
        (lambda p, s: p.store_at(s.result, s.result, s.yo), "result does not slide"),
        (lambda p, s: p.keep_in_registers(s.first), "first has inferred bounds"),
        (lambda p, s: s.loops.compute("third"), "no tensor 'third'; use src, first"),
        (lambda p, s: s.loops.cache_read("first"), "first is no input"),
        (lambda p, s: s.loops.compute("dst"), "dst is stored already"),
        (
            lambda p, s: [
                p.compute_at(s.second, s.result, s.yo),
                p.store_at(s.second, s.result, s.y),
            ],
            "takes a loop around yo",
        ),
        (
            lambda p, s: [
                p.compute_at(s.second, s.result, s.y),
                p.store_at(s.second, s.result),
                p.parallelize(s.result, [s.xo], 2),
            ],
            "threads cannot share second",
        ),
    ],
)
def test_a_mistake_is_refused_by_name(steps, reason):
    with pytest.raises(tw.TilewrightError, match=rf"test_written_stages.py:\d+: .*{reason}"):
        tw.compile(pipeline(placed(steps)), threads=2)


def random_steps(seed, tiled):
    def plan(loops):
        rng, stages = random.Random(seed), []

        def axes_of(name):
            runs = []
            for dim in (*loops.dims_of(name), *loops.reduced_of(name)):
                units = rng.choice([[1], [4, 1], [16, 1], [6, 3, 1], [8, 2, 1]])
                named = {f"{dim.index.name}_{i}": unit for i, unit in enumerate(units)}
                runs.append(list(dim.split(rng.choice([None, None, *named]), **named)))
            turns = [run for run in runs for _ in run]
            return [run.pop(0) for run in rng.sample(turns, len(turns))]

        for name in ("src", "first"):
            if rng.random() < 0.6:
                stages.append(loops.compute(name, *axes_of(name)))
        if stages and rng.random() < 0.2:
            loops.plan().parallelize(stages[-1], stages[-1].axes[:1], 2)
            stages.clear()
        kept = axes_of("dst")
        summed = [*kept[:-1], loops.reduced[0].whole(), kept[-1]] if tiled else axes_of("second")
        stages += [loops.compute("second", *summed), loops.compute("dst", *kept)]
        p, result = loops.plan(), stages[-1]
        around = [(result, axis) for axis in result.axes[: rng.randint(1, len(result.axes))]]
        if shared := rng.random() < 0.4:
            p.parallelize(result, result.axes[:1], 2)
        for stage in reversed(stages[:-1]):
            p.compute_at(stage, *around[-1])
            if rng.random() < 0.6 and not (tiled and stage is stages[-2]):
                p.store_at(stage, *rng.choice(around if shared else [(result,), *around]))
            inside = [*around, *((stage, axis) for axis in stage.axes)]
            around = inside[: max(1, len(around) + rng.randint(-1, 2))]
        for stage in stages:
            if rng.random() < 0.1:
                p.reorder(stage, *rng.sample(stage.axes, 2))
            if rng.random() < 0.2:
                p.unroll(stage, stage.axes[-2])
            if rng.random() < 0.5:
                p.vectorize(stage, stage.axes[-1])
        return p

    return plan


def test_random_steps_are_right_or_refused():
    seeds, refusals = range(12), []
    for seed in seeds:
        rng = random.Random(f"reads {seed}")
        reads = *rng.choices(list(READS), k=2), rng.random() < 0.3
        try:
            assert_right(pipeline(random_steps(seed, reads[1] == "own"), *reads), threads=2)
        except tw.UnsupportedError as refusal:
            refusals.append(str(refusal))
    assert 0 < len(refusals) < len(seeds) * 0.75
    assert not [refusal for refusal in refusals if "TVM" in refusal or "\n" in refusal]


def normalized(steps):
    class Own(lang.Schedule):
        def plan(self, loops, c):
            return steps(loops)

    @lang.operator(Own)
    def normalized(src):
        peak = lang.reduce((H,), W, lambda i, k: src[i, k], "max", "peak")
        powers = lang.compute((H, W), lambda i, j: lang.exp(src[i, j] - peak[i]), "powers")
        total = lang.reduce((H,), W, lambda i, k: powers[i, k], name="total")
        return {
            "dst": lang.compute((H, W), lambda i, j: powers[i, j] / total[i]),
            "logs": lang.compute((H, W), lambda i, j: src[i, j] - peak[i] - lang.log(total[i])),
            "lse": lang.compute((H,), lambda i: peak[i] + lang.log(total[i])),
        }

    return normalized((H, W))


def test_reductions_serve_several_outputs_in_later_regions():
    def steps(loops):
        for name in ("peak", "total", "dst", "logs", "lse"):
            stage, p = loops.compute(name), loops.plan()
            p.parallelize(stage, stage.axes[:1], 2)
        return p

    assert_right(normalized(steps), threads=2)


def test_reductions_share_the_loops_of_their_reader():
    def steps(loops):
        for output in ("dst", "logs", "lse"):
            rows, *columns = loops.dims_of(output)
            block, row = rows.split("block", block=4, row=1)
            sums = [
                loops.compute(n, block, loops.reduced_of(n)[0].whole(), row)
                for n in ("peak", "total")
            ]
            result = loops.compute(output, block, row, *(dim.whole() for dim in columns))
            p = loops.plan()
            for stage in reversed(sums):
                p.compute_at(stage, result, block)
                p.keep_in_registers(stage)
                p.unroll(stage, row)
        return p

    assert_right(normalized(steps))


def test_an_output_that_is_left_out_is_refused():
    def steps(loops):
        for name in ("peak", "total", "dst", "logs"):
            loops.compute(name)
        return loops.plan()

    with pytest.raises(tw.UnsupportedError, match="nothing stores lse"):
        tw.compile(normalized(steps))


def test_outputs_of_one_shape_share_a_stage():
    class Own(lang.Schedule):
        def plan(self, loops, c):
            i, k = loops.dims[0].whole(), loops.reduced[0].whole()
            total, result, p = loops.total(k, i), loops.result(i), loops.plan()
            p.vectorize(total, i)
            p.vectorize(result, i)
            return p

    @lang.operator(Own)
    def sums(src):
        total = lang.reduce((W,), H, lambda i, k: src[k, i])
        return {"total": total, "mean": lang.compute((W,), lambda i: total[i] / H)}

    assert_right(sums((H, W)))


def tensorized(n, scope="global", factor=1):
    def lowering(c, a, b):
        sums, products = lang.vector(c[0], 8), lang.splat(a[0], 8) * lang.vector(b[0], 8)
        return lang.store(sums, lang.llvm("fma", products, lang.splat(lang.real(factor), 8), sums))

    axpy = lang.TensorIntrinsic(
        "axpy",
        [lang.BufferSpec((n,), "float32", s) for n, s in ((8, "local"), (1, scope), (8, scope))],
        {"lane": 8},
        lambda c, a, b, lane: lang.store(c[lane], c[lane] + a[0] * b[lane]),
        lowering,
    )

    class Own(lang.Schedule):
        def plan(self, loops, c):
            (rows, columns), k = loops.dims, loops.reduced[0].whole()
            (mo, r), (no, j) = rows.split("mo", mo=4, r=1), columns.split(no=8, j=1)
            a, b = loops.cache_read("a"), loops.cache_read("b")
            total, result = loops.total(no, mo, k, r, j), loops.result(no, mo, r, j)
            p = loops.plan()
            p.compute_at(total, result, mo)
            p.compute_at(a, result, mo)
            p.compute_at(b, result, no)
            p.keep_in_registers(total)
            p.unroll(total, r)
            p.tensorize(total, axpy)
            return p

    @lang.operator(Own)
    def product(a, b):
        return lang.reduce((H, n), W, lambda i, j, k: a[i, k] * b[k, j])

    return product((H, W), (W, n))


def test_a_users_own_intrinsic_is_run_and_an_edit_to_it_is_seen():
    assert "total += axpy(...)" in lang.loop_nest(tensorized(24))
    assert_right(tensorized(24))
    with pytest.raises(tw.TilewrightError, match="dst"):
        assert_right(tensorized(24, factor=2))


@pytest.mark.parametrize(
    ("n", "scope", "reason"), [(21, "global", "partial tile"), (24, "local", "cannot use axpy")]
)
def test_an_intrinsic_that_does_not_fit_is_refused(n, scope, reason):
    with pytest.raises(tw.UnsupportedError, match=reason):
        tw.compile(tensorized(n, scope))


def test_the_examples_are_right_on_awkward_shapes(monkeypatch):
    monkeypatch.syspath_prepend(examples := Path(__file__).parents[2] / "examples")
    blur, tutorial = (runpy.run_path(examples / f"{name}.py") for name in ("blur", "tutorial"))
    for name in ("inlined_blur", "sliding_blur"):
        assert_right(blur[name]((69, W)), threads=2)
    for name in ("Plain", "Vectorized", "RegisterTile", "Blocked", "Packed", "Tensorized"):
        assert_right(tutorial["product"](tutorial[name], W, ("f32", "f32")))
