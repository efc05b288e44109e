"""A graph: its constant steps and each kernel's packing once, and the other steps in each call."""

from tqdm import tqdm

from tilewright.dsl.compose.composite import Call, CompositeKernel
from tilewright.problems.places import PACKED
from tilewright.runtime.config import Config
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.composite.parts import part


def schedule(space: NetworkSpace, c: Config) -> CompositeKernel:
    network, machine = space.network, space.machine
    configs = tqdm(space.parted(c).items(), "compiling", leave=False, disable=None, delay=2)
    images = {problem: part(problem, machine, config) for problem, config in configs}
    chain = CompositeKernel(network, machine)
    chain.reserve(network.shared_bytes)
    chain.reserve(network.kept_bytes, PACKED)
    for step in network.steps:
        chain.append(Call(images[step.problem], dict(step.places)), step.constant)
    return chain
