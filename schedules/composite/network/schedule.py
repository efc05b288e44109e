"""A graph: its constant steps and each kernel's packing once, and the other steps in each call."""

from tilewright.dsl import lang
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.composite.network.constants import placed
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.composite.workers import built


def plan(space: NetworkSpace, kernel: Composer, c: lang.Config) -> None:
    network, configs = space.network.arranged(c), space.parted(c)
    modules = dict(zip(configs, built(kernel, configs), strict=True))
    kernel.reserve(network.shared_bytes)
    steps = network.steps
    calls = [lang.Call(modules[s.problem], {**dict(s.places), **dict(s.sizes)}) for s in steps]
    for step, call in zip(steps, placed(kernel, network, calls), strict=True):
        kernel.append(call, step.constant)
