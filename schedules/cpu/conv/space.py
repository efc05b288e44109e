"""The knobs of direct convolution: those of the GEMM, whose rows are now one line of pixels."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from math import gcd, prod
from typing import Self

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import Size
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu.conv.image import ImageShape
from tilewright.schedules.cpu.gemm.shape import GemmShape
from tilewright.schedules.cpu.gemm.space import WORK_PER_THREAD, GemmSpace
from tilewright.schedules.cpu.sharing import Tasks, evenly_shared, lengths
from tilewright.schedules.space import knob
from tilewright.targets.instructions import MMAS, Mma
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import MANY_THREADS, ceil_div, even_blocks, round_up

LONG_LINE = 64
_SIDES = (6, 7, 8, 10), (14, 19, 24, 28), (41, 56, 64, 75)
"""Small, medium and large squares of outputs, which stand for images whose size varies."""


class ConvSpace(GemmSpace):
    name = "conv"
    drivers = ("conv", "deconv")
    version = 1
    least_fill = 0.3

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.version += self.weighs_lines

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        assert isinstance(problem, Convolution)
        self.image = ImageShape.of(problem)
        self.require_fit()
        return self.image.shape()

    def require_fit(self) -> None:
        image = self.image
        if image.is_depthwise or (image.is_pointwise and not image.channels_first):
            raise UnsupportedError("pointwise and depthwise convolutions have their own schedules")

    def admit(self, ranged: Problem) -> None:
        """The batch and the image's sides may vary."""

    @property
    def varying(self) -> list[bool]:
        """For each spatial axis, whether its length is known only at run time."""
        return [isinstance(side, Size) for side in self.ranged.outputs["dst"].shape[2:]]

    @property
    def rows_vary(self) -> bool:
        return self.varying[-1]

    @property
    def lines_vary(self) -> bool:
        return any(self.varying[-2:-1])

    @knob
    def rows(self, c: Config) -> Iterable[int]:
        """The pixels of one line in a register tile. With very few channels the most is lower,
        since each pixel's value then stays in a register for its next tap."""
        rows = list(GemmSpace.rows.values(self, c))
        if self.image.merged or not self.is_short(MMAS[c.dot]):
            return rows
        most = (self.machine.target.registers - 1 - c.vectors) // (c.vectors + 1)
        return [count for count in rows if count <= most] or [most]

    @knob
    def wei(self, c: Config) -> Iterable[str]:
        """How weights reach the inner loop: `packed` on each call if they vary, and otherwise read
        a `step` at a time from the panels that were packed when they were bound."""
        return ["packed" if self.variable_weights else "step"]

    @knob
    def src(self, c: Config) -> Iterable[str]:
        """Whether src is read in `place`, skipping all its padding, or from a `patch`, which is a
        padded copy of the pixels that one task reads."""
        whole_groups = self.shape.a_along_k and self.shape.k % MMAS[c.dot].k_pack == 0
        ready = self.src_is_operand(c) and whole_groups and self._skips_pixels(c)
        if self.lies_in_tiles(c) and not self.image.merged:
            return ["patch", "place"]
        return ["place", "patch"] if ready else ["patch"]

    @knob
    def m_block(self, c: Config) -> Iterable[int]:
        """The pixels of a line in one task. It is all of them, unless lines are long or too few to
        share among the threads. Where their length varies, it is the most."""
        if self.rows_vary:
            sizes = [round_up(pixels, c.rows) for pixels in (512, 256, 128, 64, 16)]
            return [size for size in sizes if self._fits(c, 1, size)] or [c.rows]
        sizes = even_blocks(self.shape.m, c.rows, c.threads)
        if c.src == "place" and self.image.border and self.shape.m < 4 * LONG_LINE:
            return sizes[:1]
        sizes = [size for size in sizes if self._fits(c, 1, size)] or sizes[-1:]
        lines = self.shape.batch * ceil_div(self.shape.n, c.n_block)
        return [
            size for size in sizes if size >= LONG_LINE or size == sizes[0] or lines < 4 * c.threads
        ]

    @knob
    def order(self, c: Config) -> Iterable[str]:
        """Which loop of a task is the outer: over panels of `columns` (output channels), which
        keeps weights in the cache, or over `rows` (pixels), which keeps src there."""
        both = c.n_block > c.vectors * self.lanes(c) and "dst" not in self.transposed_images(c)
        return ["columns", "rows"] if both else ["columns"]

    @knob
    def lookahead(self, c: Config) -> Iterable[int]:
        """1 if the tiles that share a panel of weights prefetch the next into L2, or else 0."""
        return [0, 1] if self.streams(c) and c.order == "columns" else [0]

    @knob
    def fetch_dst(self, c: Config) -> Iterable[int]:
        """The cache level into which a tile of dst is prefetched while it is summed, or 0."""
        plain = self.image.phases == 1 and "dst" not in self.transposed_images(c)
        return GemmSpace.fetch_dst.values(self, c) if plain else [0]

    @knob
    def line_block(self, c: Config) -> Iterable[int]:
        """The lines of dst in one task. More lines share more of a patch and of the weights, as
        long as the patch fits in L2."""
        sizes = even_blocks(32 if self.lines_vary else self.image.lines, 1, c.threads)
        return [size for size in sizes if self._fits(c, size, c.m_block)] or [1]

    @knob
    def skip(self, c: Config) -> Iterable[str]:
        """Which padding is left out of the sum: only whole `lines` of it, or single `pixels` as
        well, which takes a copy of the inner loop for each tile at a border."""
        if c.src == "place":
            return ["pixels"]
        whole = c.m_block >= self.shape.m and not self.rows_vary
        gains = self.image.border and whole and self._skips_pixels(c)
        return ["pixels", "lines"] if gains else ["lines"]

    def _skips_pixels(self, c: Config) -> bool:
        """Whether the padding of a line lies in a few tiles, and the same for every task. That of a
        wide dilation is so large a share that it pays to test each row."""
        image = self.image
        wide = image.dilations[-1] > 1 and not self.is_short(MMAS[c.dot]) and not self.rows_vary
        fixed = (wide or image.border <= 2 * c.rows) and (image.phases == 1 or not image.border)
        return fixed and not image.merged and not MMAS[c.dot].uses_tiles

    def transposed_images(self, c: Config) -> list[str]:
        """Which of src and dst are channels first, and so are transposed in registers."""
        return self.image.channels_first if MMAS[c.dot].accumulator.bits == 32 else []

    @property
    def rows_per_weight(self) -> int:
        return self.shape.m * self.image.lines

    def is_brief(self, mma: Mma) -> bool:
        return super().is_brief(mma) or (self.image.merged == 1 and self.shape.taps <= 7)

    def lacks_registers(self, c: Config) -> bool:
        """A short line of merged taps is loaded early, into a register for each pixel."""
        short = self.image.merged > 0 and self.is_short(MMAS[c.dot])
        return short and c.rows * (c.vectors + 1) > 0.75 * self.machine.target.registers

    def compression(self, c: Config) -> int:
        return 1

    def patch_bytes(self, c: Config, lines: int, pixels: int) -> int:
        image, mma = self.image, MMAS[c.dot]
        values = image.patch_pixels(lines, pixels, c.get("src") != "place") * image.channels
        if image.merged == 1 and mma.uses_tiles:  # a window for each output
            window = round_up(self.shape.k, mma.k_pack * mma.k_groups)
            values = image.patch_pixels(lines, 1) // image.taps[-1] * pixels * window
        return values * mma.a.bits // 8

    def _fits(self, c: Config, lines: int, pixels: int) -> bool:
        totals = 4 * lines * pixels * c.n_block * (c.k_block < self.shape.k)
        return bool(
            self.patch_bytes(c, lines, pixels) * (c.src == "patch") + totals <= self.machine.l2
        )

    def balance(self, c: Config) -> float:
        s, lines = self.shape, self.image.lines
        count = ceil_div(s.m, c.m_block) * ceil_div(s.n, c.n_block)
        count *= s.batch // lines * ceil_div(lines, c.line_block)
        task = c.line_block * min(c.m_block, s.m) * min(c.n_block, s.n)
        return float(s.batch * s.m * s.n / c.threads / ceil_div(count, c.threads) / task)

    @property
    def columns_first(self) -> bool:
        return False

    def line_work(self, c: Config) -> list[int]:
        """That of each block of lines. Padding is left out of the sum, so the borders have less."""
        taps = self._line_taps
        return [sum(taps[at : at + c.line_block]) for at in range(0, len(taps), c.line_block)]

    @cached_property
    def _line_taps(self) -> list[int]:
        return self.image.taps_inside(-2)

    @cached_property
    def weighs_lines(self) -> bool:
        """Whether threads get runs of equal work, since runs of equal length would be uneven."""
        if self.machine.threads < MANY_THREADS:
            return False
        return max(self._line_taps) * len(self._line_taps) > 1.12 * sum(self._line_taps)

    def tasks(self, c: Config) -> Tasks:
        s, lines, planes = self.shape, self.line_work(c), self.image.taps_inside(-3)
        batch = planes * (s.batch // self.image.lines // len(planes))
        loops = lines, lengths(s.m, c.m_block), batch, self.column_work(c)
        return Tasks(loops, lines if self.weighs_lines else ())

    def default(self) -> Config:
        block = "n_block", "m_block", "line_block"
        return evenly_shared(self, ConvSpace.usual_config, ("vectors", "rows", "src"), block)

    def usual_config(self) -> Config:
        start = {"dot": self.usual_mma()}
        threads = max(1, int(self.instructions(self.nearest(start)) / WORK_PER_THREAD))
        first = self.nearest(start := start | {"threads": threads})
        tiles = [
            self.nearest(start | {"vectors": vectors, "rows": rows})
            for vectors in self.vectors.values(self, first)
            for rows in self.rows.values(self, self.nearest(start | {"vectors": vectors}))
        ]
        calls = self._calls()
        cycles = {tile: prod(call.tile_cost(tile) for call in calls) for tile in tiles}
        costs: dict[Config, float] = {}
        for tile in sorted(tiles, key=cycles.__getitem__)[: 1 if self.rows_vary else 3]:
            wanted = {name: tile[name] for name in ("dot", "threads", "vectors", "rows")}
            wanted |= self.preferences(tile)
            found = [self.nearest(wanted)]
            for name in ("n_block", "m_block", "line_block"):
                sizes = self.knobs[name].values
                found = [Config({**c, name: size}) for c in found for size in sizes(self, c)]
            for c in found:
                chosen = {name: c[name] for name in ("n_block", "m_block", "line_block")}
                cost = prod(self._cost_at(call, c) for call in calls)
                costs[Config(wanted | chosen)] = cycles[tile] * cost
        return self.nearest(min(costs, key=costs.__getitem__))

    def _calls(self) -> list[Self]:
        """The spaces of the fixed shapes that the default must suit.

        Those for a range do not follow its sample point closely, so that few configs serve it all.
        """
        if not self.ranged.ranges:
            return [self]
        images, batch = self.problem.outputs["dst"].shape[0], self.ranged.outputs["dst"].shape[0]
        few = min(images, ceil_div(self.machine.threads, 2)) if batch != images else images
        axes = list(zip(self.image.outputs, self.varying, strict=True))
        pixels = prod(length for length, varies in axes if varies)
        sides = next((each for each in _SIDES if pixels <= 1.5 * each[-1] ** 2), _SIDES[-1])
        calls = []
        for position, side in enumerate(sides if any(self.varying) else sides[:2]):
            call, length = copy(self), round(side ** (2 / max(1, sum(self.varying))))
            outputs = tuple(length if varies else fixed for fixed, varies in axes)
            call.image, call.ranged = replace(self.image, outputs=outputs), self.problem
            shape, count = call.image.shape(), few + (batch != images and position == 0)
            call.shape = replace(shape, batch=shape.batch // images * count)
            calls.append(call)
        return calls

    def _cost_at(self, call: Self, c: Config) -> float:
        """Of the blocks that a call makes, evened out along an axis that varies."""
        if not (self.lines_vary or self.rows_vary):
            return call.block_cost(c)
        lines, pixels = call.image.lines, call.shape.m
        across = ceil_div(self.shape.n, c.n_block)
        name, size, step = (
            ("line_block", lines, 1) if self.lines_vary else ("m_block", pixels, c.rows)
        )
        count = round_up(ceil_div(size, int(c[name])), c.threads // gcd(c.threads, across))
        even = Config({**c, name: round_up(ceil_div(size, count), step)})
        idle = c.line_block * c.m_block / (even.line_block * min(even.m_block, pixels))
        return float(call.block_cost(even) * idle ** (0.01 if c.src == "patch" else 0.0005))

    def preferences(self, c: Config) -> dict[str, Value]:
        """The untuned values of the knobs that are neither the tile's nor the block's sizes."""
        panel = c.vectors * self.lanes(c) * self.k_block_bytes(c)
        distant = self.weight_bytes > self.machine.l2 / 2
        near = self.shape.n * self.k_block_bytes(c) <= self.machine.l1 / 2
        overlap = self.image.merged or self.is_short(MMAS[c.dot])
        l2, tiles = self.machine.l2, MMAS[c.dot].has_tile_registers
        room = l2 * 5 // 8 if tiles else l2 // 2 if panel <= l2 // 2 else l2 // 4
        far = self.shape.problem.dst.nbytes > self.machine.l3 // 2
        spills = self.is_short(MMAS[c.dot]) and self.image.taps[-1] > 1 < c.vectors
        ahead = self.shape.n * self.k_block_bytes(c) > l2 * (0.6 if tiles else 1)
        step = MMAS[c.dot].k
        in_place = tiles and self.spares_copy(c) and not self.image.merged
        return {
            **({"src": "place"} if in_place else {}),
            **(self.for_tiles(c, distant) if tiles else {}),
            **({"passing": "none"} if near else {}),
            # In place, each pixel at a border that varies is a branch in the inner loop.
            **({"src": "patch"} if self.rows_vary and self.image.border > 2 else {}),
            # With its taps unrolled, a short sum keeps every pixel in a register, and spills.
            **({"src": "patch", "skip": "lines"} if spills else {}),
            **({"fetch_dst": 2} if self.stores_bind and far else {}),
            "unroll": 1 if overlap else self.usual_unroll(c.dot),  # Overlapping rows would spill.
            "k_block": round_up(ceil_div(self.shape.k, ceil_div(panel, room)), step),
            "lookahead": int(ahead),
        }

    def for_tiles(self, c: Config, distant: bool) -> dict[str, Value]:
        """The next tap reads nearly the same pixels, so they are what should stay in L1."""
        wanted = super().for_tiles(c, distant) | {"passing": "wei"}
        if self.image.merged and self.weight_bytes <= self.machine.l1:  # Windows are read once.
            wanted["passing"] = "src" if self.shape.taps > 3 else "none"
        return wanted | {"prefetch": 0} if self.rows_per_weight > 2 * c.rows else wanted

    def block_cost(self, c: Config) -> float:
        """Time relative to the arithmetic alone: imbalance, copies, and traffic from beyond L2."""
        s, l2 = self.shape, self.machine.l2
        pixels, columns = min(c.m_block, s.m), min(c.n_block, s.n)
        outputs, patch = c.line_block * pixels, self.patch_bytes(c, c.line_block, pixels)
        column = s.taps * s.k * MMAS[c.dot].a.bits / 8
        copies = (8 if c.src == "patch" else 2) * patch / (outputs * columns * column)
        weights = 2 / outputs if s.n * column > l2 / 2 else 0.25 / outputs
        if not MMAS[c.dot].has_tile_registers:  # A panel, its pixels and their sums share L2.
            share, panel = min(1, c.k_block / s.k), c.vectors * self.lanes(c) * column
            held = share * (patch + panel) + 4 * outputs * columns * (share < 1)
            weights += 2 / outputs * (s.n * column > l2) + 0.3 * max(0, held / l2 - 0.6)
        # What is fetched beside one group's channels must wait in L2 for the others.
        if (groups := self.image.problem.groups) > 1:
            narrow = MMAS[c.dot].has_tile_registers and self.image.merged
            weights += max(0, groups * patch / l2 - 0.5) * (0.3 if narrow else 0.02)
        # A line's borders are peeled only if it is whole. Otherwise every row is tested.
        tested = c.src == "place" or (self.image.merged and not self.ranged.ranges)
        copies += 0.1 * (tested and self.image.border > 0 and pixels < s.m)
        return float((1 + copies + weights + 0.05 * patch / l2) / self.balance(c))
