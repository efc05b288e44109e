"""Schedules that call other kernels, and so serve every target."""

import hashlib

from tilewright.dsl.expr.declaration import Declaration
from tilewright.problems.problem import Problem
from tilewright.runtime import module_cache
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config
from tilewright.targets.machine import Machine


def part(
    problem: Problem,
    machine: Machine,
    config: Config | None = None,
    declared: Declaration | None = None,
) -> CompiledModule:
    """The object code of a kernel to call, by default untuned, with symbols that no other has.

    It computes what is `declared`, by default the problem's own declaration.
    """
    chosen = config or default_config(problem, machine)
    script = declared.script() if declared else ""
    identity = module_cache.identity(problem, machine, chosen) + script
    prefix = f"_part{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    def build() -> CompiledModule:
        return compiler.schedule(problem, machine, chosen, declared).compile(chosen, prefix)

    return module_cache.remembered(f"object{script}", problem, machine, chosen, build)
