"""The knobs of the schedule for tensor cores without TMA or wgmma."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product as combinations
from typing import Any

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.depthwise.space import GpuDepthwiseSpace
from tilewright.schedules.gpu.depthwise_gradient.space import GpuDepthwiseGradientSpace
from tilewright.schedules.gpu.rivals import taken_by
from tilewright.schedules.gpu.shape import (
    FP8,
    GRADIENTS,
    LAYERS,
    MmaShape,
    has_extra_inputs,
    has_unaligned_rows,
    result_of,
    scale_run,
)
from tilewright.schedules.space import Space, knob
from tilewright.targets.cuda.hardware import BOX_BYTES, require_storable
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div, round_up

FRAGMENT = 16
"""The rows of A, or columns of B, that a warp loads at once."""

_VECTOR_BITS, _REGISTERS, _MOST_WARPS, _LEAST_PART_STEPS = 128, 1 << 16, 8, 4
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block
_MERGED_SHARE = 0.6
"""Merging taps makes the image's copy larger, so it must shorten the window to this share."""

# Clock cycles, and bytes a cycle for one multiprocessor.
_PRODUCTS_PER_CYCLE = 2048  # each of one byte of K
_L2_RATE, _SHARED_RATE, _STORE_RATE = 45, 110, 16
_ISSUE_RATE = 24  # at which a warp starts copies
_FILL_CYCLES, _LAUNCH_CYCLES = 1500, 4000


