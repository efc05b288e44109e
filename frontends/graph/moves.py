"""A graph's views, and the operations that pick elements by their positions or by indices."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod

from tilewright.frontends.graph.elements import Elements
from tilewright.frontends.graph.programs import formula, is_linear, joined
from tilewright.frontends.graph.tensor import (
    Operand,
    Tensor,
    axis_of,
    broadcast_shape,
    checked,
    computed,
    floats,
    made,
    number,
    promoted,
    ranked,
    reshaped,
    stored_as,
)
from tilewright.problems import sizes, terms, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.tensor import Shape
from tilewright.problems.terms import Spans, Term, apply, index, load
from tilewright.problems.typed import shape_from

_SCAN_RADIX = 8


class Moves(Elements):
    def reshape(self, src: Tensor, shape: Sequence[int]) -> Tensor:
        """One size may be -1."""
        rest = prod(checked(src).shape) // (-prod(shape) or 1) if -1 in shape else 0
        wanted = [rest if size == -1 else size for size in shape]
        return reshaped(checked(src), shape_from("shape", wanted) if wanted else ())

    def slice(
        self, src: Tensor, dim: int, start: int | None, end: int | None, step: int = 1
    ) -> Tensor:
        """As `src[start:end:step]` along a dimension."""
        size = src.shape[axis := axis_of(src, dim)]
        if step < 0:  # The same range of the reversed dimension.
            flipped = _along(src, axis, size, apply("sub", size - 1, index(axis)))
            start, end = (i if i is None else -1 - i for i in (start, end))
            return self.slice(flipped, axis, start, end, -step)
        first, last = _position(start or 0, size), size if end is None else _position(end, size)
        if sizes.greatest(last - first) <= 0 or step == 0:
            raise InputError(f"{start}:{end}:{step} leaves nothing of dimension {axis} of {src}")
        length = sizes.larger(-((first - last) // step), 0)
        if step != 1:
            return _along(src, axis, length, apply("add", apply("mul", index(axis), step), first))
        shape = _with(src.shape, axis, length)
        if shape == src.shape:
            return src
        return made("slice", shape, src.type, {"src": src}, axis=axis, start=first)

    def concat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        first, axis = tensors[0], axis_of(tensors[0], dim)
        if len({_with(checked(x).shape, axis_of(x, dim), 0) for x in tensors}) > 1:
            raise InputError(f"{list(tensors)} differ in a dimension other than {axis}")
        shape, type = (
            _with(first.shape, axis, sum(x.shape[axis] for x in tensors)),
            promoted(*tensors),
        )
        if len(tensors) == 1:
            return first
        if any(x.type is DType.S64 for x in tensors):
            return computed(shape, type, joined(tensors, axis), tensors)
        return made("concat", shape, type, {f"src{i}": x for i, x in enumerate(tensors)}, axis=axis)

    def pad(
        self,
        src: Tensor,
        padding: Sequence[tuple[int, int]],
        value: float = 0,
        mode: str = "constant",
    ) -> Tensor:
        """With so many more elements before and after each dimension, or fewer if negative.

        They are the `value`, or by another `mode`: `reflect`, `replicate` or `circular`.
        """
        mode = values.word(mode, ("constant", "reflect", "replicate", "circular"))
        if len(padding) != len(checked(src).shape):
            raise InputError(f"padding needs a pair for each dimension of {src}")
        src, padding = cropped(self, src, padding) if mode == "circular" else (src, padding)
        pairs = list(enumerate(zip(src.shape, padding, strict=True)))
        shape = shape_from("the padded shape", [size + sum(pair) for _, (size, pair) in pairs])
        at = [_padded(mode, apply("sub", index(d), pair[0]), size) for d, (size, pair) in pairs]
        term = load(0, src.type, at)
        other = number(value if src.type.is_integer else float(value))
        for d, (size, (before, _)) in pairs if mode == "constant" else ():
            term = apply("where", apply("lt", index(d), before + size), term, other)
            term = apply("where", apply("lt", index(d), before), other, term)
        # A convolution reads such an image without its zeros.
        is_border = mode == "constant" and value == 0 and {*map(tuple, padding[:2])} == {(0, 0)}
        is_border = is_border and all(sizes.least(n) >= 0 for pair in padding for n in pair)
        term = apply("int", term) if src.type.is_integer else term
        return computed(shape, src.type, term, [src], zeros=tuple(padding[2:]) * is_border)

    def repeat(self, src: Tensor, counts: Sequence[int]) -> Tensor:
        """The whole of src so many times along each dimension."""
        pairs = list(zip(counts, ranked(checked(src), len(counts)).shape, strict=False))
        spread = self.reshape(src, [n for _, size in pairs for n in (1, size)])
        return reshaped(
            self.expand(spread, [n for pair in pairs for n in pair]), tuple(map(prod, pairs))
        )

    def triangle(self, src: Tensor, diagonal: Operand = 0, *, upper: bool = False) -> Tensor:
        """As `tril`, or `triu`: zeros beyond a diagonal of the last two dimensions."""
        above = self.binary("sub", self.positions(src, -1), self.positions(src, -2))
        return self.where(self.compare("ge" if upper else "le", above, diagonal), src, 0)

    def embedding(self, table: Tensor, ids: Tensor) -> Tensor:
        """The table's row for each id. An id out of range is clamped."""
        return self.index(table, [ids], from_end=False)

    def index(self, src: Tensor, indices: Sequence[Tensor | None], from_end: bool = True) -> Tensor:
        """As `src[a, :, b]` for `[a, None, b]`. If `from_end`, a negative index counts from the
        end. One out of range is clamped."""
        given = {d: checked(each) for d, each in enumerate(indices) if each is not None}
        if not given or len(indices) > len(checked(src).shape):
            raise InputError(f"{src} takes from 1 to {len(src.shape)} indices")
        picked = broadcast_shape(*given.values())
        start = min(given) if len(given) == max(given) - min(given) + 1 else 0
        kept = [d for d in range(len(src.shape)) if d not in given]
        sizes_kept = [src.shape[d] for d in kept]
        shape = (*sizes_kept[:start], *picked, *sizes_kept[start:])
        ones = (1,) * (len(kept) - start)
        spread = {d: ranked(reshaped(x, x.shape + ones), len(shape) or 1) for d, x in given.items()}
        places = {d: index(i + len(picked) * (i >= start)) for i, d in enumerate(kept)}
        return _looked_up(src, shape, places, spread, from_end)

    def gather(self, src: Tensor, dim: int, indices: Tensor, from_end: bool = False) -> Tensor:
        """As `torch.gather`: each index picks one element along a dimension."""
        axis, rank = axis_of(src, dim), len(src.shape)
        pairs = zip(_with(checked(indices).shape, axis, 0), src.shape, strict=False)
        if len(indices.shape) != rank or any(sizes.least(most - n) < 0 for n, most in pairs):
            raise InputError(f"{indices} must lie within {src} in every other dimension")
        places = {d: index(d) for d in range(rank)}
        return _looked_up(src, indices.shape, places, {axis: indices}, from_end)

    def cumsum(self, src: Tensor, dim: int) -> Tensor:
        """Running sums along a dimension. Those of integers are s64."""
        return self._scanned("add", src, axis_of(src, dim))

    def rotary(self, src: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
        """`src * cos + turned * sin`, where `turned` has (-b, a) for each pair (a, b) of src.

        cos and sin broadcast to the first so many elements of the last dimension, and the rest
        stay. A pair lies half that length apart, or side by side if `interleaved`.
        """
        width, last = checked(cos).shape[-1], len(floats(src).shape) - 1
        if width % 2 or width > src.shape[-1]:
            raise InputError(f"{cos} must have an even length, within that of {src}")
        x = self.slice(src, last, 0, width)
        pairs = self.reshape(x, (*x.shape[:-1], width // 2, 2)) if interleaved else x
        middle = pairs.shape[-1] // 2
        a, b = self.slice(pairs, -1, 0, middle), self.slice(pairs, -1, middle, None)
        turned = reshaped(self.concat([self.binary("mul", b, -1), a], -1), x.shape)
        result = self.binary("add", self.binary("mul", x, cos), self.binary("mul", turned, sin))
        rest = [self.slice(src, last, width, None)] if width < src.shape[-1] else []
        return self.concat([stored_as(result, src.type), *rest], last)

    def resize(
        self, src: Tensor, size: Sequence[int], mode: str = "nearest", align_corners: bool = False
    ) -> Tensor:
        """As PyTorch's `interpolate`, to that `size` in the last dimensions.

        The mode is `nearest`, `linear` or `cubic`.
        """
        for dim, new in enumerate(size, -len(size)):
            old, i = src.shape[axis_of(src, dim)], self.arange(new)
            ends = (old - 1, sizes.larger(new - 1, 1)) if align_corners else (old, new)
            shift = 0.0 if align_corners or mode == "nearest" else 0.5
            at = self.binary("mul", self.binary("add", i, shift), self.binary("div", *ends))
            src = self.interpolate(src, dim, self.binary("sub", at, shift), mode)
        return src

    def interpolate(self, src: Tensor, dim: int, at: Tensor, mode: str, a: float = -0.75) -> Tensor:
        """The values at a vector of fractional positions along a dimension.

        `nearest` rounds down, and `a` is the parameter of the `cubic` kernel.
        """
        taps = {"nearest": (), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
        axis, below = axis_of(src, dim), self.eltwise("floor", at)
        times, plus = partial(self.binary, "mul"), partial(self.binary, "add")

        def tap(k: int) -> Tensor:
            place = self.binary("max", plus(self.cast(below, DType.S64), k), 0)
            place = self.binary("min", place, src.shape[axis] - 1)
            return self.index(src, [*[None] * axis, place], from_end=False)

        def weight(k: int) -> Tensor:
            d = self.eltwise("abs", self.binary("sub", at, plus(below, k)))
            near, far = (a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a)
            first, second, *rest = (-1, 1) if mode == "linear" else near if k in (0, 1) else far
            w = reduce(lambda w, c: plus(times(w, d), c), rest, plus(times(d, first), second))
            return reshaped(w, w.shape + (1,) * (len(src.shape) - axis - 1))

        if not taps[values.word(mode, taps)]:
            return tap(0)
        return stored_as(
            reduce(plus, (times(floats(tap(k)), weight(k)) for k in taps[mode])), src.type
        )

    def _scanned(self, alg: str, src: Tensor, axis: int) -> Tensor:
        """After each round, an element combines `_SCAN_RADIX` times as many up to itself."""
        wide = DType.F64 if src.type is DType.F64 else DType.F32
        x, reach = stored_as(src, DType.S64 if src.type.is_integer else wide), 1
        at = [index(d) for d in range(len(src.shape))]
        while reach < (length := sizes.greatest(src.shape[axis])):
            term = own = load(0, x.type, at)
            for back in range(reach, min(length, reach * _SCAN_RADIX), reach):
                earlier = load(
                    0, x.type, [*at[:axis], apply("sub", at[axis], back), *at[axis + 1 :]]
                )
                neutral = {"add": 0, "mul": 1}.get(alg, own)
                term = apply(
                    alg, term, apply("where", apply("lt", at[axis], back), neutral, earlier)
                )
            x, reach = computed(x.shape, x.type, term, [x]), reach * _SCAN_RADIX
        return x if src.type.is_integer and alg in ("add", "mul") else stored_as(x, src.type)


def cropped(
    g: Moves, x: Tensor, padding: Sequence[tuple[int, int]]
) -> tuple[Tensor, list[tuple[int, int]]]:
    """x without what negative padding takes from it, and the padding that is left."""
    left = [(sizes.larger(before, 0), sizes.larger(after, 0)) for before, after in padding]
    for dim, ((before, after), (a, b)) in enumerate(zip(padding, left, strict=True)):
        x = g.slice(x, dim, a - before, x.shape[dim] - (b - after))
    return x, left


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _position(index: int, size: int) -> int:
    """An end of a slice, counted from the start and within the dimension."""
    return sizes.larger(index + size, 0) if index < 0 else sizes.smaller(index, size)


def _along(src: Tensor, axis: int, length: int, place: Term) -> Tensor:
    at = [place if d == axis else index(d) for d in range(len(src.shape))]
    return computed(_with(src.shape, axis, length), src.type, load(0, src.type, at), [src])


def _clamped(at: Term, size: int) -> Term:
    return apply("min", apply("max", at, 0), size - 1)


def _padded(mode: str, at: Term, size: int) -> Term:
    if mode == "reflect":
        at = apply("max", at, apply("sub", 0, at))
        at = apply("min", at, apply("sub", 2 * size - 2, at))
    return {"constant": at, "circular": apply("mod", at, size)}.get(mode, _clamped(at, size))


def _looked_up(
    src: Tensor, shape: Shape, places: dict[int, Term], indices: dict[int, Tensor], from_end: bool
) -> Tensor:
    """src at the `indices`, which broadcast to `shape`, and in other dimensions at the `places`."""
    limits = []
    for position, (dim, ids) in enumerate(indices.items(), 1):
        if not ids.type.is_integer:
            raise InputError(f"indices must be integers, unlike {ids}")
        size, at = src.shape[dim], load(position, ids.type, terms.aligned(ids.shape))
        limits.append((-size if from_end else 0, size - 1))
        known = formula(ids)
        if known and is_linear(known) and not Spans(ids.shape, {}).within(known, *limits[-1]):
            low, high = Spans(ids.shape, {})(known)
            raise InputError(
                f"indices from {sizes.least(low)} to {sizes.greatest(high)} can leave dimension "
                f"{dim} of {src}"
            )
        if from_end:
            at = apply("add", at, apply("mul", apply("lt", at, 0), size))
        places[dim] = _clamped(at, size)
    term = load(0, src.type, [places[d] for d in range(len(src.shape))])
    return computed(shape, src.type, term, [src, *indices.values()], limits=tuple(limits))
