"""Plain grids, each of which computes one tensor and stores it."""

from math import gcd, prod

from tvm import tirx

from tilewright.dsl.cuda.evaluate import is_contiguous, offset_of
from tilewright.dsl.cuda.grid import GlobalTensor
from tilewright.dsl.cuda.ir import all_of, cast, let, loop, unravel, when
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.reductions import GridReduction, Totals, expanded, scaled, widest
from tilewright.dsl.expr import INDEX, Tensor, Var, element, shape_of, type_of
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import Layout, TensorSpec

_STORED = {"float32": DType.F32, "float64": DType.F64, "int32": DType.S32, INDEX: DType.S32}


def axes_of(tensor: Tensor) -> list[Var]:
    return [tirx.Var(f"i{d}", INDEX) for d in range(tensor.ndim)]


def store_elements(
    program: CudaProgram,
    tensor: Tensor,
    place: GlobalTensor,
    threads: int = 256,
    vectors: int = 1,
    packs: bool = False,
) -> None:
    """Each thread computes a few `vectors` of up to 16 bytes. Padding of blocks gets zeros."""
    spec, at = place.spec, axes_of(tensor)
    value, order = expanded(program, tensor(*at)), list(spec.order)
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


def store_values(program: CudaProgram, tensor: Tensor, threads: int = 256) -> None:
    """Compute a tensor into scratch memory, for later grids to read."""
    place = program.allocate(TensorSpec.plain(shape_of(tensor), _STORED[str(tensor.dtype)]))
    store_elements(program, tensor, place, threads)
    program.places[tensor] = place


def store_reduction(program: CudaProgram, tensor: Tensor, threads: int = 256) -> None:
    """Compute a reduction into scratch memory, with a team of threads for each element."""
    if tensor in program.places:
        return
    shape, at = shape_of(tensor), axes_of(tensor)
    reduction = GridReduction(program, element(tensor, at))
    order = reduction.in_memory_order(at)
    results = [tensor.op.output(i) for i in range(tensor.op.num_outputs)]
    for result in results:
        spec = TensorSpec(shape, _STORED[str(result.dtype)], Layout.dense(shape, order))
        program.places[result] = program.allocate(spec)
    if not (count := prod(shape)):
        return
    team = reduction.team_size(count, threads)
    with program.grid(-(-count * team // threads), threads) as grid:
        evaluate = program.evaluator(grid)
        grid.admit_next()
        grid.await_inputs()
        position = cast(evaluate.index_type, grid.block) * (threads // team) + grid.thread // team
        index = unravel(tirx.min(position, count - 1), [shape[d] for d in order])
        known = {at[d]: let(i) for d, i in zip(order, index, strict=True)}
        totals = Totals(evaluate, reduction.combiner)
        with loop(cast(evaluate.index_type, grid.thread % team), reduction.steps, team, 4) as step:
            for lane in reduction.load(evaluate, known, step):
                totals.add([evaluate(term, lane) for term in reduction.terms])
        totals.share(team)
        with when(tirx.all(position < count, grid.thread % team == 0)):
            for result, total in zip(results, totals.values, strict=True):
                value = scaled(total, *(evaluate(scale, known) for scale in reduction.scales))
                evaluate.store(program.places[result], position, [value])
