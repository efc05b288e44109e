"""Which of the sums that a thread holds are kept by a mask, as a bit for each."""

from collections.abc import Callable, Sequence
from operator import and_, invert, or_

from tvm import tirx

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.fragments import Fragments
from tilewright.dsl.expr import Expr, cast
from tilewright.dsl.expr.intervals import operands_of
from tilewright.dsl.gpu.statements import Registers, bind, select, word
from tilewright.dsl.gpu.tiles import TileOrigin
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.dsl.patterns.logits import bound_on
from tilewright.problems.sizes import Size

_WORD, _ALL = 32, 0xFFFFFFFF
_OF_ROW = 0x33333333, 0xCCCCCCCC  # Of each 8 columns, a thread has 2 in each of two rows.
_FAR = 1024
_LOGIC: dict[str, Callable[..., Expr]] = {"And": and_, "Or": or_, "Not": invert}


class FragmentMask:
    """A bit for each of a thread's `sums` in the tile at an origin. At first, all are kept.

    It does not read the sums, so it can be made while they are under way. A bound on the column
    costs a shift for each row. Any other condition is evaluated at each sum.
    """

    def __init__(
        self, fragments: Fragments, op: Contraction, sums: Registers, origin: TileOrigin
    ) -> None:
        self._fragments, self._op, self._sums, self._origin = fragments, op, sums, origin
        self._firsts = range(0, len(sums), _WORD)
        self._bits, self._keeps_all = Registers(len(self._firsts), "uint32", word(_ALL)), True

    def keep_from(self, start: Callable[[Expr], Expr]) -> None:
        """Only the columns from `start(row)` on."""
        self._keep(self._from(self._distances(start)))

    def keep_before(self, end: Callable[[Expr], Expr]) -> None:
        """Only the columns before `end(row)`."""
        self._keep([~bits for bits in self._from(self._distances(end))])

    def keep_where(self, condition: Expr) -> None:
        """Only where a condition of the output's axes holds. Past the last column, anything may.
        The origin's column must be a multiple of the tile's width."""
        self._keep(self._where(condition))

    def fill(self, value: Expr) -> None:
        """Give that value to the sums that are not kept."""
        for i in () if self._keeps_all else range(len(self._sums)):
            is_kept = self._bits[i // _WORD] & word(1 << i % _WORD) != word(0)
            self._sums[i] = select(is_kept, self._sums[i], cast(value, self._sums.type))

    def _keep(self, words: Sequence[Expr]) -> None:
        self._keeps_all = False
        for i, bits in enumerate(words):
            self._bits[i] &= bits
        ptx.run("", updates=[*self._bits])  # Or the compiler would undo the packing.

    def _distances(self, column_of: Callable[[Expr], Expr]) -> list[Expr]:
        places = (self._fragments.index(self._origin, i) for i in (0, 2))
        return [cast(column_of(row) - column, "int32") for row, column in places]

    def _from(self, distances: Sequence[Expr]) -> list[Expr]:
        """The bits of the sums at least so many columns past the thread's first, in each row."""
        near = (bind(tirx.max(distance, 0)) for distance in distances)
        counts = [bind((x >> 3) * 4 + tirx.min(x & 7, 2) + 2 * row) for row, x in enumerate(near)]

        def bits(row: int, first: int) -> Expr:  # Unlike C's, this shift may pass the word's width.
            shift = tirx.max(counts[row] - first, 0)
            return ptx.value("uint32", "shl.b32 %0, -1, %1", shift) & word(_OF_ROW[row])

        return [bits(0, first) | bits(1, first) for first in self._firsts]

    def _where(self, condition: Expr) -> list[Expr]:
        (column,), at, value = self._op.n.extents, self._origin, self._fragments.value
        if bound := bound_on(condition, column):
            a, b, least, is_lower = bound
            margins = (
                cast(value(b, at, i), "int64") - cast(value(a, at, i), "int64") - least
                for i in (0, 2)
            )
            near = [cast(tirx.max(tirx.min(x, _FAR), -_FAR), "int32") for x in margins]
            if is_lower:
                return self._from([-margin for margin in near])
            return [~bits for bits in self._from([margin + 1 for margin in near])]
        if (logic := _logic(condition)) and self._has_bound(condition):
            return list(map(logic, *map(self._where, operands_of(condition))))
        size, width = self._op.n.size, 2 * len(self._sums)
        is_inside = not isinstance(size, Size) and size % width == 0
        words = Registers(len(self._bits), "uint32", 0)
        tests = self._fragments.at_each(condition, self._op.total, self._sums, at, is_inside)
        for i, test in enumerate(tests):
            words[i // _WORD] |= select(test, word(1 << i % _WORD), word(0))
        return [*words]

    def _has_bound(self, condition: Expr) -> bool:
        if _logic(condition):
            return any(map(self._has_bound, operands_of(condition)))
        return bound_on(condition, *self._op.n.extents) is not None


def _logic(condition: Expr) -> Callable[..., Expr] | None:
    return _LOGIC.get(type(condition).__name__.removeprefix("Bitwise"))
