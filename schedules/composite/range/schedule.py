"""A problem with ranges: each call goes to the part for its sizes, and all read one packed copy."""

from tilewright.dsl import lang
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.places import At
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.composite.range.space import RangeSpace


def plan(space: RangeSpace, kernel: Composer, c: lang.Config) -> None:
    problem, parts = space.problem, space.parted(c)
    modules = [kernel.build(problem.near(part.at), config) for part, config in parts]
    if len({module.packed_bytes for module in modules if module.pack}) > 1:
        raise UnsupportedError(f"the parts of {problem} do not pack its weights alike")
    where = {name: At(name) for name in kernel.arguments}
    if packer := next((module for module in reversed(modules) if module.pack), None):
        where[lang.PACKED] = kernel.reserve(packer.packed_bytes, lang.PACKED)
        kernel.pack.append(lang.Call(packer, where, packs=True))
    calls = [lang.Call(module, where) for module in modules]
    kernel.run.append(lang.Switch(problem.measures, [part.limits for part, _ in parts], calls))
