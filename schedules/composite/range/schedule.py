"""A problem with ranges: each call goes to the part for its sizes, and all read one packed copy."""

from collections.abc import Sequence
from functools import reduce

from tilewright.dsl import lang
from tilewright.problems import sizes
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.places import At
from tilewright.problems.problem import Problem
from tilewright.runtime.module import NARROW_LIMIT, CompiledModule
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.composite.range.space import RangeSpace
from tilewright.schedules.composite.workers import built


def plan(space: RangeSpace, kernel: Composer, c: lang.Config) -> None:
    problem, parts = space.problem, space.parted(c)
    homes = [problem.near(at) for at in space.homes(c)]
    jobs = {home: config for home, (_, config) in zip(homes, parts, strict=True)}
    by_home = dict(zip(jobs, built(kernel, jobs), strict=True))
    modules = [by_home[home] for home in homes]
    if len({module.packed_bytes for module in modules if module.pack}) > 1:
        raise UnsupportedError(f"the parts of {problem} do not pack its weights alike")
    where = {name: At(name) for name in kernel.arguments}
    if packer := next((module for module in reversed(modules) if module.pack), None):
        where[lang.PACKED] = kernel.reserve(packer.packed_bytes, lang.PACKED)
        kernel.pack.append(lang.Call(packer, where, packs=True))
    calls = [lang.Call(module, where) for module in modules]
    measures, limits = problem.measures, [part.limits for part, _ in parts]
    if extent := _narrow_extent(problem, modules):
        last, config = parts[-1]
        wide = kernel.build(problem.near(last.at), lang.Config({**config, "index_bits": 64}))
        limits = [*((NARROW_LIMIT - 1, *each) for each in limits), (None, *limits[-1])]
        measures, calls = (extent, *measures), [*calls, lang.Call(wide, where)]
    kernel.run.append(lang.Switch(measures, limits, calls))


def _narrow_extent(problem: Problem, modules: Sequence[CompiledModule]) -> int:
    """How far a GPU's indices of 32 bits must reach, or 0 if they always do. Calls that overflow
    them go to a copy of the last part with wider ones."""
    whole = {name: sizes.named(each) for name, each in problem.ranges.items()}
    extents = (sizes.evaluated(module.run.narrow_extent, whole) for module in modules)
    return reduce(sizes.larger, dict.fromkeys(extents))