class MultistageSpace(Space):
    """A block has `down` by `across` warps, and each sums `warp_rows` by `warp_columns`."""

    name = "multistage"
    drivers = ("matmul", *LAYERS, *GRADIENTS, "grouped")
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        require_storable(problem, machine)
        p = MmaShape.of(problem)
        if scale_run(problem, p) or p.a in FP8:
            raise UnsupportedError("mma.sync takes neither fp8 nor scales that change along K")
        self._k = p.k * p.taps
        self.version += has_unaligned_rows(problem, p) + has_extra_inputs(problem)
        # Two groups of 8 share a fragment, and the products between them are dropped.
        self.pairs_groups = p.of_weights and p.batch % 2 == 0 and p.rows == FRAGMENT // 2
        self.merges_taps = False
        if p.slides:  # Each tap's channels, or a whole line's, are padded to whole vectors.
            layer: Any = getattr(problem, "forward", problem)
            lanes, taps = _VECTOR_BITS // p.a.bits, layer.kernel[-1]
            line, merged = taps * round_up(p.channels, lanes), round_up(taps * p.channels, lanes)
            plain = layer.driver == "conv" and layer.groups == 1 and layer.dst.shape[-1] > 1
            self.merges_taps = plain and merged <= _MERGED_SHARE * line
            self.version += self.merges_taps
            padded = (merged if self.merges_taps else line), taps * p.channels
            if p.of_weights:
                p = replace(p, columns=p.columns * padded[0] // padded[1])
            else:
                self._k = self._k * padded[0] // padded[1]
        if self.pairs_groups:
            p = replace(p, batch=p.batch // 2, rows=2 * p.rows, columns=2 * p.columns)
        self.product, self._room = p, machine.l1 - p.table_bytes - 128

    def admit(self, ranged: Problem) -> None:
        """Any size may be known only at run time."""

    def leads(self) -> bool:
        """Where `gemm` would copy out the windows, transpose both operands, or be half empty."""
        p, kinds = self.product, (GpuDepthwiseSpace, GpuDepthwiseGradientSpace)
        narrow = filter(None, (taken_by(self.problem, self.machine, kind) for kind in kinds))
        copies = (p.slides and not p.windowed) or (p.of_weights and p.a.bits == 32)
        copies |= p.of_weights and p.batch > 1 and min(p.rows, p.channels) <= 2 * FRAGMENT
        return copies and not any(space.leads() for space in narrow)

    @knob
    def warp_rows(self, config: Config) -> Iterable[Value]:
        """The height (M) of a warp's tile. A larger tile loads fewer fragments for each product."""
        return [n for n in (16, 32, 64) if n == FRAGMENT or n < 2 * self.product.rows]

    @knob
    def warp_columns(self, config: Config) -> Iterable[Value]:
        """The width (N) of a warp's tile."""
        step = FRAGMENT * self.product.sums
        return [n for n in range(step, 65, step) if n - step < self.product.columns]

    @knob
    def down(self, config: Config) -> Iterable[Value]:
        """The warps of a block that lie one below the other, and share its tile of B."""
        return [n for n in (1, 2, 4) if n // 2 * config.warp_rows < self.product.rows]

    @knob
    def across(self, config: Config) -> Iterable[Value]:
        """The warps of a block that lie side by side, and share its tile of A."""
        most = min(_MOST_WARPS // config.down, ceil_div(self.product.columns, config.warp_columns))
        return [n for n in (1, 2, 3, 4) if n <= most]

    @knob
    def depth(self, config: Config) -> Iterable[Value]:
        """The bytes of K in one stage of the pipeline, and so between two barriers."""
        return [n for n in (64, 128) if n == 64 or 2 * n * sum(self.tile(config)) <= self._room]

    @knob
    def split(self, config: Config) -> Iterable[Value]:
        """Split-K: the blocks that each sum a part of K for one tile. They store their sums in
        scratch memory, and a second launch adds them."""
        whole = self.product.sizes or self.product.sums > 1
        most = 1 if whole else self._steps(config) // _LEAST_PART_STEPS
        filling = (n * self.machine.threads // self._tiles(config) for n in (1, 2, 3, 4))
        return sorted({1, *(max(1, min(n, most)) for n in filling)})

    @knob
    def stages(self, config: Config) -> Iterable[Value]:
        """The depth of the pipeline in shared memory. A shallower one hides less latency, and lets
        more blocks share a multiprocessor."""
        stage = self._stage_bytes(config)  # The output is staged in the same memory.
        least = max(2, ceil_div(config.down * config.across * BOX_BYTES, stage))
        return range(least, max(least, min(6, self._room // stage)) + 1)

    def tile(self, config: Config) -> tuple[int, int]:
        """The rows and columns of a block."""
        return config.down * config.warp_rows, config.across * config.warp_columns

    def threads(self, config: Config) -> int:
        return int(32 * config.down * config.across)

    def resident(self, config: Config) -> int:
        """How many blocks fit a multiprocessor, by an estimate of a thread's registers."""
        copies = self._stage_bytes(config) // 16 // self.threads(config)
        addresses = copies * (4 if self.product.slides else 2)
        sums = config.warp_rows * config.warp_columns // 32
        registers = min(255, 40 + sums + config.warp_rows // 2 + addresses)
        shared = config.stages * self._stage_bytes(config) + _RESERVED_BYTES
        fitting = _REGISTERS // registers // ceil_div(self.threads(config), 128) // 128
        return max(1, min(fitting, (self._room + _RESERVED_BYTES) // shared))

    def default(self) -> Config:
        """The likeliest by `cycles`."""
        warps = [(64, 64), (64, 32), (32, 64), (32, 48), (32, 32), (32, 16), (16, 32)]
        blocks, pipelines = [(2, 2), (4, 1), (1, 4), (4, 2), (2, 4)], [(64, 4), (128, 3)]
        names = "warp_rows", "warp_columns", "down", "across", "depth", "stages"
        shapes = dict.fromkeys(
            self.nearest(dict(zip(names, (*warp, *block, *pipeline), strict=True)))
            for warp, block, pipeline in combinations(warps, blocks, pipelines)
        )
        splits = self.knobs["split"].values
        configs = (Config({**c, "split": n}) for c in shapes for n in splits(self, c))
        return min(configs, key=self.cycles)

    def _steps(self, config: Config) -> int:
        return ceil_div(self._k * self.product.a.bits, 8 * config.depth)

    def _tiles(self, config: Config) -> int:
        rows, columns = self.tile(config)
        return self.product.row_tiles(rows) * ceil_div(self.product.columns, columns)

    def _stage_bytes(self, config: Config) -> int:
        return int(sum(self.tile(config)) * config.depth)

    def cycles(self, config: Config) -> float:
        """A rough estimate of the time. Blocks that share a multiprocessor hide each other's
        barriers, and the filling of their pipelines."""
        area, warps = math.prod(self.tile(config)), config.down * config.across
        blocks = ceil_div(self._tiles(config) * config.split, self.machine.threads)
        stage, together = self._stage_bytes(config), min(blocks, self.resident(config))
        running = warps * together
        fragments = warps * (config.warp_rows + config.warp_columns) * config.depth
        costs = (
            area * config.depth / _PRODUCTS_PER_CYCLE * max(0.6 + 1.6 / running, 4 / running),
            (fragments + stage) / _SHARED_RATE,
            stage / _L2_RATE,
        )
        latency = _FILL_CYCLES / 2 / (config.stages - 1) / together
        step = max(*costs, latency) + sum(costs) / 8 + stage / running / _ISSUE_RATE
        step *= 1.15 if together == 1 else 1
        itemsize = 12 if config.split > 1 else result_of(self.problem).dtype.itemsize
        ends = area * itemsize / _STORE_RATE + _FILL_CYCLES / together
        cycles = blocks * (ceil_div(self._steps(config), config.split) * step + ends)
        return float(cycles + (config.split > 1) * _LAUNCH_CYCLES)
