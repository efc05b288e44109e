"""A user's operator, traced into a declaration."""

import hashlib

from tvm import te

from tilewright.dsl.expr.canonical import canonical
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.operators import Trace, floats_in
from tilewright.problems.custom import Custom, blaming
from tilewright.problems.errors import InputError


def traced(
    problem: Custom, real: str = "float32", plain: bool = False, keeps_nan: bool = True
) -> tuple[Declaration, Declaration, Trace]:
    """The declaration as it was written, as schedules take it, and the trace of the second."""
    types = {
        name: real if not spec.type.is_integer else f"int{max(spec.type.bits, 32)}"
        for name, spec in problem.inputs.items()
    }
    given = {n: te.placeholder(t.shape, types[n], n) for n, t in placeholders(problem).items()}
    limits = {n: s.type.limits for n, s in problem.inputs.items() if s.type.is_integer}
    first, second = (Trace(given, limits, real, plain, keeps) for keeps in (False, keeps_nan))
    with blaming(function := problem.operator.function):
        written = first.run(function, dict(problem.parameters))
        second.proves_reads = first.proves_reads
        restated = canonical(written, second)
    second.types, second.is_wide = first.types, first.is_wide or second.is_wide
    return Declaration(problem, written), Declaration(problem, restated), second


def digest_of(declaration: Declaration) -> str:
    numbers = [floats_in(tensor.op.body[0]) for tensor in declaration.tensors()]
    return hashlib.sha256(f"{declaration.script()} {numbers}".encode()).hexdigest()[:16]


def declare(problem: Custom, plain: bool = False) -> Declaration:
    declaration = traced(problem)[1]
    if digest_of(declaration) != problem.digest:
        raise InputError(
            f"{problem.operator.name}, or a value that it uses, has changed since {problem} was "
            "made; call the operator again for a new problem"
        )
    return traced(problem, plain=True)[1] if plain else declaration
