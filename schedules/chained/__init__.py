"""Schedules that call other kernels, and so serve every target."""

import hashlib

from tilewright import schedules
from tilewright.deploy import image_cache
from tilewright.deploy.image import Image
from tilewright.problems.problem import Problem
from tilewright.spaces import default_config
from tilewright.spaces.machine import Machine
from tilewright.spaces.space import Config


def part(problem: Problem, machine: Machine, config: Config | None = None) -> Image:
    """The object code of a kernel to call, by default untuned, with symbols that no other has."""
    chosen = config or default_config(problem, machine)
    digest = hashlib.sha256(image_cache.identity(problem, machine, chosen).encode()).hexdigest()

    def build() -> Image:
        return schedules.build(problem, machine, chosen, f"_part{digest[:16]}")

    return image_cache.remembered("object", problem, machine, chosen, build)
