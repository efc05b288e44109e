"""A graph: its constant steps and each kernel's packing once, and the other steps in each call."""

from functools import partial

from tqdm import tqdm

from tilewright.dsl import lang
from tilewright.problems.problem import Problem
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.composite.network.constants import placed
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.composite.workers import helped


def plan(space: NetworkSpace, kernel: Composer, c: lang.Config) -> None:
    def build(problem: Problem) -> CompiledModule:
        module = kernel.build(problem, configs[problem])
        bar.update()
        advance()
        return module

    configs = space.parted(c)
    bar = tqdm(desc="compiling", total=len(configs), leave=False, disable=None, delay=2)
    with bar, helped(configs, kernel.machine) as advance:
        built = kernel.build_all([partial(build, problem) for problem in configs])
    modules = dict(zip(configs, built, strict=True))
    kernel.reserve(space.network.shared_bytes)
    steps = space.network.steps
    calls = [lang.Call(modules[s.problem], {**dict(s.places), **dict(s.sizes)}) for s in steps]
    for step, call in zip(steps, placed(kernel, space.network, calls), strict=True):
        kernel.append(call, step.constant)
