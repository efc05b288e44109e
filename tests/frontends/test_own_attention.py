"""`lang.attention` with an author's functions, against NumPy, on the fused schedules."""

import random

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from support.emulation import emulated
from support.kernels import machine_or_skip
from tilewright import lang
from tilewright.problems.errors import InputError
from tilewright.schedules import compiler
from tilewright.schedules.registry import spaces_for
from tilewright.targets import host
from tilewright.tuner.check.case import Case
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.measure.device import device_for

pytestmark = pytest.mark.usefixtures("own_drivers")

# Each function takes `m`, which is `lang` or NumPy, the tensors by name, and the positions.
SCORES = {
    "plain": None,
    "cap": lambda m, t, s, b, h, i, j: 3 * m.tanh(s / 3),
    "alibi": lambda m, t, s, b, h, i, j: s - t["slopes"][h] * m.absolute(i - j),
    "linear": lambda m, t, s, b, h, i, j: s - (i - j) * t["slopes"][h] / 2,
    "cap and linear": lambda m, t, s, b, h, i, j: t["slopes"][h] * j + 8 * m.tanh(s / 8),
    "cap and bias": lambda m, t, s, b, h, i, j: m.tanh(s) * 2 + t["slopes"][(i + j) % 2],
}
MASKS = {
    "none": None,
    "causal": lambda m, t, b, h, i, j: i > j,
    "window": lambda m, t, b, h, i, j: (j <= i) & (i - j < 70),
    "band": lambda m, t, b, h, i, j: m.absolute(i - j) <= 20 + 30 * h,
    "sinks": lambda m, t, b, h, i, j: (j < 3) | (i // 48 == j // 48),
    "dilated": lambda m, t, b, h, i, j: ((i - j) % 150 < 40) & ~(i % 50 == 7),
    "bounds": lambda m, t, b, h, i, j: (
        ~(j >= i + 9) & ((j + 37 > i) | (5 * h >= j) | (j % 16 == 0))
    ),
    "documents": lambda m, t, b, h, i, j: t["askers"][b, i] == t["keys"][b, j],
    "lengths": lambda m, t, b, h, i, j: (j < t["keys"][b, 0] * 40) & (t["askers"][b, i] != 1),
    "table": lambda m, t, b, h, i, j: t["table"][i, j] != 0,
    "blocks": lambda m, t, b, h, i, j: t["table"][i // 64 * 50, j // 128 * 100] != 0,
}


def operator_of(score, mask):
    f, g = SCORES[score], MASKS[mask]

    @lang.operator()
    def attend(q, k, v, slopes, askers, keys, table):
        t = {"slopes": slopes, "askers": askers, "keys": keys, "table": table}
        scored = f and (lambda *at: f(lang, t, *at))
        return lang.attention(q, k, v, scored, g and (lambda *at: g(lang, t, *at)))

    return attend


def shapes_of(batch, heads, sets, queries, keys, size):
    cache = batch, sets, keys, size
    own = (max(heads, 2),), (batch, queries), (batch, keys), (queries, keys)
    return (batch, heads, queries, size), cache, cache, *own


def problem_of(score, mask, sizes, type="f32", ids="s32"):
    types = [type] * 3 + ["f32", ids, ids, "bool"]
    return operator_of(score, mask)(*shapes_of(*sizes), dtype=types)


def inputs_of(sizes, type="f32", ids=np.int32):
    """The first sample's documents are in order, and the others' are not."""
    rng, shapes = np.random.default_rng(0), shapes_of(*sizes)
    stored = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}[type]
    t = {n: rng.standard_normal(s).astype(stored) for n, s in zip("qkv", shapes, strict=False)}
    t["slopes"] = rng.uniform(0, 0.2, shapes[3]).astype(np.float32)
    for name, shape in (("askers", shapes[4]), ("keys", shapes[5])):
        t[name] = np.sort(rng.integers(0, 4, shape), axis=1).astype(ids)
        t[name][1:, ::37] = rng.integers(-2, 9, t[name][1:, ::37].shape)
    i, j = np.indices(shapes[6])
    t["table"] = ((i // 40 + j // 140) % 3 + (rng.random(i.shape) < 0.5) > 1).astype(np.uint8)
    return t


def expected(score, mask, t):
    q, k, v = (t[name].astype(np.float64) for name in "qkv")
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    logits = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])
    at = np.indices(logits.shape, sparse=True)
    logits = SCORES[score](np, t, logits, *at) if SCORES[score] else logits
    powers = np.exp(logits) * (MASKS[mask](np, t, *at) if MASKS[mask] else 1)
    return powers @ v / np.maximum(powers.sum(3, keepdims=True), 1e-300)


def run(problem, machine, config, t, sizes=None):
    """On buffers that end at an unmapped page, and past the product's own check."""
    device, case = device_for(machine), Case(problem, 0, guarded=True, inputs=t, sizes=sizes or {})
    with emulated(machine.target.name):
        case.check(device.load(device.link(compiler.build(problem, machine, config)), case).run)
    return case.outputs()["dst"].astype(np.float64)


def assert_right(score, mask, sizes, type="f32", target="host", ids="s32", drawn=0, **knobs):
    problem, t = problem_of(score, mask, sizes, type, ids), inputs_of(sizes, type, f"int{ids[1:]}")
    with emulated(target):
        machine = machine_or_skip(target, None if target == "cuda" else 2)
    spaces = {space.name: space for space in spaces_for(problem, machine)}
    space = spaces[knobs.pop("schedule", "attention")]
    configs = [space.sample(random.Random(n)) for n in range(drawn)]
    for config in configs or [space.nearest({**space.default(), **knobs})]:
        tolerance = {"f32": 2e-5, "bf16": 2e-2, "f16": 3e-3}[type]
        got, wanted = run(problem, machine, config, t), expected(score, mask, t)
        np.testing.assert_allclose(got, wanted, atol=tolerance, err_msg=str(config))
        assert not got[~wanted.any(axis=3)].any()


RAGGED, DECODE = (2, 4, 2, 203, 331, 32), (2, 4, 1, 1, 700, 32)
VARIANTS = [
    ("cap", "causal"),
    ("alibi", "window"),
    ("plain", "band"),
    ("cap and bias", "sinks"),
    ("linear", "dilated"),
    ("cap", "documents"),
    ("cap and linear", "lengths"),
    ("linear", "blocks"),
    ("plain", "table"),
    ("linear", "bounds"),
]


@pytest.mark.parametrize(("score", "mask"), VARIANTS[::2])
def test_a_variant_is_right(score, mask):
    assert_right(score, mask, RAGGED, k_block=128)


def test_tile_registers_start_within_a_block():
    assert_right("alibi", "documents", RAGGED, "bf16", "amx", ids="s64")


def test_threads_share_the_keys_of_one_query():
    assert_right("alibi", "documents", (1, *DECODE[1:]), splits=2, threads=2)


@pytest.mark.parametrize("target", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_kernel_serves_ranges(target):
    sizes = (tw.Size("b", 1, 3), 4, 2, tw.Size("l", 1, 300), tw.Size("s", 1, 400), 32)
    problem = problem_of("alibi", "documents", sizes, "f16")
    machine = machine_or_skip(target)
    for near in ({"b": 2, "l": 1, "s": 400}, {"b": 2, "l": 200, "s": 300}):
        part = problem.near(near)
        config = spaces_for(part, machine)[0].default()
        assert config["schedule"] == "attention"
        for b, queries, keys in ((1, 1, 1), (2, 131, 397)):
            t = inputs_of((b, 4, 2, queries, keys, 32), "f16")
            got = run(part, machine, config, t, {"b": b, "l": queries, "s": keys})
            np.testing.assert_allclose(got, expected("alibi", "documents", t), atol=3e-3)


@pytest.mark.parametrize("target", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_hidden_blocks_are_never_read(target):
    """Were they only masked, their NaN would reach the result."""
    sizes = 1, 2, 2, 256, 1024, 32
    t = inputs_of(sizes, "f16")
    t["askers"][:], t["keys"][0] = 1, np.arange(1024) // 384
    wanted = expected("plain", "documents", t)
    t["v"][:, :, :128] = t["v"][:, :, 896:] = np.nan
    machine = machine_or_skip(target)
    knobs = {"columns": 128, "split": 1} if target == "cuda" else None
    kernel = tw.compile(problem_of("plain", "documents", sizes, "f16"), None, target, config=knobs)
    if machine.target.backend.on_device:
        torch = pytest.importorskip("torch")
        got = kernel(**{name: torch.from_numpy(x).cuda() for name, x in t.items()}).cpu().numpy()
    else:
        got = kernel(**t)
    np.testing.assert_allclose(got, wanted, atol=3e-3)


@pytest.mark.parametrize("target", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("computed", [False, True])
def test_operands_and_the_result_may_be_views_or_computed(target, computed):
    @lang.operator()
    def fused(x):
        def part(n):
            def element(b, h, i, d):
                value = x[b, i, (n * 2 + h) * 16 + d]
                return lang.tanh(value) if computed and n == 1 else value

            return lang.compute((2, 2, 77, 16), element)

        y = lang.attention(*map(part, range(3)), mask=lambda b, h, i, j: i - j < 9, scale=0.25)
        return {"y": lang.compute((2, 77, 32), lambda b, i, c: 2 * y[b, c // 16, i, c % 16])}

    problem, machine = fused((2, 77, 96), dtype="f16"), machine_or_skip(target)
    assert spaces_for(problem, machine)[0].name.startswith("attention")
    tw.compile(problem, None, target)  # It is checked against the plain loops.


def test_the_check_of_a_large_problem_sees_a_wrong_mask(monkeypatch):
    problem = problem_of("plain", "window", (1, 2, 2, 2048, 2048, 64), "bf16")
    case = Case(problem, 0)
    monkeypatch.setitem(MASKS, "window", lambda m, t, b, h, i, j: (j <= i) & (i - j < 71))
    other = problem_of("plain", "window", (1, 2, 2, 2048, 2048, 64), "bf16")
    machine = host.resolve("host", 1)
    module = compiler.build(other, machine, spaces_for(other, machine)[0].default())
    device = device_for(machine)
    with pytest.raises(WrongResultError):
        case.check(device.load(device.link(module), case).run)


def test_attention_that_cannot_be_fused_says_so():
    @lang.operator()
    def twice(q):
        return lang.attention(lang.attention(q, q, q), q, q)

    with pytest.warns(UserWarning, match="not fused.*4 reductions, not 8"):
        twice((1, 1, 4, 4))


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ((1, 2, 8, 5), {}, r"takes \[B, H, L, D\].*key \[1, 2, 8, 5\]"),
        ((1, 3, 8, 4), {}, "3 heads of key and value must divide the query's 4"),
        ((1, 2, 8, 4), {"mask": lambda i, j: i > j}, r"function of \(batch, head, query, key\)"),
        ((1, 2, 8, 4), {"score": 2.0}, r"score must be a function"),
        ((1, 2, 8, 4), {"mask": lambda b, h, i, j: lang.real(i)}, "must give a comparison"),
        ((1, 2, 8, 4), {"mask": lambda b, h, i, j: i > j and j > 0}, "cannot look at an index"),
    ],
)
def test_a_mistake_is_named(key, given, message):
    @lang.operator()
    def wrong(q, k):
        return lang.attention(q, k, k, **given)

    with pytest.raises(InputError, match=message):
        wrong((1, 4, 8, 4), key)


@pytest.mark.gpu
@pytest.mark.parametrize(("score", "mask"), VARIANTS)
@pytest.mark.parametrize("schedule", ["attention", "attention_mma"])
def test_a_variant_is_right_on_a_gpu(score, mask, schedule):
    type = "f32" if schedule == "attention_mma" and score in ("plain", "alibi") else "bf16"
    assert_right(score, mask, RAGGED, type, "cuda", schedule=schedule)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["attention", "attention_mma"])
@pytest.mark.parametrize(
    ("sizes", "mask"), [(DECODE, "band"), ((2, 4, 2, 520, 701, 64), "documents")]
)
def test_any_config_is_right_on_a_gpu(schedule, sizes, mask):
    assert_right("cap", mask, sizes, "bf16", "cuda", ids="s64", drawn=2, schedule=schedule)
    assert_right("linear", mask, sizes, "f16", "cuda", drawn=1, schedule=schedule)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["documents", "window", "bounds"])
def test_blocks_take_many_uneven_tiles_in_turn(mask):
    assert_right("plain", mask, (3, 24, 8, 1100, 500, 32), "f16", "cuda")
