"""The error bounds of docs/accuracy.md, over every exponent of float32."""

import math

import numpy as np
import pytest
from tvm import tirx

from support import assert_right, machine_or_skip
from tilewright.dsl.expr import compute
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.problems import parse
from tilewright.problems.post_ops import ELTWISE
from tilewright.runtime.executable import Executable
from tilewright.schedules import compiler
from tilewright.schedules.registry import spaces_for

TARGETS = ("avx2", "avx512", "neon")
LEAST_NORMAL = 2.0**-126
FUNCTIONS = {  # the exact function, and the greatest relative error in units of 2^-24
    "exp": (np.exp, 3),
    "log": (np.log, 2),
    "log1p": (np.log1p, 4),
    "erf": (np.vectorize(math.erf), 6),
    "tanh": (np.tanh, 6),
}
SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, -1e-45, 3.4e38, -3.4e38])


def floats(step):
    """Every `step`-th bit pattern, more of them where functions bend, and the special values."""
    patterns = np.arange(0, 1 << 32, step, dtype=np.uint64).astype(np.uint32).view(np.float32)
    near = (np.linspace(-end, end, patterns.size // 4, dtype=np.float32) for end in (5, 105))
    return np.concatenate([np.resize(SPECIAL, 64), patterns, *near, SPECIAL])


def compiled(name, size, target):
    problem = parse(f"eltwise {size}")
    src = placeholders(problem)["src"]
    result = compute([size], lambda i: getattr(tirx, name)(src(i)), "result")
    (space,) = spaces_for(problem, machine_or_skip(target, 1))
    program = compiler.schedule(
        problem, space.machine, space.default(), Declaration(problem, {"dst": result})
    )
    return Executable(program.compile(space.default(), "kernel"), 1).kernel


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_bound_and_its_special_values(name, target):
    x, (function, bound) = floats(step=8191), FUNCTIONS[name]
    got = compiled(name, x.size, target)(src=x)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    special = ~np.isfinite(rounded) | (exact == 0) | np.isinf(x)
    np.testing.assert_array_equal(got[special], rounded[special])
    assert np.array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))
    error = np.abs(got[~special] - exact[~special]) / np.maximum(abs(exact[~special]), LEAST_NORMAL)
    assert error.max() <= bound * 2.0**-24


PARAMETERS = {"clip": (-2, 5), "clip_v2": (-2, 5), "hardsigmoid": (0.2, 0.5), "pow": (2, 1.5)}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("alg", sorted(ELTWISE))
def test_an_activation_keeps_its_bound(alg, target):
    x, (alpha, beta) = floats(step=131071), PARAMETERS.get(alg, (0.75, 0.5))
    assert_right(
        f"eltwise --alg={alg} --alpha={alpha} --beta={beta} {x.size}", target, inputs={"src": x}
    )
