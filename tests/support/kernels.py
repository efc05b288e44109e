"""Building a kernel and checking it in this process, on buffers that end at an unmapped page."""

import random
from functools import partial

import pytest

from support import qemu
from support.emulation import emulated
from tilewright.problems import parse
from tilewright.problems.errors import UnsupportedError
from tilewright.schedules.registry import default_config, for_target, spaces_for
from tilewright.targets import host
from tilewright.targets.target import CPU_TARGETS


def machine_or_skip(target="host", threads=None):
    if target in CPU_TARGETS and (reason := host.refusal(CPU_TARGETS[target])):
        pytest.skip(f"cannot run {target}: {reason}")
    try:
        return host.resolve(target, threads)
    except UnsupportedError as reason:
        pytest.skip(str(reason))


def assert_right(text, target="host", config=None, inputs=None, threads=None, seed=0):
    """Check one kernel against the reference, and return its output (a dict, if it has several).

    `config` may name only some knobs, which change the default as nearly as is legal. `inputs`
    replaces some of the random inputs, and is broadcast; with it, the scales and zero points that
    are left out take the values written in the text. A CPU target that the host lacks is emulated.
    """
    problem, machine = for_target(parse(text), target), _machine(target, threads)
    spaces = {space.name: space for space in spaces_for(problem, machine)}
    config = dict(config or {})
    space = spaces[config.pop("schedule", next(iter(spaces)))]
    assert config.keys() <= space.knobs.keys(), f"the knobs are {', '.join(space.knobs)}"
    if inputs is not None:
        written = {name: s.default for name, s in problem.inputs.items() if s.default is not None}
        inputs = written | inputs
    case = _case(problem, seed, inputs)
    _check(case, machine, space.nearest({**space.default(), **config}))
    outputs = case.outputs()
    return outputs.popitem()[1] if len(outputs) == 1 else outputs


def assert_sampled_configs_right(text, count, target="host", threads=None, seed=0):
    """Check `count` random configs of each schedule that takes the problem."""
    problem, machine = for_target(parse(text), target), _machine(target, threads)
    case, rng = _case(problem, seed), random.Random(f"{seed} {problem}")
    for space in spaces_for(problem, machine):
        for config in dict.fromkeys(space.sample(rng) for _ in range(count)):
            _check(case, machine, config)


def _needs_qemu(target):
    return str(target).startswith("neon") and host.refusal(CPU_TARGETS[str(target)])


def _machine(target, threads):
    if _needs_qemu(target):
        qemu.require()
        return host.resolve(target, threads, runnable=False)
    with emulated(target):
        return machine_or_skip(target, threads)


def _case(problem, seed, inputs=None):
    from tilewright.tuner.check.case import Case

    return Case(problem, seed, guarded=True, inputs=inputs)


def _check(case, machine, config):
    from tilewright.schedules.compiler import build
    from tilewright.tuner.measure.device import device_for

    device = device_for(machine)
    try:
        if _needs_qemu(machine.target):
            case.check(partial(qemu.run, build(case.problem, machine, config), case))
            return
        with emulated(machine.target.name):
            case.check(device.load(device.link(build(case.problem, machine, config)), case).run)
    except Exception as error:
        error.add_note(f"{case.problem} on {machine.target} with {config}")
        raise


def assert_right_at_sizes(text, points=None, target="host", config=None, threads=None):
    """Check one kernel of a problem with ranges at each point: by default, `points_of` it."""
    from tilewright.schedules.compiler import build
    from tilewright.tuner.check.case import Case
    from tilewright.tuner.measure.device import device_for

    problem, machine = for_target(parse(text), target), _machine(target, threads)
    assert parse(problem.text) == problem
    device, config = device_for(machine), config or default_config(problem, machine)
    with emulated(machine.target.name):
        linked = device.link(build(problem, machine, config))
        for point in points or points_of(problem):
            case = Case(problem, guarded=True, sizes=point)
            try:
                case.check(device.load(linked, case).run)
            except Exception as error:
                error.add_note(f"{problem} at {point} on {machine.target} with {config}")
                raise


def points_of(problem, count=4, seed=0):
    """Each size at 0, 1 and both ends of its range, beside random others; then random points."""
    ranges, rng = parse(problem).ranges, random.Random(seed)

    def anywhere():
        return {name: rng.randint(each.low, each.high) for name, each in ranges.items()}

    ends = [
        anywhere() | {name: value}
        for name, each in ranges.items()
        for value in sorted({each.low, max(each.low, min(1, each.high)), each.high})
    ]
    lowest = {name: max(each.low, min(1, each.high)) for name, each in ranges.items()}
    return [*ends, lowest, *(anywhere() for _ in range(count))]
