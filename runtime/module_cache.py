"""Built images, kept on disk so that a second start needs no TVM."""

import json
import os
from collections.abc import Callable
from functools import cache
from importlib import util
from pathlib import Path

from tilewright.problems.custom import Custom
from tilewright.problems.problem import Problem
from tilewright.runtime import cache as disk
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.registry import space_of
from tilewright.targets.machine import Machine

COMPILER = "tvm 0.27.0.post1"
"""The pinned compiler, named here because a serving machine does not have it."""

_COMPILER_PACKAGES = ("problems", "targets", "runtime", "dsl", "kernels", "schedules")


def identity(problem: Problem, machine: Machine, config: Config) -> str:
    """All that decides a kernel's code, given the compiler."""
    sizes = machine.threads, machine.l1, machine.l2, machine.l3
    code = identity_of_code(problem, machine, config)
    return repr((code, machine.model, machine.target.name, sizes, config))


def identity_of_code(problem: Problem, machine: Machine, config: Config) -> object:
    """A user's schedule is known by the steps that it takes now, wherever they were written."""
    if not isinstance(problem, Custom):
        return problem.identity
    return problem.identity, space_of(problem, machine, config).version_of(config)


def remembered(
    form: str,
    problem: Problem,
    machine: Machine,
    config: Config,
    build: Callable[[], CompiledModule],
) -> CompiledModule:
    """What `build` gives. Images of one kernel in another `form`, such as linked, are apart."""
    key = repr((form, identity(problem, machine, config), _compiler_stamp()))
    if stored := disk.read(key):
        outline, _, code = stored.partition(b"\n")
        return CompiledModule.restore(problem, machine.target, config, code, json.loads(outline))
    image = build()
    disk.write(key, json.dumps(image.outline()).encode() + b"\n" + image.code)
    return image


@cache
def _compiler_stamp() -> list[object]:
    """Changes with any source file that shapes the code, so the cache never hides an edit."""
    stamp: list[object] = [COMPILER, os.confstr("CS_GNU_LIBC_VERSION")]
    for package in _COMPILER_PACKAGES:
        spec = util.find_spec(f"tilewright.{package}")
        for path in sorted(Path(str(spec and spec.origin)).parent.rglob("*.py")):
            status = path.stat()
            stamp.append((str(path), status.st_size, status.st_mtime_ns))
    return stamp
