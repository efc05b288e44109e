"""Joining two of a graph's products into one kernel, where the first only gates the second."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.problems.attributes import Attributes, BinaryOp, EltwiseOp, GateOp
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.network import Step
from tilewright.problems.places import SHARED, At
from tilewright.problems.sizes import generic
from tilewright.schedules.gpu.shape import HALVES

# A gated kernel does not split K, so it needs enough tiles for the multiprocessors without that.
_LEAST_COLUMNS, _LEAST_ELEMENTS = 4096, 1 << 19


def with_gates(steps: Sequence[Step]) -> tuple[Step, ...]:
    joined: list[Step] = []
    for position, step in enumerate(steps):
        if joined and (pair := _gated(joined[-1], step, steps[position + 1 :])):
            joined[-1] = pair
        else:
            joined.append(step)
    return tuple(joined)


def _gated(first: Step, second: Step, later: Sequence[Step]) -> Step | None:
    gate, main = first.problem, second.problem
    if type(gate) is not Matmul or type(main) is not Matmul or first.constant or second.constant:
        return None
    theirs, ours, ops = dict(first.places), dict(second.places), list(main.attributes.post_ops)
    alike = (gate.src, gate.wei, gate.dst.shape) == (main.src, main.wei, main.dst.shape)
    bare = gate.inputs.keys() == {"src", "wei"} and theirs["src"] == ours["src"]
    bare &= replace(main.attributes, post_ops=()) == Attributes() and "gate" not in ours
    wide = (
        generic(main.dst.shape[-1]) >= _LEAST_COLUMNS or generic(main.dst.span) >= _LEAST_ELEMENTS
    )
    if not (alike and bare and wide and main.src.type is main.wei.type in HALVES):
        return None
    match [name for name, at in ours.items() if at == theirs["dst"]], gate.attributes.post_ops:
        case [name], [] | [EltwiseOp()] if main.inputs.get(name) == gate.dst:
            op = ops[position := int(name[7:])] if name[7:].isdigit() else None
        case _:
            return None
    multiplies = isinstance(op, BinaryOp) and op.alg == "mul" and theirs["wei"].base != SHARED
    if not multiplies or _is_read(theirs["dst"], gate.dst.nbytes, later):
        return None
    ops[position] = GateOp(*(op for op in gate.attributes.post_ops if isinstance(op, EltwiseOp)))
    problem = replace(main, attributes=replace(main.attributes, post_ops=tuple(ops)))
    del ours[name]
    return replace(second, problem=problem, places=(*ours.items(), ("gate", theirs["wei"])))


def _is_read(place: At, size: int, steps: Sequence[Step]) -> bool:
    """Whether a tensor is a result, or some step reads it before its memory is used again."""

    def overlaps(at: At, nbytes: int) -> bool:
        assert isinstance(at.offset, int) and isinstance(place.offset, int)
        start = generic(at.offset) - generic(place.offset)
        return at.base == place.base and -generic(nbytes) < start < generic(size)

    for step in steps if place.base == SHARED else ():
        specs = {**step.problem.outputs, **step.problem.inputs}
        if touched := {name for name, at in step.places if overlaps(at, specs[name].nbytes)}:
            return bool(touched & step.problem.inputs.keys())
    return place.base != SHARED
