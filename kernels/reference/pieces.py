"""A large problem as small ones over slices of its tensors, so that references need little memory.

A piece overlaps its neighbours where a window needs it to. Its results there are dropped.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from math import gcd, prod
from typing import Any, cast

import numpy as np

from tilewright.kernels.reference import expected
from tilewright.kernels.reference.axes import axes_of, role
from tilewright.kernels.reference.bounds import Array, Bounds
from tilewright.kernels.reference.totals import knowing, totals_of
from tilewright.problems.drivers.window import extent
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Shape, TensorSpec

Box = tuple[slice, ...]
"""A start and a stop for each dimension."""
Ranges = Mapping[str, tuple[int, int]]
"""The first unit and the end, along each axis that is cut."""
_RESULT_COST = 4  # A reference holds about so many more arrays for a result than for an input.
_WRAPPED = ("forward", "whole", "dense")
_FIELDS = {
    "src": "src",
    "dst": "dst",
    "wei": "wei",
    "bias": "bia",
    "keys": "key",
    "values": "value",
}


def shape_of(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


@dataclass
class _Row:
    """The pieces into which a row is cut, and its totals."""

    pieces: list[Ranges]
    totals: list[Array] | None = None


@dataclass(frozen=True)
class Piece:
    """Some `outputs`, over a range of each axis."""

    cutter: "_Cutter"
    outputs: tuple[str, ...]
    ranges: Ranges
    row: _Row | None

    def box(self, name: str) -> Box:
        return self.cutter.box(name, self.cutter.specs[name].shape, self.ranges)

    def reference(self, read: Callable[[str, Box], Array]) -> Iterator[tuple[str, Bounds]]:
        """The bounds within each output's box. A row's first piece finds its totals for all."""
        cutter, wider = self.cutter, self.cutter.with_halos(self.ranges)
        if self.row and (self.row.totals is None or self.row.pieces[0] == self.ranges):
            self.row.totals = totals_of(
                [partial(cutter.expected, r, read) for r in self.row.pieces]
            )
        with knowing(self.row.totals if self.row else None):
            found = cutter.expected(wider, read)
        boxes = {name: cutter.box(name, cutter.specs[name].shape, wider) for name in self.outputs}
        for name in self.outputs:
            sides = zip(self.box(name), boxes[name], strict=True)
            kept = tuple(slice(own.start - out.start, own.stop - out.start) for own, out in sides)
            parts = found[name].value, found[name].low, found[name].high
            yield name, Bounds(*(np.broadcast_to(p, shape_of(boxes[name]))[kept] for p in parts))


def pieces(problem: Problem, limit: int) -> list[Piece]:
    """Pieces that cover every output, each of about `limit` elements where the problem allows."""
    cutter = _Cutter(problem)
    by_cuts = defaultdict(list)
    for name in problem.outputs:
        by_cuts[tuple(tuple(each.items()) for each in cutter.counts(name, limit))].append(name)

    def cut(counts: Iterable[tuple[str, int]]) -> list[dict[str, tuple[int, int]]]:
        ends = {a: [cutter.units[a] * i // count for i in range(count + 1)] for a, count in counts}
        return [dict(zip(ends, r, strict=True)) for r in product(*map(pairwise, ends.values()))]

    found = []
    for (across, along), names in by_cuts.items():
        for rows in cut(across):
            row = _Row([rows | part for part in cut(along)])
            found += [Piece(cutter, tuple(names), r, row if along else None) for r in row.pieces]
    return found


class _Cutter:
    """An axis is cut between `units`, so that groups of channels, heads and scales stay whole."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.specs = problem, {**problem.inputs, **problem.outputs}
        wrapped = [getattr(problem, field) for field in _WRAPPED if hasattr(problem, field)]
        self._inner = cast(Any, wrapped[0] if wrapped else problem)
        self._axes = axes_of(self._inner)
        self.units: dict[str, int] = {}
        own = {name: getattr(self._inner, name, None) for name in ("src", "dst")}
        sizes = defaultdict(list)
        for name, spec in (own | self.specs).items():
            for axis, size in zip(self._axes.of(name), spec.shape if spec else (), strict=False):
                if axis in self._axes.strides:
                    if size != 1 or name in own:
                        sizes[axis].append(size // self._step(name, axis, size))
                elif size != 1 or (axis in self._axes.halos and name in own):
                    sizes[axis].append(size)
        if self._inner.driver == "gnorm":
            sizes["B"] += [self._inner.groups] * (self._inner.groups > 1)
        for axis, each in sizes.items():
            self.units[axis] = min(each) if axis in self._axes.strides else gcd(*each)

    def counts(self, output: str, limit: int) -> tuple[dict[str, int], dict[str, int]]:
        """Into how many ranges to cut each independent axis, and then each axis of a row."""
        free, row = self._free(output), self._axes.row * (role(output) not in ("scale", "shift"))
        across = self._doubled({}, [axis for axis in free if axis not in row], limit)
        both = self._doubled(across, [axis for axis in free if axis in row], limit)
        return across, {axis: count for axis, count in both.items() if axis not in across}

    def expected(self, ranges: Ranges, read: Callable[[str, Box], Array]) -> Mapping[str, Bounds]:
        whole = self.problem
        boxes = {name: self.box(name, spec.shape, ranges) for name, spec in self.specs.items()}
        inputs = {name: read(name, boxes[name]) for name in whole.inputs}
        if ranges and whole.driver == "grouped":
            inputs["offsets"] = inputs["offsets"] - boxes["dst"][0].start
        if ranges and whole.driver == "staged":
            inputs["positions"] = np.ravel_multi_index(
                tuple(np.ogrid[boxes["dst"]]), whole.outputs["dst"].shape
            )
        return expected(self.smaller(whole, ranges) if ranges else whole, inputs)

    def _doubled(self, counts: dict[str, int], free: list[str], limit: int) -> dict[str, int]:
        """With more cuts along the `free` axes. Of those that help alike, the outermost."""
        while (cost := self._cost(counts)) > limit:
            doubled = [counts | {a: min(2 * counts.get(a, 1), self.units[a])} for a in free]
            gains = [cost - self._cost(each) for each in doubled]
            if (best := max(gains, default=0)) < cost / 16:
                break
            counts = next(c for c, gain in zip(doubled, gains, strict=True) if gain > 0.7 * best)
        return counts

    def with_halos(self, ranges: Ranges) -> Ranges:
        halos = {axis: self._axes.halos.get(axis, 0) for axis in ranges}
        return {
            axis: (max(0, first - halos[axis]), min(self.units[axis], end + halos[axis]))
            for axis, (first, end) in ranges.items()
        }

    def box(self, name: str, shape: Shape, ranges: Ranges) -> Box:
        box = [slice(0, size) for size in shape]
        for dim, (axis, size) in enumerate(zip(self._axes.of(name), shape, strict=False)):
            if axis in ranges and size > 1:
                (first, end), step = ranges[axis], self._step(name, axis, size)
                box[dim] = slice(first * step, size if end == self.units[axis] else end * step)
        return tuple(box)

    def smaller(self, problem: Any, ranges: Ranges) -> Any:
        def cut(name: str, spec: TensorSpec) -> TensorSpec:
            return TensorSpec.plain(shape_of(self.box(name, spec.shape, ranges)), spec.type)

        if problem is not self._inner:
            field = next(field for field in _WRAPPED if hasattr(problem, field))
            return replace(problem, **{field: self.smaller(self._inner, ranges)})
        specs = {field: getattr(problem, field, None) for field in _FIELDS}
        new: dict[str, Any] = {f: cut(_FIELDS[f], spec) for f, spec in specs.items() if spec}
        if hasattr(problem, "others"):
            new["others"] = tuple(cut("src", spec) for spec in problem.others)
        if getattr(problem, "groups", 1) > 1:
            new["groups"] = problem.groups * new["dst"].shape[1] // problem.dst.shape[1]
        if problem.driver == "pool":  # Only its reference reads the padding on the right.
            images = (new[name].shape[2:] for name in ("src", "dst"))
            windows = map(extent, problem.kernel, problem.dilations)
            axes = zip(*images, windows, problem.strides, problem.padding, strict=True)
            new["padding"] = tuple((p, (o - 1) * s + k - i - p) for i, o, k, s, (p, _) in axes)
        return replace(problem, **new)

    def _free(self, output: str) -> list[str]:
        """The axes along which an output can be cut, outermost first."""
        problem: Any = self.problem
        # These come from the same pieces as another output, or depend on it.
        leaders = {"diff_bia": "diff_wei", "diff_query": "diff_key"}
        leaders |= {"mean": "dst", "variance": "dst"}
        if problem.driver != "custom":  # A user's names mean nothing here.
            output = (
                "dst_scales" if "dst_scales" in problem.outputs else leaders.get(output, output)
            )
        coupled = "_" + self._axes.coupled
        if problem.driver == "sparse":
            coupled += self._axes.of(problem.encoding.operand)
        spec = self.specs[output]
        axes = dict(enumerate(self._axes.of(output)))
        found = (axes.get(dim, "_") for dim in spec.order if spec.shape[dim] > 1)
        return [axis for axis in found if axis not in coupled and self.units[axis] > 1]

    def _step(self, name: str, axis: str, size: int) -> int:
        if axis in self._axes.strides:
            return self._axes.strides[axis][role(name) == "dst"]
        return size // self.units[axis]

    def _cost(self, counts: Mapping[str, int]) -> int:
        lengths = {
            a: -(-self.units[a] // n) + 2 * self._axes.halos.get(a, 0) for a, n in counts.items()
        }
        ranges = {axis: (0, min(length, self.units[axis])) for axis, length in lengths.items()}
        return sum(
            prod(shape_of(self.box(name, spec.shape, ranges)))
            * (_RESULT_COST if name in self.problem.outputs else 1)
            for name, spec in self.specs.items()
        )
