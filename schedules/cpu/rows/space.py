"""The knobs of the row schedule."""

from collections.abc import Iterable
from math import prod

from tilewright.problems.drivers.dynamic_quantize import DynamicQuantize
from tilewright.problems.drivers.normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
)
from tilewright.problems.drivers.reduction import Reduction
from tilewright.problems.drivers.softmax import Softmax
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.elementwise.space import StreamingSpace, reduces
from tilewright.schedules.space import knob
from tilewright.targets.limits import MOST_COLUMNS, longest_sum
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div


def _row_shape(problem: Problem) -> list[int]:
    """The box of elements that share a statistic."""
    shape = problem.inputs["src"].shape
    dims: Iterable[int] = ()
    match problem:
        case Softmax():
            dims = [problem.axis]
        case LayerNormalization():
            dims = [len(shape) - 1]
        case GroupNormalization():
            return [1, shape[1] // problem.groups, *shape[2:]]
        case BatchNormalization():
            dims = [0, *range(2, len(shape))]
        case Reduction() | DynamicQuantize():
            dims = problem.axes
    return [size if d in dims else 1 for d, size in enumerate(shape)]


class RowsSpace(StreamingSpace):
    """There are `count` rows of `length`. Innermost in memory is a `run` of one row's elements,
    or else one of rows that lie `side_by_side`.
    """

    name = "rows"
    drivers = ("softmax", "lnorm", "gnorm", "bnorm", "reduction", "reorder", "dynamic_quantize")
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine, visits=1 if problem.driver == "reduction" else 3)
        if not isinstance(problem, Softmax | Reduction | DynamicQuantize) and not reduces(problem):
            raise UnsupportedError("there is nothing to reduce")
        src, row = problem.inputs["src"], _row_shape(problem)
        self.length = max(1, prod(row))
        self.count = prod(src.shape) // self.length
        self.row_bytes = ceil_div(self.length * src.type.bits, 8)
        outer = ((d, src.outer_shape[d]) for d in src.order)
        levels = [(d, size) for d, size in (*outer, *src.layout.blocks) if size > 1]
        self.side_by_side = not levels or row[levels[-1][0]] == 1
        self.run = 1
        for dim, size in reversed(levels):
            if (row[dim] == 1) != self.side_by_side:
                break
            self.run *= size if self.side_by_side else min(size, row[dim])
            if 1 < row[dim] < size:
                break

    def admit(self, ranged: Problem) -> None:
        """Any dimension may vary."""

    @knob
    def rows(self, c: Config) -> Iterable[str]:
        """How the work on a row is divided.

        With `whole`, one thread takes a row through every stage while it is in the cache. `keep`
        does so too, and stores costly values, such as a softmax's exponentials, instead of
        computing them twice. With `split`, each reduction is a pass over memory that all the
        threads share, which suits rows that are few or very long.
        """
        lanes = 1 if self.side_by_side else min(self.run, c.vectors * self.machine.target.lanes)
        if self.length == 1 or not self.count or self.length > longest_sum(self.problem, lanes):
            return ("split",)
        costly = isinstance(self.problem, Softmax) and self.problem.alg != "logsoftmax"
        return ("keep", "whole", "split") if costly else ("whole", "split")

    @knob
    def tile(self, c: Config) -> Iterable[int]:
        """How many rows go through each stage together. They should fit in the cache.

        Where rows lie side by side in memory, the vectors run across them, so a tile has at least
        a register's worth.
        """
        if c.rows == "split":
            return (1,)
        least = self.machine.target.lanes if self.side_by_side else 1
        most = min(self.run, MOST_COLUMNS) if self.side_by_side else min(self.count, 16)
        fits = max(1, self.machine.l2 // self.row_bytes) if c.rows == "keep" else most
        sizes = {min(least << power, most) for power in range(8) if least << power <= fits}
        return sorted(sizes or {min(least, most)})

    @knob
    def prefetch(self, c: Config) -> Iterable[int]:
        """The level of cache, 1 or 2, into which the next tile of rows is prefetched; 0 is none."""
        return (0,) if c.rows == "split" else (0, 1, 2)

    def default(self) -> Config:
        machine, wanted = self.machine, self.usual()
        threads = self.nearest(wanted).threads
        once = isinstance(self.problem, Reduction)
        if self.side_by_side:
            room = MOST_COLUMNS if once else max(128, machine.l1 // 16 // self.length)
            tile = max(machine.target.lanes, min(self.run, room, ceil_div(self.count, threads)))
            scattered = tile < min(self.run, 256) and self.row_bytes * tile > machine.l2 // 4
        else:
            tile = max(1, min(machine.l1 // 20 // self.length, self.count // threads))
            scattered = self.run < min(self.length, 2 * machine.target.lanes)
        tasks = ceil_div(max(1, self.count), min(tile, self.run) if self.side_by_side else 1)
        idle = ceil_div(tasks, threads) * threads > 1.25 * tasks
        streams = self.bytes > threads * machine.l2 // 2 and self.row_bytes * tile < machine.l2 // 4
        # Within a model, such rows come from beyond L2, and only the first stage would fetch them.
        waits = isinstance(self.problem, Softmax | LayerNormalization | DynamicQuantize)
        wanted |= {"rows": "split" if scattered or idle else "keep", "tile": tile}
        return self.nearest(wanted | {"prefetch": int(streams and waits and not self.side_by_side)})
