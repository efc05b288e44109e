"""`lang.loop_nest`."""

from collections.abc import Mapping

from tilewright.dsl.cpu import printing
from tilewright.problems import Problem, parse
from tilewright.runtime.config import Value
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, for_target, space_of
from tilewright.targets import host


def loop_nest(
    problem: Problem | str,
    target: str = "host",
    threads: int | None = None,
    config: Mapping[str, Value] | None = None,
) -> str:
    """The loops of a problem's CPU kernel as text, like Halide's `print_loop_nest`.

    `config` changes knobs of the default, each as nearly as is legal. Ranges count elements, and
    loops of one step are left out.
    """
    problem, machine = for_target(parse(problem), target), host.resolve(target, threads, False)
    wanted = {**default_config(problem, machine), **(config or {})}
    chosen = space_of(problem, machine, wanted).nearest(wanted)
    return printing.loop_nest(compiler.schedule(problem, machine, chosen))
