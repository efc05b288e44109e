"""A CPU kernel under construction: its stages, closed into one parallel region after another."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy

from tilewright.dsl.cpu.legality import CheckedPlan
from tilewright.dsl.cpu.memory import Memory, Place, size_of
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.regions import Loop
from tilewright.dsl.cpu.stages import InferredStage, Stages
from tilewright.dsl.expr import Expr, Var, index
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.places import PER_THREAD, SHARED
from tilewright.targets.machine import Machine


class Builder(Stages):
    """`run` has the regions of each call, and `pack` those that run once, when weights are bound.

    `threads` is how many may share a region that a step adds on its own account.
    """

    checked = False
    """Whether illegal steps are refused by name, as they are in a user's schedule."""

    def __init__(self, memory: Memory, machine: Machine, threads: int) -> None:
        super().__init__(memory)
        self.machine, self.target, self.threads = machine, machine.target, threads
        self.run: list[Plan | Loop] = []
        self.pack: list[Plan | Loop] = []
        self.instructions: list[str] = []
        self.stored: set[str] = set()
        self._bodies = [self.run]
        self._placements: list[Callable[[Plan], None]] = []

    def plan(self, packing: bool = False) -> Plan:
        """Close the stages made so far into a parallel region, and return its plan.

        The plan takes the steps that nest, share out, unroll and vectorize them. Regions run in
        the order of their making, with a barrier between. One that is for `packing` reads only
        constants, and runs when they are bound.
        """
        memory, read = self.memory, {window for _, window, _ in self.reads}
        for stage in self.in_order:
            if isinstance(stage, InferredStage) and stage not in read:  # It is for later regions.
                scope = PER_THREAD if self.in_task else SHARED
                memory.places[stage.buffer] = Place(scope, memory.used[scope])
                memory.used[scope] += size_of(stage.buffer)
        if all(map(self.is_private, self.in_order)):
            raise UnsupportedError("call result() before plan(), or another step that stores")
        plan, placements = (CheckedPlan if self.checked else Plan)(copy(self)), self._placements
        Stages.__init__(self, self.memory)
        self._placements = []
        for place in reversed(placements):
            place(plan)
        self.add(plan, packing=packing)
        return plan

    def place(self, steps: Callable[[Plan], None]) -> None:
        """Have the next `plan()` begin with these steps, for a step that makes several stages.

        The latest go first, so that a stage is placed before those that it reads.
        """
        self._placements.append(steps)

    def add(self, *plans: Plan | Loop, packing: bool = False) -> None:
        """Put regions ahead of the one that is being made."""
        (self.pack if packing else self._bodies[-1]).extend(plans)

    @contextmanager
    def repeat(
        self,
        var: Var,
        extent: Expr | int,
        values: Mapping[Var, Expr] | None = None,
        where: Expr | None = None,
        threads: int = 1,
    ) -> Iterator[None]:
        """Run the regions made inside it for each `var` below `extent`, with no barrier.

        for var in range(extent):        # an outermost loop is shared among `threads`
            name the `values`
            if where: the regions

        They carry state from one step to the next in memory that is reserved for each thread.
        """
        body: list[Plan | Loop] = []
        resolve = self.memory.resolve
        named = {name: resolve(value) for name, value in (values or {}).items()}
        extent = extent if isinstance(extent, int) else resolve(index(extent))
        where = None if where is None else resolve(where)
        self._bodies[-1].append(Loop(var, extent, body, named, where, threads))
        self._bodies.append(body)
        yield
        self._bodies.pop()

    @property
    def in_task(self) -> bool:
        """Whether a region made now is run by one thread alone, inside `repeat`."""
        return len(self._bodies) > 1
