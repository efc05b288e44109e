"""A graph: its constant steps and each kernel's packing once, and the other steps in each call."""

from tqdm import tqdm

from tilewright.dsl.chain import Call, Chain
from tilewright.problems.places import PACKED
from tilewright.schedules.chained import part
from tilewright.spaces.chained.network import Sequence
from tilewright.spaces.space import Config


def schedule(space: Sequence, c: Config) -> Chain:
    network, machine = space.network, space.machine
    configs = tqdm(space.parted(c).items(), "compiling", leave=False, disable=None, delay=2)
    images = {problem: part(problem, machine, config) for problem, config in configs}
    chain = Chain(network, machine)
    chain.reserve(network.shared_bytes)
    chain.reserve(network.kept_bytes, PACKED)
    for step in network.steps:
        chain.append(Call(images[step.problem], dict(step.places)), step.constant)
    return chain
