"""A primitive into f32 scratch memory, then a pass for any computed scales, and one for dst."""

from functools import partial

from tilewright.dsl.compose.composite import Call
from tilewright.dsl.compose.views import View
from tilewright.kernels import staged
from tilewright.problems.problem import Problem
from tilewright.problems.staged import Staged
from tilewright.runtime.config import Config
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.composite.parts import part
from tilewright.targets.machine import Machine


def schedule(problem: Staged, first: Problem, machine: Machine, c: Config) -> Composer:
    chain, spec = Composer(problem, machine), problem.first.dst
    result = View(chain.reserve(spec.nbytes), spec)
    places = {name: view.at for name, view in chain.given.items()}
    chain.append(Call(part(first, machine, c), places | {"dst": result.at}))
    late = {n: chain.given[n] for n in problem.inputs if n not in problem.first.inputs}
    late["first"] = result
    outputs = {name: chain.given[name] for name in problem.outputs}
    if scales := outputs.pop("dst_scales", None):
        define = partial(staged.scales, problem)
        chain.append(chain.fragment("scales", {"dst_scales": scales}, late, define))
        late["dst_scales"] = scales
    chain.append(chain.fragment("dst", outputs, late, partial(staged.results, problem)))
    return chain
