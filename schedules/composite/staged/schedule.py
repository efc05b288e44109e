"""A primitive into f32 scratch memory, then a pass for any computed scales, and one for dst."""

from functools import partial

from tilewright.dsl.lang import Call, Config, View
from tilewright.kernels import staged
from tilewright.problems.staged import Staged
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.space import Space


def plan(space: Space, kernel: Composer, c: Config) -> None:
    """The space is that of the primitive."""
    problem = kernel.problem
    assert isinstance(problem, Staged)
    result = View(kernel.reserve(problem.first.dst.nbytes), problem.first.dst)
    places = {name: view.at for name, view in kernel.arguments.items()}
    kernel.append(Call(kernel.build(problem.first, c), places | {"dst": result.at}))
    late = {n: kernel.arguments[n] for n in problem.inputs if n not in problem.first.inputs}
    late["first"] = result
    outputs = {name: kernel.arguments[name] for name in problem.outputs}
    if scales := outputs.pop("dst_scales", None):
        define = partial(staged.scales, problem)
        kernel.append(kernel.elementwise("scales", {"dst_scales": scales}, late, define))
        late["dst_scales"] = scales
    kernel.append(kernel.elementwise("dst", outputs, late, partial(staged.results, problem)))
