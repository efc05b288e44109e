"""A contraction's iteration space, and the loops that a schedule cuts it into."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tilewright.dsl.cpu.builder import Builder
from tilewright.dsl.cpu.contraction.operand import Operand
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.intrinsics.words import element_type
from tilewright.dsl.expr import Expr, substitute, variables
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.problems.errors import UnsupportedError
from tilewright.targets.instructions import Mma


class IterationSpace:
    """`batch` products of `a`, which is `m` x `k`, by `b`, which is `k` x `n`.

    The first `taps` summed axes are loops of their own, and the others together are `k`. Zero
    points and scales stay the same over each `group` of K, which is 0 if they do over all of it.
    """

    lines: Dim | None = None
    is_output: Expr | None = None
    """Not public. Whether the current row of M has an output, if some are idle."""

    def __init__(
        self,
        loops: Builder,
        pattern: Contraction,
        mma: Mma,
        taps: int = 0,
    ) -> None:
        self.loops, self.memory, self.pattern = loops, loops.memory, pattern
        self.mma = mma.on(loops.target)
        self.sum_type = element_type(mma.accumulator)
        loops.instructions.append(mma.name)
        summed = list(pattern.k.extents.items())
        tap_axes, k_axes = Axes(dict(summed[:taps])), Axes(dict(summed[taps:]))
        self.batch = Dim("batch", pattern.batch.size).whole()
        self.m = Dim("m", pattern.m.size)
        self.n = Dim("n", pattern.n.size)
        self.k = Dim("k", k_axes.size)
        self.taps = [Dim(f"t{i}", size).whole() for i, size in enumerate(tap_axes.extents.values())]
        self.at = {
            **pattern.batch.at(self.batch.dim.index),
            **pattern.m.at(self.m.index),
            **pattern.n.at(self.n.index),
            **k_axes.at(self.k.index),
            **{var: tap.dim.index for var, tap in zip(tap_axes.extents, self.taps, strict=True)},
        }
        self.a = Operand(self.memory, pattern.a, self.at, mma.a)
        self.b = Operand(self.memory, pattern.b, self.at, mma.b)
        a, b = pattern.a, pattern.b
        self.group = pattern.run_of(a.scale, a.zero, b.scale, b.zero)

        # B may be the same for some of the batch axes.
        own = variables(b.unscaled())
        self._weight_batch = Axes({v: n for v, n in pattern.batch.extents.items() if v in own})
        self.weight_sets = Dim("w", self._weight_batch.size).whole()

    @property
    def a_needs_copy(self) -> bool:
        """Whether A must go through `cache_read`. Tile registers load it in place only if memory
        holds whole tiles: evenly spaced rows of the instruction's type, with no padding."""
        a, mma = self.a, self.mma
        if not mma.has_tile_registers:
            return mma.uses_tiles
        whole = self.m.least >= mma.m and not self.k.remainders(mma.k) and a.inside is None
        return not (whole and a.is_stored and a.lies_along(self.k) and a.stride(self.m) > 0)

    def weight_set(self) -> Expr:
        """Which of the distinct matrices of B the current batch has."""
        return substitute(self._weight_batch.flat(), self.at)

    def weights_by_set(self) -> Operand:
        """B, located by `weight_sets` instead of by the batch."""
        return replace(self.b, at=self.at | self._weight_batch.at(self.weight_sets.dim.index))

    def further(self, value: Expr, steps: Expr | int) -> Expr:
        """An expression so many steps further along K."""
        return substitute(value, {self.k.index: self.k.index + steps})


class Tile:
    """A schedule's axes by their roles, and those that quantization and the instruction add.

    Each of M, N and K has a block (`mo`), a register tile (`mt`) and the instruction's step (`mi`).
    An image's lines have a block `lo` and a `line`. `g` counts quantization groups in a block of K.
    Within one instruction run the `lane`s and, on tile registers, a `row` and a `k_group`.
    """

    def __init__(self, op: IterationSpace, order: Sequence[Axis]) -> None:
        mma = op.mma
        self.mo, self.mt, self.mi = _levels(order, op.m, mma.m, "mma.m")
        self.no, self.nt, self.ni = _levels(order, op.n, mma.n, "mma.n")
        self.ko, self.kt, self.ki = _levels(order, op.k, mma.k, "mma.k")
        lines = [axis for axis in order if axis.dim is op.lines]
        self.lo, self.line = lines[:1], lines[1:]
        blocks = [op.batch, *self.lo, self.mo, self.no, self.ko]
        self.outer = [*blocks, *self.line, self.mt, self.nt]
        inner = [*op.taps, self.kt, self.ki, self.mi, self.ni]
        self.order = list(order)
        first, rest = order[: len(self.outer)], order[len(self.outer) :]
        if (Counter(first), Counter(rest)) != (Counter(self.outer), Counter(inner)):
            outside, inside = (", ".join(a.name for a in axes) for axes in (self.outer, inner))
            raise UnsupportedError(
                f"the order must have the loops over tiles ({outside}), then those within a tile "
                f"({inside}), each once"
            )
        group = op.group or self.ko.unit
        if self.ko.unit % group or group % self.kt.unit:
            raise UnsupportedError(
                f"scales and zero points change every {group} steps of K, which must be a multiple "
                f"of {self.kt.name}={self.kt.unit} and divide {self.ko.name}={self.ko.unit}"
            )
        self.g = self.kt.enclose("g", group)
        self.lane = self.ni.lanes()
        self.row = [self.mi.within("row")] if mma.uses_tiles else []
        self.k_group = [self.ki.within("k_group", mma.k_pack, mma.k_groups)] if self.row else []
        self.steps = [self.g, *op.taps, self.kt, self.ki]
        self.strip = [axis for axis in self.outer if axis.dim is not op.n]
        """The axes that pick a tile's rows."""

    def level(self, axis: Axis) -> Axis:
        """The loop at which to place a stage. A K that is not blocked has no loop `ko`."""
        if axis not in self.outer:
            names = ", ".join(each.name for each in self.outer)
            raise UnsupportedError(f"at= takes a loop outside the register tile: {names}")
        position = self.order.index(axis)
        return self.order[position - 1] if axis is self.ko and axis.extent == 1 else axis


def _levels(order: Sequence[Axis], dim: Dim, step: int, named: str) -> list[Axis]:
    axes = [axis for axis in order if isinstance(axis, Axis) and axis.dim is dim]
    name = dim.index.name
    chained = [axis.parent for axis in axes] == [None, *axes[:-1]]
    if not (
        chained
        and [a.is_specialized for a in axes] == [False, True, False]
        and axes[2].unit == step
    ):
        raise UnsupportedError(
            f"the order must have three axes of {name}, outermost first, as from "
            f'op.{name}.split("{name}t", {name}o=..., {name}t=..., {name}i={named})'
        )
    return axes
