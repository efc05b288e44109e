"""Plain grids, each of which computes one tensor and stores it."""

from collections.abc import Sequence
from math import gcd, prod

from tvm import ir, tirx

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.evaluate import VECTOR_BITS, Evaluator, is_contiguous, offset_of
from tilewright.dsl.cuda.grid import Grid, Place
from tilewright.dsl.cuda.ir import WARP, Registers, all_of, cast, let, loop, unravel, when
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    as_read,
    element,
    find,
    inline,
    shape_of,
    type_of,
)
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec

_STORED = {"float32": DType.F32, "float64": DType.F64, "int32": DType.S32, INDEX: DType.S32}
_THREADS_PER_PROCESSOR = 2048


def axes_of(tensor: Tensor) -> list[Var]:
    return [tirx.Var(f"i{d}", INDEX) for d in range(tensor.ndim)]


def widest(program: CudaProgram, node: Expr, *also: TensorSpec) -> int:
    """How many lanes fill a vector of the largest tensor that an expression reads."""
    reads = (read[0] for call in find(node, ir.Call) if (read := as_read(call)))
    specs = [program.places[t.name if t.name in program.places else t].spec for t in reads]
    largest = max([*specs, *also], key=lambda spec: spec.nbytes, default=None)
    return VECTOR_BITS // max(8, largest.type.bits) if largest else 1


