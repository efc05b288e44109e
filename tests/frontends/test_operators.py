"""Users' own operators, and the tutorials about them."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support import assert_right, assert_sampled_configs_right
from tilewright import lang
from tilewright.tuner.check.errors import WrongResultError

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.usefixtures("own_drivers")


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("operators.py", "distances 37x29:50x29"),
        ("operators.py", "rotary --dt=bf16:bf16:f32:f32 19x40:40x64:19x16:19x16"),
        ("operators.py", "min_plus 37x29:29x50"),
        ("intrinsic.py", "potential 30x1:1x50"),
    ],
)
def test_the_examples_match_their_unscheduled_form(file, text):
    runpy.run_path(EXAMPLES / file)
    assert_right(text)
    assert_sampled_configs_right(text, 1, "avx2")


def test_the_tutorial_of_schedules_runs(tmp_path):
    assert "schedule=written" in run(EXAMPLES / "operators.py", cwd=tmp_path)


def test_the_new_intrinsic_reaches_the_machine_code(tmp_path):
    options = "--operators", EXAMPLES / "intrinsic.py", "--target", "avx512", "--assembly"
    code = run("-m", "tilewright", "show", *options, "potential", "30x1:1x50", cwd=tmp_path)
    assert "vrsqrt14ps" in code


def test_the_command_line_tunes_exports_and_queries(tmp_path):
    problem = "--operators", EXAMPLES / "operators.py", "distances", "9x16:20x16"
    run("-m", "tilewright", "tune", "--trials", "2", *problem, cwd=tmp_path)
    assert "exact" in run("-m", "tilewright", "query", *problem, cwd=tmp_path)
    run("-m", "tilewright", "export", "-o", "bundle", *problem, cwd=tmp_path)
    runpy.run_path(EXAMPLES / "operators.py")
    x, y = (np.random.default_rng(0).random((n, 16), np.float32) for n in (9, 20))
    kernel = tw.deploy.load(tmp_path / "bundle").kernel("distances 9x16:20x16")
    np.testing.assert_allclose(kernel(x=x, y=y), np.square(x[:, None] - y).sum(-1), atol=1e-5)


def test_rows():
    @lang.operator("rows", reference=lambda x: x / np.abs(x).max(1, keepdims=True))
    def by_peak(x):
        m, n = lang.shape(x)
        peak = lang.reduce((m, 1), n, lambda i, _, k: lang.absolute(x[i, k]), "max")
        return lang.compute((m, n), lambda i, j: x[i, j] / peak[i, 0])

    assert_right(by_peak((5, 37)))


def test_an_expression_that_differs_from_its_reference_fails():
    @lang.operator(reference=lambda x: 2 * x)
    def twice(x):
        return lang.compute(lang.shape(x), lambda i: x[i] * 2.001)

    with pytest.raises(WrongResultError):
        assert_right(twice((40,)))


def test_mistakes_are_told_in_terms_of_the_expression():
    @lang.operator()
    def shifted(x):
        return lang.compute(lang.shape(x), lambda i: x[i + 1])

    @lang.operator("contraction")
    def total(x):
        return lang.reduce((1,), lang.shape(x)[0], lambda _, k: x[k], name="all_of_x")

    with pytest.raises(
        tw.InputError, match=r"test_operators.py:\d+: \w+ may read past dimension 0"
    ):
        shifted((8,))
    with pytest.raises(tw.UnsupportedError, match=r"does not apply.*all_of_x"):
        total((8,))
