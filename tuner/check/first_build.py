"""Building a kernel to hand over. A user's own is first checked against its reference."""

import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import prod

from tilewright.dsl.expr import is_reduction, shape_of
from tilewright.dsl.expr.reductions import extents_of
from tilewright.kernels import custom
from tilewright.problems.custom import Custom, blaming
from tilewright.problems.errors import InputError, TilewrightError
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.problems.samples import Point, parts_of
from tilewright.problems.sizes import evaluated
from tilewright.runtime import module_cache
from tilewright.runtime.config import Config
from tilewright.runtime.executable import Executable
from tilewright.runtime.module import CompiledModule
from tilewright.schedules import compiler
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.registry import default_config, space_of, steps_version
from tilewright.targets import host
from tilewright.targets.machine import Machine
from tilewright.tuner.check.case import Case, VacuousCheckError
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.measure.device import device_for

_MOST_TERMS = 1 << 27
"""In a graph, plain loops over more terms than this take too long to check a stock schedule."""


def build(
    problem: Problem, machine: Machine, config: Config, prefix: str = "kernel"
) -> CompiledModule:
    """As `schedules.build`. What this host cannot run goes unchecked."""
    if isinstance(problem, Custom):
        return _checked(problem, machine, config, partial(compiler.build, prefix=prefix))
    if isinstance(problem, Network):
        composer = Composer(problem, machine, compiler.schedule)
        for kernel, own in NetworkSpace(problem, machine).parted(config).items():
            if isinstance(kernel, Custom):
                with suppress(VacuousCheckError):  # Its neighbours give it what it needs.
                    chosen = own or default_config(kernel, machine)
                    _checked(kernel, machine, chosen, lambda p, _, c: composer.build(p, c), True)
    return compiler.build(problem, machine, config, prefix)


def _checked(
    problem: Custom,
    machine: Machine,
    config: Config,
    compile: Callable[[Problem, Machine, Config], CompiledModule],
    in_graph: bool = False,
) -> CompiledModule:
    operator = problem.operator
    may_skip = in_graph and not (operator.written or problem.intrinsics)

    def built() -> CompiledModule:
        try:
            return compile(problem, machine, config)
        except TilewrightError:
            raise
        except Exception:
            with blaming(getattr(space_of(problem, machine, config), "plan", operator.function)):
                raise

    def checked() -> CompiledModule:
        try:
            for point in _cheap_points(problem) if may_skip else _points(problem):
                _check(module, machine, point)
        except WrongResultError as error:
            raise WrongResultError(f"{problem} fails its check, with {config}: {error}") from None
        return module

    # LLVM ends the process when it meets an instruction that the target lacks.
    if problem.intrinsics and not machine.target.backend.on_device and _fatal_signal(built):
        raise InputError(
            f"LLVM cannot compile the intrinsics of {operator.name} for {machine.target}; "
            "check the feature, lanes and operands of each instruction"
        )
    module = built()
    if _runs_here(machine):
        form = f"checked {steps_version(problem, machine, config)}{' in part' * may_skip}"
        module_cache.remembered(form, problem, machine, config, checked)
    return module


def _cheap_points(problem: Custom) -> list[Point]:
    """The first and the last that do not take long. An element costs far more than a term."""
    tensors = custom.declare(problem).tensors()
    reduced = (t for t in tensors if is_reduction(t))
    terms = sum(prod([*shape_of(t), *extents_of(t.op.body[0]).values()]) for t in reduced)
    specs = (*problem.inputs.values(), *problem.outputs.values())
    terms += 256 * sum(prod(spec.shape) for spec in specs)
    points = [point for point in _points(problem) if evaluated(terms, point) <= _MOST_TERMS]
    return points[:1] + points[1:][-1:]


def _runs_here(machine: Machine) -> bool:
    try:
        return host.resolve(machine.target.name, None).target == machine.target
    except TilewrightError:
        return False


def _points(problem: Problem) -> list[Point]:
    """Where ranges are checked: at their least, and a little past each sample point."""
    ranges = problem.ranges
    if not ranges:
        return [{}]
    samples = [problem.sample_point] if problem.is_part else [p.at for p in parts_of(problem)]
    past = ({name: min(n + 1, ranges[name].high) for name, n in at.items()} for at in samples)
    return [{name: max(each.low, min(each.high, 1)) for name, each in ranges.items()}, *past]


def _check(module: CompiledModule, machine: Machine, point: Point) -> None:
    if machine.target.backend.on_device:
        device, case = device_for(machine), Case(module.problem, sizes=point)
        case.check(device.load(device.link(module), case).run)
        return
    case = Case(module.problem, guarded=True, sizes=point)
    addresses = {name: buffer.address for name, buffer in case.buffers.items()}
    executable = Executable(module)

    def run() -> None:
        executable.raw_timer(addresses, at=case.sizes)(1)

    if number := _fatal_signal(run):
        raise WrongResultError(f"the kernel crashed ({signal.strsignal(number)})")
    case.check(run)


def _fatal_signal(action: Callable[[], object]) -> int | None:
    """What ends a copy of this process that takes the action. A worker takes seconds to start."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            action()
        finally:
            os._exit(0)
    status = os.waitpid(child, 0)[1]
    return os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
