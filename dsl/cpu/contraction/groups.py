"""Scales and zero points of groups of weights, packed as the weights are.

In their own layout, those of one panel lie a whole row apart for each group: the hardware does not
prefetch that, and they crowd into a few cache sets. Packed, they are [set][panel][group][column],
in their own type, a 4-bit one taking a byte.
"""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.cpu.codecs import carrier, decode
from tilewright.dsl.cpu.contraction.iteration import IterationSpace
from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.expr import Expr, Load, Tensor, guarded, map_reads, substitute, variables
from tilewright.targets.sizes import ceil_div


class PackedGroups:
    def __init__(self, op: IterationSpace, width: int, scope: str) -> None:
        self._op, self._width = op, width
        self._packed: dict[str, tuple[Buffer, int, Sequence[Expr]]] = {}
        pattern, memory = op.pattern, op.memory

        def reserve(tensor: Tensor, at: list[Expr]) -> None:
            run = pattern.run_of(*at)
            by_column = pattern.n.extents.keys() & variables(at)
            if run and by_column and tensor.name in pattern.problem.constants:
                panels = ceil_div(op.n.bound, width)
                shape = [op.weight_sets.extent, panels, op.k.bound // run, width]
                type = carrier(memory.specs[tensor.name].type)
                held = memory.reserve(f"packed_{tensor.name}", shape, type, scope)
                self._packed[tensor.name] = held, run, at

        map_reads([v for v in (pattern.b.scale, pattern.b.zero) if v is not None], reserve)

    def read(self, value: Expr) -> Expr:
        """The same value, from the packed copies."""

        def packed(tensor: Tensor, _: list[Expr]) -> Expr | None:
            if tensor.name not in self._packed:
                return None
            element = self._element(tensor.name, self._op.weight_set())
            return decode(self._op.memory.specs[tensor.name].type, element)

        return map_reads(value, packed)

    def regions(self, columns: Sequence[Axis], threads: int) -> list[Plan]:
        """`columns` are the axes of a block, its one panel, and that panel's vectors and lanes."""
        return [self._pack(name, columns, threads) for name in self._packed]

    def _element(self, name: str, weight_set: Expr) -> Load:
        held, run, _ = self._packed[name]
        n, k = self._op.n.index, self._op.k.index
        return tirx.BufferLoad(held, [weight_set, n // self._width, k // run, n % self._width])

    def _pack(self, name: str, columns: Sequence[Axis], threads: int) -> Plan:
        op, (block, panel, vector, lane) = self._op, columns
        held, run, at = self._packed[name]
        stages, sets = Stages(op.memory), op.weight_sets
        bits = op.memory.bits(name, [substitute(i, op.weights_by_set().at) for i in at])
        place = self._element(name, sets.dim.index).indices
        axes = [sets, block, panel, *op.k.split(g=run), vector, lane]
        store = stages.output(
            "pack", axes, tirx.BufferStore(held, guarded(lane.inside(), bits), place)
        )
        plan = Plan(stages)
        plan.parallelize(store, [sets, block], threads)
        plan.vectorize(store, lane, op.mma.n)
        return plan
