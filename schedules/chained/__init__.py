"""Schedules that call other kernels, and so serve every target."""

import hashlib

from tilewright import schedules
from tilewright.deploy import image_cache
from tilewright.deploy.image import Image
from tilewright.dsl.declaration import Declaration
from tilewright.problems.problem import Problem
from tilewright.spaces import default_config
from tilewright.spaces.machine import Machine
from tilewright.spaces.space import Config


def part(
    problem: Problem,
    machine: Machine,
    config: Config | None = None,
    declared: Declaration | None = None,
) -> Image:
    """The object code of a kernel to call, by default untuned, with symbols that no other has.

    It computes what is `declared`, by default the problem's own declaration.
    """
    chosen = config or default_config(problem, machine)
    script = declared.script() if declared else ""
    identity = image_cache.identity(problem, machine, chosen) + script
    prefix = f"_part{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    def build() -> Image:
        return schedules.schedule(problem, machine, chosen, declared).compile(chosen, prefix)

    return image_cache.remembered(f"object{script}", problem, machine, chosen, build)
