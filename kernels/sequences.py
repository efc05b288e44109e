"""Where attention's keys lie for each query, and how new ones are appended to a cache."""

from collections.abc import Callable, Iterator, Mapping

from ml_dtypes import finfo
from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, all_of, broadcast, cast, clamp, guarded, index, read
from tilewright.dsl.expr.extremes import maximum, minimum
from tilewright.dsl.expr.indices import variables_for
from tilewright.dsl.expr.quantization import real
from tilewright.dsl.expr.ragged import Scatter, boundaries, segments
from tilewright.dsl.expr.reductions import along
from tilewright.problems.drivers.sdpa import CHANNELS, AttentionProblem

_LEAST_SCALE = 2.0**-126


class Batch:
    """The sequences of a call. Its methods take a query's sample `b` and its row `i`."""

    def __init__(self, problem: AttentionProblem, inputs: Mapping[str, Tensor]) -> None:
        self._problem, self._inputs, self._kind = problem, inputs, problem.sequences
        self._rows = problem.src.shape[2]
        if self._kind.packed:
            self._starts = boundaries(inputs["query_offsets"], self._rows)
            self._segments = segments(self._starts, self._rows)
        if self._kind.keys == "packed":
            self._key_starts = boundaries(inputs["key_offsets"], problem.capacity)

    def rows(self, i: Expr) -> tuple[Expr | int, Expr | int]:
        """The first row of its sequence, and the end."""
        if not self._kind.packed:
            return 0, self._rows
        segment = index(read(self._segments, i))
        return index(read(self._starts, segment)), index(read(self._starts, segment + 1))

    def length(self, b: Expr, i: Expr) -> Expr | None:
        """How many keys it has, or None if all. A row of no sequence has none."""
        given, is_used = self._given_length(b, i), self._is_used(i)
        if given is None and is_used is None:
            return None
        capacity = self._problem.capacity
        length = cast(capacity, "int32") if given is None else given
        if is_used is not None:
            length = tirx.Select(is_used, length, 0)
        return index(tirx.min(length, capacity))

    def element(self, cache: Tensor, name: str, b: Expr, i: Expr, at: tuple[Expr, ...]) -> Expr:
        """Of its sequence's keys or values, `at` a head, a position and a channel."""
        (head, j, channel), sample = at, self._sequence(b, i)
        if self._kind.keys == "packed":
            sample, j = index(0), index(read(self._key_starts, sample + 1)) + j
        elif self._kind.pages is not None:
            page, j = self._page(sample, j)
            sample = clamp(page, 0, self._problem.keys.shape[0] - 1)
        value = real(read(cache, *_ordered(name, sample, head, j, channel)))
        length = self.length(b, i) if self._kind.keys == "packed" else None
        return value if length is None else guarded(at[1] < length, value)

    def appended(self) -> Iterator[Scatter]:
        """The new tokens are the last of their sequence. One that has no place is dropped."""
        problem, inputs = self._problem, self._inputs
        if not problem.new:
            return
        rows = variables_for(problem.new[1].shape[:3])
        b, head, i = rows
        given, sample = self._given_length(b, i), self._sequence(b, i)
        j = index(problem.capacity if given is None else given) - self.rows(i)[1] + i
        tests = [self._is_used(i), j >= 0, j < problem.capacity]
        if self._kind.pages is not None:
            sample, j = self._page(sample, clamp(j, low=0))
            tests += [sample >= 0, sample < problem.keys.shape[0]]
        for name, spec in zip(CHANNELS, (problem.keys, problem.values), strict=True):
            new, scales = inputs[f"new_{name}"], inputs.get(f"{name}_scales")
            (channel,) = columns = variables_for([spec.shape[CHANNELS[name]]])
            own, at = (_ordered(name, s, head, n, channel) for s, n in ((b, i), (sample, j)))
            value, type = read(new, *own), spec.type
            limit = float(type.limits[1] if type.is_integer else finfo(spec.dtype).max)
            if scales is not None and scales.name in problem.outputs:
                shape = problem.inputs[new.name].shape
                size = along(shape, [CHANNELS[name]], _size_of(new), f"{name}_size", maximum)
                scale, place = broadcast(size, shape, own) / limit, (sample, head, j, index(0))
                yield Scatter(scales.name, rows, {}, _ordered(name, *place), scale, all_of(tests))
            elif scales is not None:
                scale = broadcast(scales, spec.shape, at)
            if scales is not None:
                value /= maximum(scale, tirx.const(_LEAST_SCALE, "float32"))
            if type.bits == 8:
                low, high = (tirx.const(end, "float32") for end in (-limit, limit))
                value = minimum(maximum(value, low), high)
            yield Scatter(name, rows, columns, at, value, all_of(tests))

    def _sequence(self, b: Expr, i: Expr) -> Expr:
        if not self._kind.packed:
            return b
        return clamp(index(read(self._segments, i)) - 1, 0, self._kind.count - 1)

    def _is_used(self, i: Expr) -> Expr | None:
        if not self._kind.packed:
            return None
        segment = index(read(self._segments, i))
        return tirx.all(segment > 0, segment <= self._kind.count)

    def _given_length(self, b: Expr, i: Expr) -> Expr | None:
        sequence, keys = self._sequence(b, i), self._kind.keys
        if keys == "packed":
            return read(self._key_starts, sequence + 2) - read(self._key_starts, sequence + 1)
        if keys == "all":
            return None
        return read(self._inputs["key_length"], sequence if keys == "lengths" else 0)

    def _page(self, sequence: Expr, j: Expr) -> tuple[Expr, Expr]:
        """The page that the table gives for a position, and the place within it."""
        table, size = self._inputs["block_table"], self._problem.keys.shape[3]
        return index(read(table, sequence, clamp(j // size, high=table.shape[1] - 1))), j % size


def _ordered(name: str, sample: Expr, head: Expr, j: Expr, channel: Expr) -> list[Expr]:
    return [sample, head, *((channel, j) if name == "key" else (j, channel))]


def _size_of(tensor: Tensor) -> Callable[..., Expr]:
    return lambda *at: tirx.abs(read(tensor, *at))
