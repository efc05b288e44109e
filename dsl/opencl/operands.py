"""The operands of a contraction as fragments for DPAS, whatever their declaration."""

from collections.abc import Sequence
from functools import reduce
from math import gcd
from operator import or_

from tilewright.dsl.expr import (
    Expr,
    Var,
    all_of,
    as_read,
    cast,
    compute,
    guarded,
    substitute,
    type_of,
    variable,
    variables,
)
from tilewright.dsl.gpu.evaluate import VECTOR_BITS, Known, is_contiguous
from tilewright.dsl.gpu.loops import Loops, is_constant
from tilewright.dsl.gpu.reductions import first_step
from tilewright.dsl.gpu.statements import bind, least, select, word
from tilewright.dsl.opencl.block_io import LINE, Surface, block_for
from tilewright.dsl.opencl.builtins import vector
from tilewright.dsl.opencl.dpas import Dpas
from tilewright.dsl.opencl.grid import Grid
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.grouped import GroupedContraction
from tilewright.problems import sizes
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec
from tilewright.targets.opencl.hardware import architecture
from tilewright.targets.sizes import round_up

_PACKED_RUN = 8  # neighbours along K, which a lane loads as one vector


class Operand:
    """A or B, less any zero point and without its scale. `Loops.operand` gives it.

    It is read by 2-D block loads where the device has them and its matrix is within their limits.
    Otherwise each lane evaluates its own elements, under guards. Past the end of K they are zeros.
    """

    def __init__(
        self, loops: Loops[Grid], op: Contraction, which: str, mma: Dpas, copy: bool
    ) -> None:
        self._loops, self._which, self._mma = loops, which, mma
        factor, outer, self._type = (op.a, op.m, mma.a) if which == "a" else (op.b, op.n, mma.b)
        self._roles = [(op.batch, outer, op.k)]  # as declared, and then those of any copy
        self._factor, self._zero_run = factor, op.run_of(factor.zero)
        self._has_block_io = architecture(loops.machine.target).block_io
        self._find_surface()
        if self._surface or (factor.zero is not None and factor.inside is not None):
            return
        value = guarded(factor.inside, factor.quantized)
        fixed = not sizes.ranges_in([outer.size, op.k.size]) and is_constant(op, value)
        if which == "b" and fixed and not isinstance(op, GroupedContraction):
            if factor.type is not DType.F4_E2M1:
                self._copy(value, factor.type or self._type, constant=True)
        elif copy and factor.zero is None:
            step = first_step(loops.place, factor.quantized, [*op.k.extents][-1])
            if factor.type is not self._type or (step != 1 and op.k.size != 1):
                self._copy(value, self._type, constant=False)

    def load(
        self, grid: Grid, batch: Expr, first: Expr, size: int, k: Expr, depth: int
    ) -> list[list[Expr]]:
        """A sub-group's fragments for `size` rows or columns from `first` on. For each
        instruction's worth of those, there are `depth` along K, from the multiple of `mma.k` on."""
        mma, known = self._mma, self._at(0, batch)
        count = size // (mma.m if self._which == "a" else mma.n)
        if not self._surface:
            return self._gather(grid, known, first, count, k, depth)
        block = block_for(self._which, self._type.bits, self._along_k)
        if self._along_k:
            found = self._surface.load(grid, known, block, k, first, count, depth)
            return [[found[i, d] for d in range(depth)] for i in range(count)]
        found = self._surface.load(grid, known, block, first, k, depth, count)
        return [[found[d, i] for d in range(depth)] for i in range(count)]

    def prefetch(
        self, grid: Grid, batch: Expr, first: Expr, size: int, k: Expr, depth: int
    ) -> None:
        """Ask the cache for what a whole block will `load`. Its sub-groups share the work.

        Without block loads this does nothing.
        """
        if self._surface:
            deep = depth * self._mma.k
            tile = (k, first, deep, size) if self._along_k else (first, k, size, deep)
            self._surface.prefetch(grid, self._at(0, batch), *tile)

    @property
    def _is_bare(self) -> bool:
        """Whether its stored bits are what the instruction takes."""
        return self._factor.type is self._type and self._factor.zero is None

    def _find_surface(self) -> None:
        self._surface, (batch, outer, k) = None, self._roles[-1]
        if self._has_block_io and self._is_bare and self._factor.inside is None:
            tensor, at = self._factor.source()
            place = self._loops.place(tensor)
            self._surface = Surface.find(place, at, batch, outer, k)
            self._along_k = self._surface is not None
            if not self._surface and self._which == "b":
                self._surface = Surface.find(place, at, batch, k, outer)

    def _copy(self, value: Expr, type: DType, constant: bool) -> None:
        """Add a launch that writes it, padded with zeros, in the layout that loads best."""
        (batch, outer, k), used = self._roles[0], variables(value)
        varying = Axes({var: n for var, n in batch.extents.items() if var in used})
        i, j, line = variable("outer"), variable("k"), 8 * LINE // type.bits
        padded = round_up(k.size, line)
        shape, at = (outer.size, padded), [i, j]
        if self._which == "b" and self._has_block_io and type is self._type:
            shape, at = (padded, round_up(outer.size, line)), [j, i]
        elif self._which == "b":
            shape = (padded // _PACKED_RUN, outer.size, _PACKED_RUN)
            at = [j // _PACKED_RUN, i, j % _PACKED_RUN]

        def element(b: Expr, *rest: Expr) -> Expr:
            row, step = rest[:2] if self._which == "a" else rest[1::-1]
            step = step * _PACKED_RUN + rest[2] if rest[2:] else step
            moved = substitute(value, varying.at(b) | outer.at(row) | k.at(step))
            return guarded(all_of([row < outer.size, step < k.size]), moved)

        copy = compute((varying.size, *shape), element, "copy")
        place = self._loops.allocate(TensorSpec.plain((varying.size, *shape), type), constant)
        self._loops.store_elements(copy, place, packing=constant)
        self._loops.places[copy] = place
        self._factor = Factor(copy(varying.flat(), *at), type, self._factor.zero)
        lines = shape[1] if at[1] is i and len(shape) == 2 else outer.size
        self._roles.append((batch, Axes({i: lines}), Axes({j: padded})))
        self._find_surface()

    def _at(self, role: int, flat: Expr) -> dict[Var, Expr]:
        """Where a flat index is past the end, the last. A zero point keeps the declared axes."""
        roles = self._roles if self._factor.zero is not None else self._roles[-1:]
        ends = ((each[role], least(flat, each[role].size - 1) if role else flat) for each in roles)
        return {var: bind(i) for axes, at in ends for var, i in axes.at(at).items()}

    def _gather(
        self, grid: Grid, known: Known, first: Expr, count: int, k: Expr, depth: int
    ) -> list[list[Expr]]:
        mma = self._mma
        if self._which == "b":
            lines = [known | self._at(1, first + grid.lane + j * mma.n) for j in range(count)]
            runs = [self._runs(grid, lines, k + d * mma.k, mma.k, depth) for d in range(depth)]
            return [[bind(vector(each[j])) for each in runs] for j in range(count)]
        lines, own = [known | self._at(1, first + i) for i in range(count * mma.m)], mma.k // mma.n
        starts = (k + grid.lane * own + d * mma.k for d in range(depth))
        runs = [self._runs(grid, lines, start, own, depth) for start in starts]
        unit = f"uint{own * self._type.bits}"
        return [
            [bind(vector([cast(x, unit) for (x,) in each[i : i + mma.m]])) for each in runs]
            for i in range(0, len(lines), mma.m)
        ]

    def _runs(
        self, grid: Grid, lines: Sequence[Known], start: Expr, length: int, depth: int
    ) -> list[list[Expr]]:
        """For each line, the words that hold so many elements from a multiple of that along K."""
        factor, axes, evaluate = self._factor, self._roles[-1][2], grid.evaluate
        var, width = [*axes.extents][-1], self._width(length)
        pieces: list[list[Expr]] = [[] for _ in lines]
        for first in range(0, length, width):
            k = bind(start + first)
            exists = k < axes.size if axes.size % (depth * self._mma.k) != 0 else None
            at = {v: bind(i) for v, i in axes.at(k).items()}
            at = at if factor.zero is None else self._at(2, k) | at
            for line, own in zip(lines, pieces, strict=True):
                known = {**line, **at}
                inside = None if factor.inside is None else evaluate(factor.inside, known)
                where = all_of([exists, inside])
                read = self._bits if self._is_bare else self._values
                own += read(grid, known, var, width, None if where is None else bind(where))
        if not self._is_bare:
            return [grid.pack(self._type, own) for own in pieces]
        bits = min(32, width * self._type.bits)
        shifted = [[x << word(i * bits % 32) for i, x in enumerate(own)] for own in pieces]
        per_word = 32 // bits
        return [
            [reduce(or_, own[i : i + per_word]) for i in range(0, len(own), per_word)]
            for own in shifted
        ]

    def _width(self, length: int) -> int:
        """How many neighbours along K share their guards and zero point, and lie in one vector."""
        factor, (*_, (var, extent)) = self._factor, self._roles[-1][2].extents.items()
        found = as_read(factor.quantized)
        if not found or (factor.inside is not None and var in variables(factor.inside)):
            return 1
        spec = self._loops.place(found[0]).spec
        width = gcd(length, sizes.factor(extent), self._zero_run, VECTOR_BITS // spec.type.bits)
        while width > 1 and not is_contiguous(spec, found[1], var, width):
            width //= 2
        return width

    def _bits(self, grid: Grid, known: Known, var: Var, width: int, where: Expr) -> list[Expr]:
        """Stored bits. An element that does not exist reads the tensor's first, with no branch."""
        tensor, at = self._factor.source()
        place, bits = self._loops.place(tensor), width * self._type.bits
        offset = grid.evaluate.offset(place, at, known)
        if where is not None:
            offset = select(where, offset, cast(0, type_of(offset)))
        if bits > 32:
            address = grid.address(place, offset, f"uint{self._type.bits}")
            words = list(grid.load("global", address, bits // 32))
        else:
            grid.aligned |= {place.base} if width > 1 else set()
            words = [bind(cast(grid.view(place, f"uint{bits}")[offset // width], "uint32"))]
        return words if where is None else [select(where, x, word(0)) for x in words]

    def _values(self, grid: Grid, known: Known, var: Var, width: int, where: Expr) -> list[Expr]:
        factor, evaluate = self._factor, grid.evaluate
        if width == 1:
            values = [bind(guarded(where, evaluate(factor.quantized, known)))]
        else:
            each = [{**known, var: known[var] + lane} for lane in range(width)]
            each = evaluate.preload([factor.quantized], each, var, where)
            values = [evaluate(factor.quantized, lane) for lane in each]
        if factor.zero is None:
            return values
        zero = bind(guarded(where, evaluate(factor.zero, known)))
        return [x - zero for x in values]
