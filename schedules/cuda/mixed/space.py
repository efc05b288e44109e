"""The knobs of the schedule for 16-bit activations times narrower weights."""

import math
from collections.abc import Iterable

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import ranges_in
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.shape import BYTES, FP8, HALVES, MmaShape, run_of
from tilewright.schedules.space import Space, knob
from tilewright.targets.cuda.hardware import BARRIER_BYTES, BOX_BYTES, SLAB, owners, require_hopper
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

K_TILE = 128
"""Elements of the sum in one stage."""

_LEAST_GROUP = 32
_SUM_REGISTERS = {1: 128, 2: 128, 3: 64, 4: 32}


class MixedSpace(Space):
    """Each of a block's warpgroups decodes 64 columns of weights, for the same `rows`."""

    name = "mixed"
    drivers = ("matmul", "ip", "grouped")
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        require_hopper(problem, machine)
        self.product = p = MmaShape.of(problem)
        if p.a not in HALVES or p.b not in (*BYTES, *FP8, DType.S4, DType.U4):
            raise UnsupportedError(f"{p.b} weights are not decoded for a src of {p.a}")
        self.group = math.gcd(K_TILE, run_of(problem, "wei_scales", "wei_zero_points"))
        if self.group < _LEAST_GROUP or run_of(problem, "src_scales"):
            raise UnsupportedError(f"only weights may have groups, in multiples of {_LEAST_GROUP}")
        zeros = problem.inputs.get("wei_zero_points")
        if "src_zero_points" in problem.inputs or (zeros and not self._subtracts(zeros.type)):
            raise UnsupportedError(f"these zero points cannot be subtracted exactly in {p.a}")
        self.promotes = bool(run_of(problem, "wei_scales"))
        self.steps, self._is_tall = ceil_div(p.k, K_TILE), p.rows > 128
        self.version += self._is_tall

    def admit(self, ranged: Problem) -> None:
        if ranges_in(ranged.inputs["wei"].shape):
            raise UnsupportedError("weights that are decoded need a fixed shape")

    def _subtracts(self, zeros: DType) -> bool:
        """bf16 holds the integers up to 256; f16, up to 2048."""
        a, b = self.product.a, self.product.b
        fitting = (zeros.bits == 4 and b.bits == 4) or zeros is b
        return b.is_integer and (fitting or (a is DType.F16 and zeros.bits <= 8))

    @knob
    def rows(self, config: Config) -> Iterable[Value]:
        """The rows of activations (M) in a block's tile. The weights are decoded once for each
        tile."""
        sizes = [n for n in (8, 16, 32, 64, 128, 256) if n * (1 + self.promotes) <= 256]
        enough = min((n for n in sizes if n >= self.product.rows), default=sizes[-1])
        return [n for n in sizes if min(enough, 64) <= n <= enough]

    @knob
    def warpgroups(self, config: Config) -> Iterable[Value]:
        """The consumer warpgroups of a block. Each decodes 64 columns of weights, and all share
        the loads of activations."""
        most = ceil_div(self.product.columns, SLAB)
        return [n for n, room in _SUM_REGISTERS.items() if self.sums(config) <= room and n <= most]

    @knob
    def split(self, config: Config) -> Iterable[Value]:
        """Split-K: the blocks of a cluster that each sum a part of K for one tile. It keeps more
        loads in flight when there are few tiles."""
        most = min(8, self.steps, 16 * self.machine.threads // self._slabs(config))
        room = self._most_stages(config) * self._stage_bytes(config)
        return [1, *(n for n in range(2, most + 1) if self._exchange_bytes(config, n) <= room)]

    @knob
    def stages(self, config: Config) -> Iterable[Value]:
        """The depth of the pipeline in shared memory, in steps of 128 elements of K. A shallower
        one lets more blocks share a multiprocessor."""
        least = ceil_div(self._exchange_bytes(config, config.split), self._stage_bytes(config))
        most = self._most_stages(config)
        return sorted({max(least, min(n, most)) for n in (2, 3, 4, 5, 6, 8, 10, 12, 16)})

    def sums(self, config: Config) -> int:
        """Registers that hold them, in each thread."""
        return int(config.rows // 2 * (1 + self.promotes))

    def is_persistent(self, config: Config) -> bool:
        """With many rows, blocks take one tile after another, and keep their pipelines full."""
        return self._is_tall and config.split == 1

    def decodes_ahead(self, config: Config) -> bool:
        """Whether a step's first weights are decoded behind the products of the step before."""
        roomy = config.warpgroups <= 2 or self.sums(config) <= 32
        return self._is_tall and self.group == K_TILE and roomy

    def across(self, config: Config) -> int:
        """The blocks that share each tile of activations by multicast."""
        tiles = ceil_div(self.product.columns, SLAB * config.warpgroups)
        waves = self._slabs(config) / config.warpgroups / self.machine.threads
        pairs = (tiles % 2 == 0 or tiles > 16) and waves > 1 and not self.product.sizes
        return 2 if pairs and self.is_persistent(config) else 1

    def buffers(self, config: Config) -> int:
        """Staging buffers for each warp's output: what the pipeline leaves room for."""
        spare = self.machine.l1 - BARRIER_BYTES - config.stages * self._stage_bytes(config)
        fitting = min(config.rows // SLAB, spare // (4 * config.warpgroups * BOX_BYTES))
        return int(fitting) if self.is_persistent(config) else 0

    def default(self) -> Config:
        """As many warpgroups as hide the decoding, in blocks that all run at once."""
        config, processors = self.nearest({"rows": 256}), self.machine.threads
        slabs, narrow = self._slabs(config), self.product.b.bits == 4 and config.rows <= 32
        split = min(4, max(1, (4 if narrow else 2) * processors // slabs))
        warpgroups = ceil_div(slabs * split, processors) if split <= 2 else 1
        if config.rows >= 128:  # Two share each load of the activations, and have registers enough.
            warpgroups, split = 2, min(split, 2)
        stages = 4 if self._is_tall and split == 1 else 8  # This leaves room to stage the output.
        return self.nearest({**config, "warpgroups": warpgroups, "split": split, "stages": stages})

    def _slabs(self, config: Config) -> int:
        p = self.product
        return p.row_tiles(config.rows) * ceil_div(p.columns, SLAB)

    def _stage_bytes(self, config: Config) -> int:
        """At most: each group of a column has up to 8 bytes for its scale and zero point."""
        weights = SLAB * (K_TILE * self.product.b.bits // 8 + K_TILE // self.group * 8)
        return ceil_div(2 * config.rows * K_TILE + config.warpgroups * weights, 1024) * 1024

    def _most_stages(self, config: Config) -> int:
        room = self.machine.l1 - BARRIER_BYTES - self.product.table_bytes
        return room // self._stage_bytes(config)

    def _exchange_bytes(self, config: Config, split: int) -> int:
        sums = 4 * config.rows * config.warpgroups * SLAB
        return int(sums * split // owners(config.rows, split)) if split > 1 else 0
