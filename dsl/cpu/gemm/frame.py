"""A contraction laid over four dimensions: batch, rows, columns and depth."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.gemm.operand import Operand
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.expr import Expr, Var, substitute, variables
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.targets.instructions import Mma


class IterationSpace:
    """What the stages of all phases share, whatever their blocking.

    The first `taps` summed axes are loops of their own; the others together are the `depth`.
    """

    def __init__(
        self,
        op: Contraction,
        memory: Memory,
        dot: Mma,
        lanes: int,
        taps: int = 0,
        runtime_rows: Var | None = None,
    ) -> None:
        self.pattern, self.memory, self.mma, self.lanes = op, memory, dot, lanes
        summed = list(op.k.extents.items())
        tap_axes, depth_axes = Axes(dict(summed[:taps])), Axes(dict(summed[taps:]))
        self.batch = Dim("b", op.batch.size).whole()
        self.m = Dim("m", op.m.size if runtime_rows is None else runtime_rows)
        self.n = Dim("n", op.n.size)
        self.k = Dim("k", depth_axes.size)
        self.taps = [Dim(f"t{i}", size).whole() for i, size in enumerate(tap_axes.extents.values())]
        self.terms = op.k.size
        self.at = {
            **op.batch.at(self.batch.dim.index),
            **(
                op.m.at(self.m.index)
                if runtime_rows is None
                else dict.fromkeys(op.m.extents, self.m.index)
            ),
            **op.n.at(self.n.index),
            **depth_axes.at(self.k.index),
            **{var: tap.dim.index for var, tap in zip(tap_axes.extents, self.taps, strict=True)},
        }
        self.a = Operand(memory, op.a, self.at, dot.a)
        self.b = Operand(memory, op.b, self.at, dot.b)
        self.group = op.run_of(op.a.scale, op.a.zero, op.b.scale, op.b.zero)

        # Weights may be the same for some of the batch axes.
        own = variables(op.b.unscaled())
        self._weight_batch = Axes({v: n for v, n in op.batch.extents.items() if v in own})
        self.weight_sets = Dim("w", self._weight_batch.size).whole()

    def weight_set(self) -> Expr:
        """Which set of weights the current batch has."""
        return substitute(self._weight_batch.flat(), self.at)

    def weights_by_set(self) -> Operand:
        """The right operand, located by `weight_sets` instead of by the batch."""
        return replace(self.b, at=self.at | self._weight_batch.at(self.weight_sets.dim.index))

    def further(self, value: Expr, steps: Expr | int) -> Expr:
        """An expression so many steps further along the depth."""
        return substitute(value, {self.k.index: self.k.index + steps})

    def groups(self) -> Sequence[Axis]:
        """The depth as quantization groups, and the elements of one."""
        return self.k.split(gg=self.group or self.k.bound, gk=1)
