"""Scales and zero points of groups of weights, packed as the weights are.

In their own layout, those of one panel lie a whole row apart for each group: the hardware does not
prefetch that, and they crowd into a few cache sets. Packed, they are [set][panel][group][column],
in their own type, a 4-bit one taking a byte.
"""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.cpu.codecs import carrier, decode
from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.gemm.frame import IterationSpace
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.expr import Expr, Tensor, guarded, map_reads, substitute, variables
from tilewright.targets.sizes import ceil_div


class PackedGroups:
    def __init__(self, frame: IterationSpace, width: int, base: str) -> None:
        self._frame, self._width = frame, width
        self._packed: dict[str, tuple[Buffer, int, Sequence[Expr]]] = {}
        op, memory = frame.pattern, frame.memory

        def reserve(tensor: Tensor, at: list[Expr]) -> None:
            run = op.run_of(*at)
            by_column = op.n.extents.keys() & variables(at)
            if run and by_column and tensor.name in op.problem.constants:
                panels = ceil_div(frame.n.bound, width)
                shape = [frame.weight_sets.extent, panels, frame.k.bound // run, width]
                type = carrier(memory.specs[tensor.name].type)
                held = memory.reserve(f"packed_{tensor.name}", shape, type, base)
                self._packed[tensor.name] = held, run, at

        map_reads([v for v in (op.b.scale, op.b.zero) if v is not None], reserve)

    def read(self, value: Expr) -> Expr:
        """The same value, from the packed copies."""

        def packed(tensor: Tensor, _: list[Expr]) -> Expr | None:
            if tensor.name not in self._packed:
                return None
            element = self._element(tensor.name, self._frame.weight_set())
            return decode(self._frame.memory.specs[tensor.name].type, element)

        return map_reads(value, packed)

    def phases(self, columns: Sequence[Axis], threads: int) -> list[Plan]:
        """`columns` are the axes of a block, its one panel, and that panel's vectors and lanes."""
        return [self._pack(name, columns, threads) for name in self._packed]

    def _element(self, name: str, weight_set: Expr) -> Expr:
        held, run, _ = self._packed[name]
        n, k = self._frame.n.index, self._frame.k.index
        return tirx.BufferLoad(held, [weight_set, n // self._width, k // run, n % self._width])

    def _pack(self, name: str, columns: Sequence[Axis], threads: int) -> Plan:
        frame, (block, panel, vector, lane) = self._frame, columns
        held, run, at = self._packed[name]
        nest, sets = Stages(frame.memory), frame.weight_sets
        bits = frame.memory.bits(name, [substitute(i, frame.weights_by_set().at) for i in at])
        place = self._element(name, sets.dim.index).indices
        axes = [sets, block, panel, *frame.k.split(g=run), vector, lane]
        store = nest.output(
            "pack", axes, tirx.BufferStore(held, guarded(lane.inside(), bits), place)
        )
        plan = Plan(nest)
        plan.parallelize(store, [sets, block], threads)
        plan.vectorize(store, lane, frame.lanes)
        return plan
