"""Built modules, kept on disk so that a second start needs no TVM."""

import json
import os
from collections.abc import Callable
from functools import cache
from importlib import util
from pathlib import Path

from tilewright.problems.problem import Problem
from tilewright.runtime import cache as disk
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.targets.machine import Machine

COMPILER = "tvm 0.27.0.post1"
"""The pinned compiler, named here because a serving machine does not have it."""

_COMPILER_PACKAGES = ("problems", "targets", "runtime", "dsl", "kernels", "schedules")


def identity(problem: Problem, machine: Machine, config: Config) -> str:
    """All that decides a kernel's code, given the compiler."""
    sizes = machine.threads, machine.l1, machine.l2, machine.l3
    return repr((problem.identity, machine.model, machine.target.name, sizes, config))


def remembered(
    form: str,
    problem: Problem,
    machine: Machine,
    config: Config,
    build: Callable[[], CompiledModule],
) -> CompiledModule:
    """What `build` gives. `form` keeps apart what else differs, such as being linked."""
    key = repr((form, identity(problem, machine, config), _compiler_stamp()))
    if stored := disk.read(key):
        outline, _, code = stored.partition(b"\n")
        return CompiledModule.restore(problem, machine.target, config, code, json.loads(outline))
    module = build()
    disk.write(key, json.dumps(module.outline()).encode() + b"\n" + module.code)
    return module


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
