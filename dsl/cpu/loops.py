"""What a CPU schedule is given: a declaration, and the steps that make stages of it."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from tvm import tirx

from tilewright.dsl.cpu.contraction.convolution import TiledConvolution
from tilewright.dsl.cpu.contraction.steps import TiledContraction
from tilewright.dsl.cpu.declared import DeclaredStages
from tilewright.dsl.cpu.memory import Memory, PartMemory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.regions import Loop, plans_in
from tilewright.dsl.cpu.scatter import scatter, store_table
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.assignment import LEAST_SHARE, Assignment, VectorConfig, regions_for
from tilewright.dsl.cpu.stream.nest import LoopNest
from tilewright.dsl.cpu.stream.outputs import finishing
from tilewright.dsl.cpu.stream.passes import PREFETCH, Passes, main_offset, memory_order
from tilewright.dsl.expr import (
    Expr,
    Store,
    Tensor,
    reads_in,
    shape_of,
    type_of,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.indices import Extents
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.dsl.patterns.embedded import EmbeddedContraction
from tilewright.dsl.patterns.window import Window
from tilewright.problems.custom import Custom
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.places import PACKED
from tilewright.runtime.config import Config
from tilewright.targets.instructions import Mma, mmas_for
from tilewright.targets.machine import Machine


class Loops(DeclaredStages):
    """Make stages of the `declaration`, and close each parallel region of them with `plan()`.

    Regions that a step adds on its own account have the config's `threads`, if it has that knob.
    Their inner loops take `vectors` registers of elements at a time: 1, until it is assigned.
    In `passes` and `assign`, a thread takes at least a `share` of elements, by default 2048.
    """

    def __init__(self, declaration: Declaration, machine: Machine, c: Config) -> None:
        threads = int(c.get("threads", machine.threads))
        super().__init__(Memory(declaration.problem), machine, threads)
        self.declaration, self.vectors = declaration, 1
        self.share = LEAST_SHARE
        self._last: list[Plan | Loop] = []

    def contraction(
        self,
        instruction: Mma | str | None = None,
        pattern: Contraction | None = None,
        taps: bool = False,
    ) -> TiledContraction:
        """The declaration's sum of products, on the named instruction or else on the fastest.

        Whatever else the declaration reduces is computed by passes before and after. With `taps`,
        only the last summed axis is K.
        """
        pattern = pattern or self._recognised()
        count = len(pattern.k.extents) - 1 if taps else 0
        return TiledContraction(self, pattern, self._mma(instruction, pattern), count)

    def convolution(
        self,
        instruction: Mma | str | None = None,
        pattern: Contraction | None = None,
        merged: int = 0,
        wrapped: bool = False,
    ) -> TiledConvolution:
        """A contraction whose A slides along the output, with tiles of pixels from one line."""
        pattern = pattern or self._recognised()
        return TiledConvolution(self, pattern, self._mma(instruction, pattern), merged, wrapped)

    def passes(self, outputs: Iterable[str] | None = None, last: bool = False) -> None:
        """Compute the named outputs, or all, by passes over memory that all the threads share.

        This takes any declaration. Each reduction, and each small tensor that is read often, is
        stored by a parallel region of its own, and everything else is inlined.

            parallel for i: total[i] = sum(x[i, :])
            parallel for i, j: y[i, j] = x[i, j] / total[i]

        With `last`, the regions run after all others, even those that are made later.
        """
        declared = self.declaration.outputs
        chosen = declared if outputs is None else {name: declared[name] for name in outputs}
        self._add_regions(Passes(self.memory, self._vector_config).stores(chosen), last)

    def lines(self, along: bool | None = None, prefetch: int = PREFETCH) -> None:
        """Compute the outputs a line at a time, with scans and reductions in registers.

            parallel for b, d:                  # the lines: what the costliest reduction keeps
                for t: h = step(h, t); y[b, t, d] = f(h)

        This takes any declaration: what does not fit the lines is stored first, by regions of its
        own. Vectors lie `along` each line, or else across several; by default, as suits the layout.
        Rows that are gathered or lie far apart are asked for `prefetch` bytes ahead.
        """
        passes = Passes(self.memory, self._vector_config)
        passes.lines(dict(self.declaration.outputs.items()), along, prefetch)
        self.add(*passes.plans)

    def precompute(self, value: Expr, uses: int, leave: Sequence[Tensor] = ()) -> Expr:
        """Store by `passes` what a value needs, and return it as an expression that reads those.

        The value will be computed `uses` times, which decides what is worth storing. Reads of the
        tensors in `leave` stay as they are.
        """
        passes = Passes(self.memory, self._vector_config)
        value = passes.prepared(value, uses, leave)
        self.add(*passes.plans)
        return value

    def store_table(self, table: Tensor) -> None:
        """Compute a small reduction on one thread. What follows reads it from memory."""
        store_table(self, table)

    def scatter(self, threads: int = 1) -> None:
        """Make the declaration's `scatters`, if any. Their tables must have been stored.

        parallel for each new row:  cache[where the tables put it] = row
        """
        if self.declaration.scatters:
            scatter(self, self.declaration.scatters, threads)

    def assign(
        self,
        *assignments: Assignment,
        packing: bool = False,
        last: bool = False,
        threads: int | None = None,
        vectors: int | None = None,
    ) -> None:
        """Add one parallel region that makes these assignments. None may read another's result.

            parallel for each block of the result, in the order of its memory:
                for each few vectors:  name[at] = value

        Loops are merged where every access allows it, and an operand that lies the other way is
        transposed in registers. `packing` is as for `plan`, and `last` as for `passes`. `threads`
        and `vectors` stand in for the attributes of those names.
        """
        shape = VectorConfig(
            threads or self.threads, self.target.lanes, vectors or self.vectors, self.share
        )
        self._add_regions(regions_for(self.memory, assignments, shape), last, packing)

    def loop_nest(
        self, follow: Expr | Store, nodes: Sequence[Any], kept: Extents, reduced: Extents
    ) -> LoopNest:
        """The fewest, longest loops over some variables that go through memory in order.

            for n, c, h, w: y[n, c, h, w] = x[n, c, h, w] * s[c]    ->    for n, c, hw: ...

        The order is that in which `follow` lies: a store, or the largest operand of an expression.
        `nodes` are the expressions and stores that the loops will hold, or lists of them.
        """
        memory, extents = self.memory, {**kept, **reduced}
        guide = (
            follow.indices[0] if isinstance(follow, Store) else main_offset(memory, follow, extents)
        )
        return LoopNest.of(guide, memory.resolve(list(nodes)), kept, reduced)

    def pack_weights(self, window: Window) -> Expr:
        """The window's term, in which each factor that reads only constants comes from a table.

        The table is made when weights are bound. It holds decoded values, with the taps outermost
        and the rest in the order of the output.
        """
        at, memory = list(window.extents.items()), self.memory
        extents = window.taps | dict(at[d] for d in memory_order(memory.specs[window.output]))

        def packed(term: Expr) -> Expr:
            names = {tensor.name for tensor, _ in reads_in(term)}
            if not names or not names <= set(memory.problem.constants):
                return (
                    tirx.Mul(packed(term.a), packed(term.b)) if isinstance(term, tirx.Mul) else term
                )
            own = {var: size for var, size in extents.items() if var in variables(term)}
            name = f"weights{len(self.pack)}"
            memory.allocate(name, list(own.values()), type_of(term), PACKED)
            self.assign(Assignment(name, list(own), term, own), packing=True, threads=1, vectors=1)
            return memory.bits(name, list(own))

        return packed(window.term)

    def part(self, declaration: Declaration, names: Mapping[str, str]) -> "Loops":
        """For another declaration within this kernel, whose arguments have these `names` here."""
        part = copy(self)
        Stages.__init__(part, PartMemory(declaration.problem, self.memory, names))
        part.declaration, part._placements = declaration, []
        return part

    def program(self) -> CpuProgram:
        """Not public. The regions, and any that outputs still need, as for their padding."""
        if self.in_order:
            raise UnsupportedError(
                f"{self.in_order[-1].name} is in no region; call plan() after it"
            )
        run = [*self.run, *self._last, *finishing(self.memory, self._vector_config)]
        instructions = [*self.instructions, "vector" if run else "none"][0]
        return CpuProgram(self.target, self.memory, instructions, run, self.pack)

    def steps(self) -> list[str]:
        """Not public. All that has been asked for, as text that changes if the code does."""
        plans = (plan for region in (*self.pack, *self.run) for plan in plans_in(region))
        steps = [step for plan in plans for step in getattr(plan, "steps", [])]
        return [*steps, *self.instructions, *(f"{k}={n}" for k, n in self.memory.used.items() if n)]

    @property
    def _vector_config(self) -> VectorConfig:
        return VectorConfig(self.threads, self.target.lanes, self.vectors, self.share)

    def _add_regions(self, plans: Sequence[Plan | Loop], last: bool, packing: bool = False) -> None:
        if last:
            self._last += plans
        else:
            self.add(*plans, packing=packing)

    def _recognised(self) -> Contraction:
        declaration, memory = self.declaration, self.memory
        if not isinstance(declaration.problem, Custom):
            return Contraction.of(declaration)
        vectors = VectorConfig(self.threads, self.target.lanes, 4)
        embedded, before = EmbeddedContraction(declaration), Passes(memory, vectors)
        pattern, total = embedded.contraction(before.prepared), embedded.total
        self.add(*before.plans)
        if not embedded.fused:
            memory.allocate(total.name, shape_of(total), str(total.dtype))
            self._last = Passes(memory, vectors).stores(declaration.outputs)
        return pattern

    def _mma(self, wanted: Mma | str | None, op: Contraction) -> Mma:
        if isinstance(wanted, Mma):
            return wanted
        a, b = (f.type or (DType.S32 if f.is_integer else DType.F32) for f in (op.a, op.b))
        groups = op.run_of(op.a.scale, op.b.scale), op.run_of(op.a.zero, op.b.zero)
        if None in (op.a.type, op.b.type):  # A computed factor has no narrow form.
            groups = groups[0], 1
        legal = mmas_for(self.target, a, b, op.problem.attributes.fpmath, *groups)
        if found := [mma for mma in legal if wanted in (None, mma.name)]:
            return found[0]
        names = ", ".join(mma.name for mma in legal)
        raise UnsupportedError(f"{wanted} cannot multiply {a} by {b} on {self.target}; use {names}")
