"""The knobs of the tensor-core schedule."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import product as combinations

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import Size, least
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cuda.gemm.cost import DEEP_STEPS, GemmCosts
from tilewright.schedules.gpu.shape import (
    FP8,
    GRADIENTS,
    HALVES,
    LAYERS,
    MmaShape,
    has_extra_inputs,
    has_residual,
    has_unaligned_rows,
    result_of,
    run_of,
    scale_run,
)
from tilewright.schedules.space import Space, knob
from tilewright.targets.cuda.hardware import (
    BARRIER_BYTES,
    BOX_BYTES,
    LINE,
    SLAB,
    owners,
    require_hopper,
    usable_processors,
)
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

# Registers that a thread can spare for sums, by the number of consumer warpgroups. ptxas holds one
# wgmma, which takes 26 more, to what a thread has at its launch: with three, 128.
_SUM_REGISTERS = {1: 200, 2: 200, 3: 100}
_SUMS_WITHOUT_TRADING = {1: 208, 2: 96, 3: 64}
_MAX_STAGES, _MAX_CLUSTER, _LEAST_PART_STEPS = 12, 8, 4
_ENOUGH_STAGES = 6
_HOT_STEPS, _HOT_SUMS = 2, 3 << 20  # Weights this shallow are fetched by all blocks, very often.
_MAX_SCALES = 4  # of B, in the width of a tile


class CudaGemmSpace(Space):
    """A block multiplies `rows` by `columns`, 128 bytes of the sum to a stage."""

    name = "gemm"
    drivers = ("matmul", *LAYERS, *GRADIENTS, "grouped")
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        require_hopper(problem, machine)
        p = MmaShape.of(problem)
        if p.of_weights and p.windowed:  # Each tap's channels fill whole panels.
            p = replace(p, columns=p.columns // p.channels * ceil_div(p.channels, SLAB) * SLAB)
        self.product = p
        k_tile, run = LINE * 8 // p.a.bits, scale_run(problem, p)
        self.steps = p.taps * ceil_div(p.k, k_tile)
        # The tensor cores add fp8 products with about 14 bits, which long sums cannot afford.
        self.promotes = bool(run) or p.a in FP8
        if p.a in FP8 and problem.attributes.acc_mode not in ("relaxed", "any"):
            raise UnsupportedError("wgmma does not add fp8 products in full float32")
        wei, self._scale_columns = problem.inputs.get("wei", result_of(problem)), 0
        if run_of(problem, "wei_scales") and (count := problem.inputs["wei_scales"].shape[-1]) > 1:
            self._scale_columns = p.columns // count
        self.block_scaled = bool(run) and self._scale_columns % 32 == 0
        is_deconv, self.is_unaligned = problem.driver == "deconv", has_unaligned_rows(problem, p)
        self.scatters = is_deconv or self.is_unaligned
        # The share of the steps that are left once a deconvolution's missing taps are skipped.
        self.needed = 1.0
        if is_deconv and p.windowed:
            whole = p.batch * p.taps * p.k * p.columns
            self.needed = max(math.prod(wei.shape) / whole, 1 / self.steps)
        is_plain = p.batch == p.sums == 1 and not (p.sizes or p.windowed or p.of_weights)
        is_hot = self.steps <= _HOT_STEPS and p.rows * p.columns >= _HOT_SUMS
        self.pads_weights = is_plain and is_hot and p.k % k_tile != 0 and not problem.constants
        # With fewer steps, the producer is so far ahead that prefetching loses.
        self.prefetches = has_residual(problem) and self.steps >= DEEP_STEPS
        self.version += self.block_scaled or is_deconv or p.of_weights
        self.version += self.is_unaligned + self.pads_weights + has_extra_inputs(problem)
        along_columns = wei.order[-1] == (len(wei.shape) - 1 if problem.driver == "matmul" else 0)
        # A grouped matmul's configs must suit any layout of its weights, which is not in its key.
        in_place = along_columns and not (problem.constants or self.pads_weights)
        self._panelled = p.b in HALVES and (p.sizes or p.of_weights or in_place)
        self._room = machine.l1 - BARRIER_BYTES - p.table_bytes
        self.footprint = sum(
            s.nbytes for s in (*problem.inputs.values(), *problem.outputs.values())
        )
        self.footprint -= wei.nbytes // wei.shape[0] * p.sizes.count(0)
        self.itemsize = 4 if p.reorders else result_of(problem).dtype.itemsize

    def admit(self, ranged: Problem) -> None:
        src = ranged.inputs["src"].shape
        k = src[-1] if ranged.driver == "matmul" else math.prod(src[1:])
        if least(k) < 1 or (isinstance(k, Size) and self.promotes and ranged.driver == "matmul"):
            raise UnsupportedError(
                "wgmma needs a sum that is never empty, and fixed if it is scaled"
            )

    @knob
    def team(self, config: Config) -> Iterable[Value]:
        """How a block's consumer warpgroups divide the work. With `cooperative` they share the
        rows of one tile. With `pingpong` two have a tile each and take turns at the tensor
        cores, which hides the epilogue and suits a short K. `stream` is stream-K: they cooperate,
        and the last tiles are cut along K so that every multiprocessor has as many steps."""
        streams = self.steps >= 2 * _LEAST_PART_STEPS and not self.product.sizes
        streams &= self.product.sums == 1
        return ["cooperative", *["pingpong"] * (not self.promotes), *["stream"] * streams]

    @knob
    def rows(self, config: Config) -> Iterable[Value]:
        """The height (M) of a block's tile, in multiples of the 64 rows of one wgmma."""
        most = 128 if self.product.sums > 1 and config.team == "pingpong" else 256
        return range(SLAB, min(most, ceil_div(self.product.rows, SLAB) * SLAB) + 1, SLAB)

    @knob
    def columns(self, config: Config) -> Iterable[Value]:
        """The width (N) of a block's tile, and of its wgmma. A larger tile loads fewer bytes for
        each product, and a smaller one leaves fewer multiprocessors idle in the last wave."""
        step = 16 if self.product.a.is_integer or self.itemsize == 1 else 8
        step = SLAB if self.product.of_weights and self.product.windowed else step
        step = 2 * (SLAB if self._panelled else 16) if self.product.sums > 1 else step
        most = 2 * _SUM_REGISTERS[self.consumers(config)] // (self.slabs(config) + self.promotes)
        most = min(256, most, ceil_div(self.product.columns, step) * step)
        sizes = [n for n in range(step, most + 1, step) if n >= 96 or n % 16 == 0 or n == most]
        block = self._scale_columns if self.block_scaled else 0
        return [n for n in sizes if n <= _MAX_SCALES * math.gcd(n, block)]

    @knob
    def split(self, config: Config) -> Iterable[Value]:
        """Split-K: the blocks that each sum a part of K for one tile. It pays only while there
        are too few tiles for the multiprocessors. Up to 8 form a cluster and add their sums in
        shared memory. More store theirs in scratch memory, and a second launch adds them."""
        most = min(_MAX_CLUSTER, self.steps, 2 * self.machine.threads // self.tiles(config))
        if config.team != "cooperative" or self.product.sums > 1:
            return [1]
        room = self._most_stages(config) * self._stage_bytes(config)
        near = [n for n in range(2, most + 1) if self._exchange_bytes(config, n) <= room]
        most = min(self.steps // _LEAST_PART_STEPS, self.machine.threads // self.tiles(config))
        wide = [n for n in (most // 2, most * 3 // 4, most) if n > _MAX_CLUSTER]
        return [1, *near, *([] if self.product.sizes else wide)]

    @knob
    def down(self, config: Config) -> Iterable[Value]:
        """The cluster's height: blocks, one below the other, that share each tile of B by
        multicast."""
        several = self.splits(config)[0] == 1 and self.product.rows > config.rows
        return [1, 2] if several and config.columns % 16 == 0 else [1]

    @knob
    def across(self, config: Config) -> Iterable[Value]:
        """The cluster's width: blocks, side by side, that share each tile of A by multicast."""
        several = self.splits(config)[0] == 1 and self.product.columns > config.columns
        return [1, 2] if several else [1]

    @knob
    def stages(self, config: Config) -> Iterable[Value]:
        """The depth of the pipeline in shared memory. A stage holds 128 bytes of K for A and B.
        More stages hide more latency, and leave less room to stage the output."""
        (split, _), most = self.splits(config), self._most_stages(config)
        exchange = self._exchange_bytes(config, split) if split > 1 else 0
        return range(max(2, most // 2, ceil_div(exchange, self._stage_bytes(config))), most + 1)

    @knob
    def band(self, config: Config) -> Iterable[Value]:
        """The order of the tiles: so many clusters' tiles are visited down a column before the
        next column is, so that the blocks under way share their operands in L2."""
        height = ceil_div(self.product.rows, config.rows * config.down)
        one_wave = self.tiles(config) <= self.machine.threads and not self.ranged.ranges
        if one_wave or self.product.columns <= config.columns:
            return [1]
        return sorted({n if self.ranged.ranges else min(n, height) for n in (1, 4, 8, 16)})

    def splits(self, config: Config) -> tuple[int, int]:
        """The parts of K within a cluster, and those among clusters."""
        return (config.split, 1) if config.split <= _MAX_CLUSTER else (1, config.split)

    def skips_taps(self, config: Config) -> bool:
        """Whether each residue of a deconvolution's strides takes only the taps that it has."""
        return self.needed < 1 and config.split == 1 and config.team != "stream"

    def streams(self, config: Config) -> int:
        """The clusters among which stream-K deals out the steps."""
        cluster = config.down * config.across
        steps = self.tiles(config, config.down, config.across) // cluster * self.steps
        fitting = usable_processors(self.machine, cluster) // cluster
        return int(min(fitting, steps // _LEAST_PART_STEPS))

    def consumers(self, config: Config) -> int:
        return 2 if config.team == "pingpong" or config.rows == 256 else int(config.rows // SLAB)

    def slabs(self, config: Config) -> int:
        """Sets of 64 rows that each consumer sums."""
        return int(
            config.rows // SLAB // (1 if config.team == "pingpong" else self.consumers(config))
        )

    def trades_registers(self, config: Config) -> bool:
        sums = (self.slabs(config) + self.promotes) * config.columns // 2
        return bool(sums > _SUMS_WITHOUT_TRADING[self.consumers(config)])

    def stored_columns(self, config: Config) -> int:
        return int(
            config.columns // self.product.sums // owners(config.columns, self.splits(config)[0])
        )

    def buffers(self, config: Config) -> int:
        """Staging buffers for each warp's output: what the pipeline leaves room for."""
        spare = self._room - config.stages * self._stage_bytes(config)
        boxes = self.slabs(config) * ceil_div(self._stored_bytes(config), LINE)
        return int(min(boxes, spare // (4 * self.consumers(config) * BOX_BYTES)))

    def default(self) -> Config:
        """The likeliest by `cycles`, among tiles that leave the epilogue some registers."""
        teams = {"cooperative": 256 * 176, "pingpong": 128 * 128, "stream": 128 * 256}
        heights = (64, 128, 256) if self.block_scaled else (64, 128, 192, 256)
        shapes = (
            (team, rows, columns)
            for team, rows in combinations(teams, heights)
            for columns in (32, 64, 96, 128, 160, 176, 192, 256, *self._filling_widths(rows))
        )
        clusters = [{}, {"down": 2}, {"across": 2}]
        splits = [{"split": n} for n in (2, 3, 4, 6)]
        splits += [each | {"split": self.machine.threads} for each in clusters]
        usual: dict[str, Value] = {"stages": _MAX_STAGES, "band": 8}
        wanted: Iterable[dict[str, Value]] = (
            usual | {"team": team, "rows": rows, "columns": columns, **more}
            for team, rows, columns in shapes
            for more in (clusters + splits if team == "cooperative" else clusters)
            if rows * columns <= teams[team] and (rows == SLAB or rows < 2 * self.product.rows)
        )
        configs = (
            c
            for c in dict.fromkeys(map(self.nearest, wanted))
            if c.rows * c.columns <= teams[c.team]
        )
        best = min(filter(self._is_safe, configs), key=self.cycles)
        if self._costs.is_short(best) and best.stages > _ENOUGH_STAGES and self.buffers(best) == 1:
            shallower = self.nearest({**best, "stages": best.stages - 1})
            return max(best, shallower, key=self.buffers)  # Its stores then wait for no buffer.
        return best

    def cycles(self, config: Config) -> float:
        return self._costs.cycles(config)

    @cached_property
    def _costs(self) -> GemmCosts:
        return GemmCosts(self)

    def _filling_widths(self, rows: int) -> list[int]:
        """The widths at which tiles of that height just fill one wave, or two."""
        height, columns = self.product.row_tiles(rows), self.product.columns
        counts = (waves * self.machine.threads // height for waves in (1, 2))
        widths = (ceil_div(columns, 8 * count) * 8 for count in counts if count)
        return [n if n >= 96 else ceil_div(n, 16) * 16 for n in widths if 32 < n <= 256]

    def _is_safe(self, config: Config) -> bool:
        """Whether it may be the default. Clusters of 7 or 8 fit the GPU unevenly. A call's groups
        differ from those in the text, so they get low tiles, which waste few rows."""
        if config.split in (7, 8):
            return False
        overlaps = config.team == "pingpong" or self.promotes or config.split > 1
        return not self.product.sizes or (overlaps and config.rows <= 128 and config.down == 1)

    def _stored_bytes(self, config: Config) -> int:
        """Of one row of what a block stores."""
        return self.stored_columns(config) * (4 if self.splits(config)[1] > 1 else self.itemsize)

    def tiles(self, config: Config, down: int = 1, across: int = 1) -> int:
        width = ceil_div(self.product.columns, config.columns * across)
        return self.product.row_tiles(config.rows * down) * width * down * across

    def _stage_bytes(self, config: Config) -> int:
        columns = ceil_div(config.columns, SLAB) * SLAB if self._panelled else config.columns
        return int((config.rows + columns) * LINE)

    def _most_stages(self, config: Config) -> int:
        room = self._room - 4 * self.consumers(config) * BOX_BYTES
        return min(_MAX_STAGES, room // self._stage_bytes(config))

    def _exchange_bytes(self, config: Config, split: int) -> int:
        return int(4 * config.rows * config.columns * split // owners(config.columns, split))
