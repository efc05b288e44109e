"""A user's kernel is checked when first built, and never outlives an edit."""

import numpy as np
import pytest
from tvm import tirx

import tilewright as tw
from support import machine_or_skip
from tilewright import compiler, lang
from tilewright.deploy.database.records import Task, Trial, staleness
from tilewright.schedules.registry import spaces_for
from tilewright.targets import host
from tilewright.tuner.check import first_build
from tilewright.tuner.check.errors import WrongResultError

pytestmark = pytest.mark.usefixtures("own_drivers")

ONES = np.ones(16, "f4")


def mapping(function, schedule=None, **options):
    @lang.operator(schedule, **options)
    def mapped(x):
        return lang.compute((16,), lambda i: function(x[i]))

    return mapped((16,))


def times(factor):
    @lang.Intrinsic
    def scale(x):
        return x * factor

    return scale


def test_a_kernel_that_differs_from_its_reference_is_not_handed_over(tmp_path):
    problem = mapping(lambda x: x * 2.001, reference=lambda x: 2 * x)
    with pytest.raises(WrongResultError, match=r"dst\[0\] is .*, expected"):
        tw.compile(problem)
    with pytest.raises(WrongResultError, match=r"dst\[0\] is .*, expected"):
        tw.export(problem, tmp_path / "bundle")


def test_the_verdict_is_kept_with_the_code(monkeypatch):
    problem = mapping(lambda x: x + 7)
    tw.compile(problem)
    compiler._linked_module.cache_clear()
    monkeypatch.delattr(first_build, "build")
    assert tw.compile(problem)(x=ONES)[0] == 8


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (lambda x: x * 3, "elements are wrong"),
        (lambda x: x + tirx.call_extern("int32", "raise", 11).astype("float32"), "crashed"),
        (lambda x: lang.llvm("x86.avx512.rsqrt14.ps.256", x, x, lang.constant(-1, "int8")), "LLVM"),
    ],
)
def test_a_bad_instruction_is_an_error_and_the_process_lives(form, reason):
    double = times(2.0)
    double.instruction("avx2", lanes=8)(form)
    with pytest.raises(tw.TilewrightError, match=reason):
        tw.compile(mapping(double), target="avx2")


def test_inputs_are_found_within_the_domain():
    def outside(x):
        return lang.log(x * (1 - x))

    assert tw.compile(mapping(outside))(x=ONES / 2)[0] == pytest.approx(np.log(0.25))
    with pytest.raises(WrongResultError):
        tw.compile(mapping(outside, reference=lambda x: 1000 + np.log(x * (1 - x))))


def test_an_author_supplies_inputs_where_none_are_found():
    with pytest.raises(tw.InputError, match="NaN"):
        tw.compile(mapping(lambda x: lang.sqrt(x - 99)))
    problem = mapping(lambda x: lang.sqrt(x - 99), inputs=lambda x: {"x": 100 + abs(x)})
    assert tw.compile(problem)(x=ONES * 103)[0] == 2


def test_operators_and_intrinsics_of_one_name_keep_their_meanings():
    double, triple = times(2.0), times(3.0)
    problems = [mapping(double), mapping(triple), mapping(lambda x: double(triple(x)))]
    assert [tw.compile(problem)(x=ONES)[0] for problem in problems] == [2, 3, 6]


def test_tiny_constants_are_told_apart():
    results = [tw.compile(mapping(lambda x, c=c: x * c))(x=ONES)[0] for c in (2.0**-80, 2.0**-90)]
    assert results == [2.0**-80, 2.0**-90]


def test_a_value_that_changes_under_a_problem_is_noticed():
    factor = [5.0]
    problem = mapping(lambda x: x * factor[0])
    factor[0] = 6.0
    with pytest.raises(tw.InputError, match="has changed since"):
        tw.compile(problem)


def test_an_edit_to_a_helper_of_a_schedule_reaches_caches_and_records():
    helper = {"step": lambda p, result, axis: None}

    class Own(lang.Schedule):
        def plan(self, loops, c):
            result = loops.result(axis := loops.dims[0].whole())
            helper["step"](p := loops.plan(), result, axis)
            return p

    problem, machine = mapping(lambda x: x + 1, Own), host.resolve()
    [space] = spaces_for(problem, machine)
    task, config = Task(problem.key, machine), space.default()
    trial = Trial(config, space.version_of(config))
    tw.compile(problem)
    assert not staleness(task, trial, [space])
    assert not staleness(task, Trial(config, 1), [space])  # as release 0.1 recorded it

    helper["step"] = lambda p, result, axis: p.keep_in_registers(result)
    assert staleness(task, trial, [space])
    with pytest.raises(tw.TilewrightError, match="stored in memory"):
        tw.compile(problem)


def test_a_cpu_schedule_on_a_gpu_is_told_of():
    class Own(lang.Schedule):
        def plan(self, loops, c):
            raise NotImplementedError

    machine = host.resolve("cuda:sm_90a", runnable=False)
    with pytest.warns(UserWarning, match="Own is a schedule for CPUs"):
        spaces_for(mapping(lambda x: x, Own), machine)


@pytest.mark.gpu
def test_a_gpu_kernel_is_checked_too():
    machine_or_skip("cuda")
    tw.compile(mapping(lambda x: lang.maximum(x, -x), reference=lambda x: abs(x)), target="cuda")
    with pytest.raises(WrongResultError):
        tw.compile(mapping(lambda x: x * 2.001, reference=lambda x: 2 * x), target="cuda")
