"""A declaration as rows: reductions that all run along the same dimensions, and what reads them.

    max, total, norm        statistics: one value for each row
    probabilities           a whole row, which may be kept if it is costly and read twice
    dst                     the first output

Each statistic keeps the rank of dst, so a row is the box of elements that one of them covers.
"""

from dataclasses import dataclass
from math import prod
from typing import Literal

from tvm import ir, tirx

from tilewright.dsl.expr import (
    TRANSCENDENTALS,
    Expr,
    Tensor,
    Var,
    as_read,
    called,
    constant_of,
    element,
    find,
    index,
    inline,
    is_reduction,
    map_reads,
    shape_of,
    substitute,
    term_in,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.indices import tidied, variables_for
from tilewright.dsl.expr.reductions import Reducer, extents_of, is_carried, reducer_of
from tilewright.dsl.patterns.matching import refusal, require, same, unguarded_reads


@dataclass(frozen=True)
class RowValue:
    """A tensor that is computed once, and that later expressions read as the variable `var`.

    A statistic is `per_row`. If it is a `reduction`, then `value` is its term.
    """

    var: Var
    value: Expr
    per_row: bool
    reduction: Expr | None

    @property
    def reducer(self) -> Reducer | None:
        """The operation that combines the terms, if it is a reduction."""
        return None if self.reduction is None else reducer_of(self.reduction)


class Rows:
    """A declaration in terms of the variables `rows`, which choose a row, and those `along` one.

    `values` are the tensors to `keep`, each after those that it reads; all others are inlined. They
    are the "reductions", or all the "statistics", or those and the "costly" rows that are read
    twice. The first `output` is `result` at the indices `at`, and may be `per_row`. Each other
    output has one element for each row, and `saved` gives its indices and value. Rows run along
    `axis`, if that is given, and otherwise as the first reduction does.
    """

    def __init__(
        self,
        declaration: Declaration,
        keep: Literal["reductions", "statistics", "costly"] = "statistics",
        axis: int | None = None,
    ) -> None:
        tensors, ((self.output, dst), *others) = declaration.tensors(), declaration.outputs.items()
        require(not any(map(is_carried, tensors)), "nothing is a scan or a fold")
        if axis is not None:
            shape = tuple(1 if d == axis else size for d, size in enumerate(shape_of(dst)))
            lengths = [shape_of(dst)[axis]]
        elif first := [t for t in tensors if is_reduction(t) and t.ndim == dst.ndim]:
            shape, lengths = shape_of(first[0]), list(extents_of(first[0].op.body[0]).values())
        else:
            raise refusal(f"a reduction has the rank of {self.output}")
        self.rows, self.along = (
            variables_for(shape),
            variables_for([n for n in lengths if n not in (0, 1)]),
        )
        pairs = [(n, size) for n, size in zip(shape, shape_of(dst), strict=True) if size != n]
        box = [None if size % n else size // n for n, size in pairs]
        require(box in ([], list(self.along.values())), "reductions run along whole rows")
        self._shape, self.per_row, steps = shape, not box, iter(self.along)
        self.at = [
            row if size == n else next(steps) if n == 1 else row * (size // n) + next(steps)
            for (row, n), size in zip(self.rows.items(), shape_of(dst), strict=True)
        ]

        def is_kept(tensor: Tensor) -> bool:
            is_output = tensor in declaration.outputs.values()
            if is_reduction(tensor) or is_output or keep == "reductions":
                return is_reduction(tensor)
            if shape_of(tensor) == shape:
                return as_read(tensor.op.body[0]) is None
            readers = sum(tensor in list(other.op.input_tensors) for other in tensors)
            return keep == "costly" and readers > 1 and _is_costly(tensor)

        self._vars = {t: tirx.Var(t.name, str(t.dtype)) for t in tensors if is_kept(t)}
        self.values = [self._value(tensor) for tensor in self._vars]
        self.result = self._named(dst.name, dst(*self.at))
        self.saved = {name: self._saved(tensor) for name, tensor in others}

    def shared_reads(self, values: list[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The elements of whole-row inputs that the statistics read, or else the first that the
        result does, and some values with one node for each of those elements.

        A schedule that holds a row in registers can then load each element once.
        """
        extents, held = self.rows | self.along, list[Expr]()

        def shared(read: Expr) -> Expr | None:
            return next((other for other in held if same(read, other, extents)), None)

        def wholes(value: Expr) -> list[Expr]:
            size = prod(extents.values())
            return [t(*at) for t, at in unguarded_reads(value) if prod(shape_of(t)) == size]

        for read in [r for each in self.values for r in wholes(each.value)] or wholes(self.result)[
            :1
        ]:
            held += [read] if shared(read) is None else []
        return held, [map_reads(value, lambda t, at: shared(t(*at))) for value in values]

    def _place(self, tensor: Tensor) -> list[Expr]:
        return list(self.rows) if shape_of(tensor) == self._shape else self.at

    def _value(self, tensor: Tensor) -> RowValue:
        per_row, reduction = shape_of(tensor) == self._shape, None
        same_rows = f"{tensor.name} runs along the same rows"
        require(per_row or not is_reduction(tensor), same_rows)
        value = element(tensor, self._place(tensor))
        if is_reduction(tensor):
            reduction, over = (
                value,
                {var: n for var, n in extents_of(value).items() if n not in (0, 1)},
            )
            require(list(over.values()) == list(self.along.values()), same_rows)
            moved = dict.fromkeys(extents_of(value), index(0))
            value = substitute(term_in(value), moved | dict(zip(over, self.along, strict=True)))
        return RowValue(self._vars[tensor], self._named(tensor.name, value), per_row, reduction)

    def _saved(self, tensor: Tensor) -> tuple[list[Expr], Expr]:
        rows = [var for var, size in self.rows.items() if size not in (0, 1)]
        fits = [size for size in shape_of(tensor) if size not in (0, 1)] == [
            self.rows[var] for var in rows
        ]
        require(fits, f"{tensor.name} has one element for each row")
        at = [rows.pop(0) if size not in (0, 1) else index(0) for size in shape_of(tensor)]
        return at, self._named(tensor.name, tensor(*at))

    def _named(self, reader: str, value: Expr) -> Expr:
        """The value, with a variable for each kept tensor that it reads."""

        def named(source: Tensor, at: list[Expr]) -> Expr | None:
            if source not in self._vars:
                return None
            gaps = [a - b for a, b in zip(at, self._place(source), strict=True)]
            own = all(constant_of(gap) == 0 for gap in tidied(gaps, self.rows | self.along))
            require(own, f"{reader} reads {source.name} only in its own row")
            return self._vars[source]

        return map_reads(inline(value, self._vars.__contains__), named)


def _is_costly(tensor: Tensor) -> bool:
    return any(called(call) in TRANSCENDENTALS for call in find(tensor.op.body[0], ir.Call))
