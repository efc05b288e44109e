"""The patterns and steps of the streaming schedules, on declarations that users write."""

import pytest

import tilewright as tw
from support import assert_right
from tilewright import kernels, lang
from tilewright.problems.errors import UnsupportedError
from tilewright.schedules.cpu.rows import schedule as rows
from tilewright.schedules.cpu.window import schedule as window

pytestmark = pytest.mark.usefixtures("own_drivers")


def delegating(module, **config):
    class Own(lang.Schedule):
        def plan(self, loops, c):
            module.plan(self, loops, lang.Config({"threads": 2, "vectors": 2, **config}))
            return loops.run[-1]

    return Own


def row_sums(x):
    return lang.reduce((9, 1), 37, lambda i, _, k: x[i, k])


@pytest.mark.parametrize("schedule", ["rows", delegating(rows, rows="whole", tile=2, prefetch=1)])
def test_the_output_may_be_the_reduction_itself(schedule):
    assert_right(lang.operator(schedule)(row_sums)((9, 37)))


def test_a_window_of_the_users_own():
    @lang.operator(delegating(window, pixels=3))
    def blur(x):
        return lang.reduce((7, 35), 3, lambda i, j, k: x[i + k, j])

    assert_right(blur((9, 35)))


def test_what_is_kept_of_a_softmax():
    declared = kernels.declare(tw.problem("softmax 4x9"))
    for keep, per_row in [
        ("reductions", [1, 1]),
        ("statistics", [1, 1, 1]),
        ("costly", [1, 0, 1, 1]),
    ]:
        assert [value.per_row for value in lang.Rows(declared, keep).values] == per_row


def test_a_statistic_of_another_row_is_refused():
    @lang.operator("rows")
    def shifted(x):
        sums = row_sums(x)
        return lang.compute((9, 37), lambda i, j: x[i, j] - sums[8 - i, 0])

    with pytest.raises(tw.TilewrightError, match="only in its own row"):
        tw.compile(shifted((9, 37)))


def test_a_second_output_must_have_an_element_for_each_row():
    declared = kernels.declare(tw.problem("softmax 4x9"))
    twice = lang.Declaration(
        declared.problem, {**declared.outputs, "copy": declared.outputs["dst"]}
    )
    with pytest.raises(UnsupportedError, match="one element for each row"):
        lang.Rows(twice)
