"""A graph: its constant steps and each kernel's packing once, and the other steps in each call."""

from tqdm import tqdm

from tilewright.dsl import lang
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.composite.network.space import NetworkSpace


def plan(space: NetworkSpace, kernel: Composer, c: lang.Config) -> None:
    configs = tqdm(space.parted(c).items(), "compiling", leave=False, disable=None, delay=2)
    modules = {problem: kernel.build(problem, config) for problem, config in configs}
    kernel.reserve(space.network.shared_bytes)
    kernel.reserve(space.network.kept_bytes, lang.PACKED)
    for step in space.network.steps:
        kernel.append(lang.Call(modules[step.problem], dict(step.places)), step.constant)
