"""What a config of the tensor-core schedule costs, estimated from the shape and the machine."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.runtime.config import Config
from tilewright.schedules.gpu.shape import has_residual
from tilewright.targets.cuda.hardware import LINE, SLAB, usable_processors
from tilewright.targets.sizes import ceil_div

if TYPE_CHECKING:
    from tilewright.schedules.cuda.gemm.space import CudaGemmSpace

DEEP_STEPS = 12
"""From so many on, the products of a tile take longer than a slow epilogue."""

# Fitted to an H100's times: clock cycles, and bytes a cycle for one multiprocessor.
_SUMS_PER_CYCLE = 32  # each over one step of 128 bytes
_L2_RATE, _ARRIVAL_RATE, _STORE_RATE, _EXCHANGE_RATE, _MEMORY_RATE = 45, 70, 26, 12, 11
_PARTIAL_RATE = 8  # to store partial sums and read them again; this one is from an H200
# On an H200, for a few tiles' rows: the rate of memory, and the share of the weights that is paid
# for again if blocks fetch the same ones without multicast.
_FEW_ROWS, _STREAMING_RATE, _REREAD_SHARE = 256, 14, 0.2
_BURST_RATE, _SHORT_STEPS = 62, 32
_HANDING_RATE = 24  # for stream-K to store a tile's sums, or to read them
# Each of these adds so much for a result: a curved activation, a residual, and unaligned stores.
_FINISH_CYCLES = 0.1
_CURVES = ("gelu_erf", "gelu_tanh", "swish", "logistic", "tanh", "mish", "elu", "soft_relu", "exp")
_CLUSTER_CYCLES, _LAUNCH_CYCLES, _LEAST_STEP_CYCLES = 2000, 4000, 200


class GemmCosts:
    def __init__(self, space: "CudaGemmSpace") -> None:
        self._space, self.problem = space, space.problem
        self.product, self.machine = space.product, space.machine

    def is_short(self, config: Config) -> bool:
        return self._waves(config) * self._space.steps <= _SHORT_STEPS

    def _waves(self, config: Config) -> int:
        cluster = config.down * config.across * self._space.splits(config)[0]
        blocks = self._space.tiles(config, config.down, config.across) * config.split
        return ceil_div(blocks, usable_processors(self.machine, cluster))

    def _loaded_bytes(self, config: Config) -> float:
        return float(LINE * (config.rows / config.across + config.columns / config.down))

    def cycles(self, config: Config) -> float:
        """A rough estimate of the time, enough to choose a default."""
        space, processors = self._space, self.machine.threads
        area, waves = config.rows * config.columns, self._waves(config)
        busy = min(1, space.tiles(config) * config.split / processors + (config.team == "stream"))
        arriving = LINE * (config.rows + config.columns) / _ARRIVAL_RATE
        # A short launch ends before the demands on L2 have built up.
        rate = _BURST_RATE if self.is_short(config) else _L2_RATE
        loading = max(arriving, busy * self._loaded_bytes(config) / rate)
        step = max(area / _SUMS_PER_CYCLE, loading, _LEAST_STEP_CYCLES) + loading / 12
        steps = space.steps * space.needed if space.skips_taps(config) else space.steps
        summing = math.ceil(steps / config.split) * step
        split, parts = space.splits(config)
        storing = area * space.itemsize / split / _STORE_RATE
        storing = 4 * area / _PARTIAL_RATE if parts > 1 else storing
        cycles = waves * (summing + storing) + (split > 1) * 4 * area / _EXCHANGE_RATE
        if config.team == "pingpong":  # One warpgroup alone does not quite fill the tensor cores.
            cycles = waves * max(1.1 * summing, storing) + storing
        if config.team == "stream":
            cluster = config.down * config.across
            each = space.tiles(config, config.down, config.across) / cluster / space.streams(config)
            handing = (1 + math.ceil(1 / each)) * 4 * area / _HANDING_RATE
            cycles = 1.15 * each * summing + waves * storing + handing + _LAUNCH_CYCLES
        cycles += self._exposed_cycles if config.team != "pingpong" else 0
        clustered = config.down * config.across * split > 1
        fixed = (
            _LAUNCH_CYCLES if parts > 1 or config.team == "stream" else clustered * _CLUSTER_CYCLES
        )
        return float(max(cycles, self._memory_cycles(config)) + cycles / 10 + fixed)

    @cached_property
    def _exposed_cycles(self) -> float:
        """What ping-pong would hide of a slow epilogue, behind a deep sum and many tiles."""
        p, problem = self.product, self.problem
        curves = sum(getattr(op, "alg", "") in _CURVES for op in problem.attributes.post_ops)
        work = curves / p.sums + has_residual(problem) + self._space.is_unaligned
        hidden = max(0, p.batch * p.rows * p.columns / self.machine.threads - 256 * 256)
        return float(hidden * work * _FINISH_CYCLES * (self._space.steps >= DEEP_STEPS))

    def _memory_cycles(self, config: Config) -> float:
        """A product of few rows streams weights, and an idle multiprocessor asks for none."""
        space, p, processors = self._space, self.product, self.machine.threads
        idling = (self._waves(config) * processors / space.tiles(config) / config.split) ** 0.25
        is_flat = p.batch == 1 and SLAB < p.rows <= min(_FEW_ROWS, p.columns // 4)
        if self.problem.driver == "matmul" and is_flat:
            rereads = p.rows > config.rows * config.down
            size = space.footprint + rereads * _REREAD_SHARE * self.problem.inputs["wei"].nbytes
            return float(idling * size / processors / _STREAMING_RATE)
        streams = (p.sizes or space.block_scaled or p.sums > 1) and p.rows <= SLAB
        return float(space.footprint / processors / _MEMORY_RATE * (idling if streams else 1))