def store_elements(
    program: CudaProgram,
    tensor: Tensor,
    place: Place,
    threads: int = 256,
    vectors: int = 1,
    packs: bool = False,
) -> None:
    """Each thread computes a few `vectors` of up to 16 bytes. Padding of blocks gets zeros."""
    spec, at = place.spec, axes_of(tensor)
    value, order = inline(tensor(*at)), list(spec.order)
    padded = [count * spec.layout.block(d) for d, count in enumerate(spec.outer_shape)]
    if spec.layout.blocks:
        order.append(order.pop(order.index(spec.layout.blocks[-1][0])))
        inside = all_of(*(at[d] < n if n < padded[d] else True for d, n in enumerate(spec.shape)))
        value = tirx.if_then_else(inside, value, tirx.const(0, type_of(value)))
    order.sort(key=lambda d: padded[d] > 1)
    var, sizes = at[order[-1]], [padded[d] for d in order]
    lanes = gcd(sizes[-1], widest(program, value, spec))
    while lanes > 1 and not is_contiguous(spec, at, var, lanes):
        lanes //= 2
    count = prod(sizes) // lanes
    if not count:
        return
    with program.grid(-(-count // (threads * vectors)), threads, packs) as grid:
        evaluate = program.evaluator(grid)
        grid.admit_next()
        grid.await_inputs()
        first = cast(evaluate.index_type, grid.block) * (threads * vectors) + grid.thread
        loaded = []
        for vector in range(vectors):  # All loads come first, to be in flight together.
            position = first + vector * threads
            *outer, inner = unravel(
                tirx.min(position, count - 1), [*sizes[:-1], sizes[-1] // lanes]
            )
            known = {at[d]: let(i) for d, i in zip(order, [*outer, inner * lanes], strict=True)}
            loaded.append((position, evaluate.lanes(value, known, var, lanes)))
        for position, each in loaded:
            with when(position < count):
                values = [let(evaluate(value, known)) for known in each]
                evaluate.store(place, let(evaluate(offset_of(spec, at), each[0])), values)


def store_reduction(program: CudaProgram, tensor: Tensor, threads: int = 256) -> None:
    """Compute a reduction into scratch memory, with a team of threads for each element."""
    if tensor in program.places:
        return
    shape, at = shape_of(tensor), axes_of(tensor)
    results = [tensor.op.output(i) for i in range(tensor.op.num_outputs)]
    for result in results:
        spec = TensorSpec.plain(shape, _STORED[str(result.dtype)])
        program.places[result] = program.allocate(spec)
    if not (count := prod(shape)):
        return
    reduction = Reduction(program, element(tensor, at))
    team = reduction.team_size(count, threads)
    with program.grid(-(-count * team // threads), threads) as grid:
        evaluate = program.evaluator(grid)
        grid.admit_next()
        grid.await_inputs()
        position = cast(evaluate.index_type, grid.block) * (threads // team) + grid.thread // team
        index = unravel(tirx.min(position, count - 1), shape)
        known = {var: let(i) for var, i in zip(at, index, strict=True)}
        totals = reduction.start(evaluate)
        with loop(cast(evaluate.index_type, grid.thread % team), reduction.steps, team, 4) as step:
            for lane in reduction.load(evaluate, known, step):
                reduction.add(evaluate, totals, lane)
        reduction.share(evaluate, totals, team)
        with when(tirx.all(position < count, grid.thread % team == 0)):
            for result, total in zip(results, totals, strict=True):
                evaluate.store(program.places[result], position, [total[0]])


class Reduction:
    """A `Reduce`, walked in `steps` vectors of `lanes` along whichever axis is contiguous."""

    def __init__(self, program: CudaProgram, node: Expr) -> None:
        self._machine, self._combiner = program.machine, node.combiner
        self._condition = inline(node.condition)
        self._terms = [inline(term) for term in node.source]
        self._extents = {axis.var: int(axis.dom.extent) for axis in node.axis}
        self.lanes, self._along = 1, list(self._extents)[-1]
        probe = Evaluator(Grid("", 0, 0), program.places, INDEX)
        free = dict.fromkeys(find(self._terms[0], tirx.Var))
        for var, extent in self._extents.items():
            lanes = gcd(extent, widest(program, self._terms[0]))
            if lanes > self.lanes and probe.vector_reads(self._terms[0], free, var, lanes):
                self.lanes, self._along = lanes, var
        self._extents[self._along] = self._extents.pop(self._along) // self.lanes
        self.steps = prod(self._extents.values())

    def team_size(self, count: int, threads: int) -> int:
        """Enough threads for each of `count` results to fill the GPU and, where the terms lie
        side by side, to read whole cache lines."""
        filling = self._machine.threads * _THREADS_PER_PROCESSOR // count
        wanted = min(max(filling, 8 if self.lanes > 1 else 1), self.steps // 2, threads)
        return 1 << max(wanted, 1).bit_length() - 1

    def start(self, evaluate: Evaluator) -> list[Registers]:
        return [Registers.of([evaluate(zero, {})]) for zero in self._combiner.identity_element]

    def load(
        self, evaluate: Evaluator, known: dict[Expr, Expr], step: Expr
    ) -> list[dict[Expr, Expr]]:
        *outer, inner = unravel(step, list(self._extents.values()))
        index = zip(self._extents, [*outer, inner * self.lanes], strict=True)
        known = known | {var: let(i) for var, i in index}
        return evaluate.lanes(self._terms[0], known, self._along, self.lanes)

    def add(
        self, evaluate: Evaluator, totals: Sequence[Registers], known: dict[Expr, Expr]
    ) -> None:
        always = isinstance(self._condition, tirx.IntImm)
        with when(True if always else evaluate(self._condition, known)):
            self._combine(evaluate, totals, [let(evaluate(term, known)) for term in self._terms])

    def share(self, evaluate: Evaluator, totals: Sequence[Registers], team: int) -> None:
        """Combine the totals of a team, a power of two, leaving the same result in each thread."""
        grid = evaluate.grid
        self._butterfly(evaluate, totals, min(team, WARP))
        if (warps := team // WARP) > 1:
            slots = [grid.shared(8 * grid.threads // WARP) for _ in totals]
            with when(grid.lane == 0):
                for slot, total in zip(slots, totals, strict=True):
                    ptx.run(
                        f"st.shared.b{total.type[-2:]} [%0], %1", slot + 8 * grid.warp, total[0]
                    )
            ptx.sync_block()
            other = grid.warp // warps * warps + grid.lane % warps
            for slot, total in zip(slots, totals, strict=True):
                text = f"ld.shared.b{total.type[-2:]} %0, [%1]"
                ptx.run(text, slot + 8 * other, writes=[total[0]])
            self._butterfly(evaluate, totals, warps)
        if team > 1:  # A combiner need not round alike with its operands swapped.
            for total in totals:
                total[0] = ptx.shuffle(total[0], grid.lane // team * team, "idx")

    def _butterfly(self, evaluate: Evaluator, totals: Sequence[Registers], lanes: int) -> None:
        for bit in range(lanes.bit_length() - 1):
            self._combine(evaluate, totals, [ptx.shuffle(total[0], 1 << bit) for total in totals])

    def _combine(
        self, evaluate: Evaluator, totals: Sequence[Registers], terms: Sequence[Expr]
    ) -> None:
        operands = [*self._combiner.lhs, *self._combiner.rhs]
        known = dict(zip(operands, [*(total[0] for total in totals), *terms], strict=True))
        combined = [let(evaluate(result, known)) for result in self._combiner.result]
        for total, value in zip(totals, combined, strict=True):
            total[0] = value
