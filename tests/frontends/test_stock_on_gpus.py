"""The stock schedules of a user's operator on a GPU, which are those of the built-in problems."""

import runpy
from pathlib import Path

import pytest

import tilewright as tw
from support import assert_right, assert_sampled_configs_right
from support.kernels import assert_right_at_sizes
from tilewright import lang
from tilewright.problems import parse
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, spaces_for
from tilewright.targets import host

HOPPER = host.resolve("cuda:sm_90a", runnable=False)
EXAMPLES = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "operators.py"))
distances, rotary = EXAMPLES["distances"], EXAMPLES["rotary"]


@lang.operator("contraction")
def names_of_a_layer(src, wei, gate):
    """Its arguments have names that mean something to the built-in schedules."""
    (b, m, d), (_, n, _) = lang.shape(src), lang.shape(wei)
    dots = lang.reduce((b, m, n), d, lambda b, i, j, k: wei[b, j, k] * src[b, i, k])
    gated = lang.compute((b, m, n), lambda b, i, j: dots[b, i, j] * lang.tanh(gate[i, j]))
    least = lang.reduce((b, m), n, lambda b, i, j: dots[b, i, j], "min")
    return {"diff_wei": gated, "diff_bia": least}


@lang.operator("contraction", constants=["w"])
def centered_product(x, w):
    (m, d), (_, n) = lang.shape(x), lang.shape(w)
    top = lang.reduce((m,), d, lambda i, k: x[i, k], "max")
    return lang.reduce((m, n), d, lambda i, j, k: (x[i, k] - top[i]) * w[k, j])


@lang.operator("contraction", constants=["w"])
def narrow_weights(x, w):
    (m, d), (n, _) = lang.shape(x), lang.shape(w)
    return lang.reduce((m, n), d, lambda i, j, k: x[i, k] * w[j, k])


@lang.operator("rows")
def residual_norm(x, skip, gain):
    m, n = lang.shape(x)
    y = lang.compute((m, n), lambda i, j: x[i, j] + lang.where(j > 0, skip[i, j - 1], 0.0))
    power = lang.reduce((m, 1), n, lambda i, _, j: y[i, j] * y[i, j] * gain[j] * gain[j])
    return lang.compute((m, n), lambda i, j: y[i, j] * gain[j] / lang.sqrt(power[i, 0] + 1))


@lang.operator("rows")
def log_sum_exp(x, y):
    m, n = lang.shape(x)
    top = lang.reduce((m, 1), n, lambda i, _, j: x[i, j] * y[i, j], "max")
    total = lang.reduce((m, 1), n, lambda i, _, j: lang.exp(x[i, j] * y[i, j] - top[i, 0]))
    return lang.compute((m, 1), lambda i, z: top[i, z] + lang.log(total[i, z]))


@lang.operator("rows")
def sum_of_pairs(x):
    m, n = lang.shape(x)
    return lang.reduce((m, 1), (n // 2, 2), lambda i, _, j, k: x[i, 2 * j + k] * lang.real(k + 1))


CASES = {
    "gemm": [
        distances((200, 75), (304, 75), dtype="bf16"),
        distances((130, 1024), (70, 1024), dtype="f16"),
        rotary((70, 96), (96, 128), (70, 16), (70, 16), dtype="bf16"),
        names_of_a_layer((3, 70, 64), (3, 40, 64), (70, 40), dtype="bf16"),
        narrow_weights((70, 200), (90, 200), dtype="s8"),
    ],
    "mixed": [narrow_weights((5, 256), (90, 256), dtype=("bf16", "s8"))],
    "tiled": [distances((51, 25), (100, 25)), centered_product((70, 50), (50, 90), dtype="bf16")],
    "rows": [
        residual_norm((37, 1000), (37, 1000), (1000,), dtype="bf16"),
        residual_norm((5, 33), (5, 33), (33,)),
        residual_norm((5, 1), (5, 1), (1,)),
        log_sum_exp((9, 4104), (9, 4104)),
        sum_of_pairs((9, 200)),
    ],
    "custom": [distances((3, 25), (100, 25))],
}
EACH = [pytest.param(s, p, id=f"{s}: {p}") for s, problems in CASES.items() for p in problems]


def program(problem):
    return compiler.schedule(problem, HOPPER, default_config(problem, HOPPER))


@pytest.mark.parametrize(("schedule", "problem"), EACH)
def test_an_operator_takes_the_schedule_of_the_problem_that_it_is_like(schedule, problem):
    assert default_config(problem, HOPPER)["schedule"] == schedule
    assert "__global__" in program(problem).source()


def test_the_search_has_every_space_of_the_built_in():
    own = spaces_for(distances((512, 256), (1024, 256), dtype="bf16"), HOPPER)
    built_in = spaces_for(parse("matmul --dt=bf16 512x256:256x1024"), HOPPER)
    assert [space.name for space in own] == [space.name for space in built_in]
    assert len(own) > 1


def test_a_reduction_of_constants_runs_when_they_are_bound():
    built = program(distances((512, 256), (1024, 256), dtype="bf16"))
    assert built.instructions.startswith("wgmma") and len(built.run) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("schedule", "problem"), EACH)
def test_it_is_right(schedule, problem):
    assert_right(problem, "cuda")
    assert_sampled_configs_right(problem, 1, "cuda")


@pytest.mark.gpu
def test_it_is_right_at_run_time_sizes():
    m, n = tw.Size("m", 1, 300), tw.Size("n", 1, 70)
    assert_right_at_sizes(distances((m, 72), (104, 72), dtype="bf16"), target="cuda")
    assert_right_at_sizes(log_sum_exp((m, n), (m, n)), target="cuda")
