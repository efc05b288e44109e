"""The cycles that a CPU kernel should take, and what they go to.

Each loop that is not unrolled takes as long as the slowest of its core's units and caches, a
region as long as its busiest thread, and a kernel as long as its regions and their barriers. The
rates are those of a recent x86 core. What a machine does differently is left to the correction.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil, log, log2, prod

import numpy as np

from tilewright.targets.machine import Machine
from tilewright.tuner.model.caches import LINE, Traffic, fits, footprint
from tilewright.tuner.model.correction import Array, Features
from tilewright.tuner.model.cpu_counts import Access, RegionCounts
from tilewright.tuner.model.walk import Block, Loop, slowest

_CYCLES = {
    "vector": 0.5, "tile": 16, "load": 0.5, "store": 1, "issue": 0.25,
    "from L2": 1 / 32, "from L3": 1 / 8, "from memory": 1 / 4,
}  # fmt: skip
"""For one instruction of a kind, or one byte."""

_LOOP_ENTRY, _BARRIER, _CALL = 3, 2500, 100
_TRAITS = ("masked", "gather", "split line", "prefetch", "spill", "branch", "scalar")


class _Body:
    """What each sampled thread does in one loop, less the loops in it that are not unrolled."""

    def __init__(self, region: RegionCounts, loops: tuple[Loop, ...], machine: Machine) -> None:
        self.loops, self._region, self._machine = loops, region, machine
        self.totals: dict[str, Array] = defaultdict(lambda: np.zeros(region.sampled))
        self.steps, self.updates = np.zeros((2, region.sampled))
        self.registers: dict[tuple[str, int], float] = {}
        self.sums = self.streams = self.code = 0.0
        self._chains: dict[tuple[str, int], Array] = defaultdict(lambda: np.zeros(region.sampled))

    def add(self, block: Block[Access], traffic: Traffic, cold: Sequence[float]) -> None:
        runs, unrolled = self._region.by_thread(block), len(self.loops)
        copies = prod(loop.trips for loop in block.loops[unrolled:])
        self.steps = np.maximum(self.steps, runs / copies)
        counts = defaultdict(float, block.counts)
        vector_bytes = self._machine.target.vector_bits / 8
        for access in block.accesses:
            places = prod(count for _, count in access.steps[unrolled:])
            vectors = ceil(access.width / vector_bytes)
            key, is_held = (access.buffer, access.start), access.in_registers
            if access.kind == "store" and unrolled and not access.steps[unrolled - 1][0]:
                self._chains[key] += runs / places * access.latency
                self.sums += places * vectors * bool(access.latency)
                self.updates += runs * vectors * bool(access.latency)
            if (is_held and access.kind == "store") or (not is_held and places < copies):
                self.registers[key] = places * vectors * (1 if is_held else -1)
            if not is_held:
                self._count(access, vectors * places / copies, counts)
                self.streams += places * (access.kind == "load")
            if access in traffic.streams:
                self._fetch(access, traffic, cold, counts)
        self.code += copies * (counts["vector"] + counts["load"] + counts["store"])
        for name, count in counts.items():
            self.totals[name] += runs * count

    def _count(self, access: Access, count: float, counts: dict[str, float]) -> None:
        """Copies of an access that unrolling makes alike are made once."""
        rows = access.rows[1]
        if access.kind == "prefetch":
            counts["prefetch"] += count
            counts["load"] += count
            return
        offsets = (access.start, *(stride for stride, _ in access.steps))
        splits = min(access.width / LINE, 1) * any(n % min(access.width, LINE) for n in offsets)
        counts[access.kind] += count * rows * (1 + splits)
        counts["split line"] += count * splits
        counts["gather"] += count * (rows - 1) * (access.width < LINE)

    def _fetch(
        self, access: Access, traffic: Traffic, cold: Sequence[float], counts: dict[str, float]
    ) -> None:
        machine, twice = self._machine, 1.5 if access.kind == "store" else 1
        capacities = machine.l1, machine.l2, machine.l3 / self._region.threads
        names = "from L2", "from L3", "from memory"
        for name, capacity, share in zip(names, capacities, cold, strict=True):
            size = traffic.fetched(access, capacity, name == "from L2") * share * twice
            counts[name] += size
            counts[f"stored {name}"] += size * (access.kind == "store")
            run = footprint(
                access.width, [access.rows, *access.steps[max(0, len(self.loops) - 1) :]]
            ).run
            counts[f"runs {name}"] += size / max(min(run, 4096), LINE)

    @property
    def live(self) -> float:
        """Vector registers: those that stages hold, and the fewest operands that must be kept."""
        kept = [-count for count in self.registers.values() if count < 0]
        held = sum(count for count in self.registers.values() if count > 0)
        return held + (min(kept) + 1 if kept else 0)

    def cycles(self) -> dict[str, Array]:
        """That each unit is busy, and under `total` that all of them take."""
        totals = self.totals
        if self.sums and (excess := self.live - self._machine.target.registers) > 0:
            # LLVM moves several times as many sums through memory as it has to.
            totals["spill"] = self.updates * min(1, (2 * excess + 8) / self.sums)
        work = {
            name: totals[name] + totals["spill"] * (name in ("load", "store")) for name in _CYCLES
        }
        work["issue"] = sum(work[name] for name in ("vector", "load", "store")) + totals["scalar"]
        work["issue"] += 2 * (self.steps + totals["branch"])
        cycles = {name: work[name] * each for name, each in _CYCLES.items()}
        cycles["chain"] = np.max([0 * self.steps, *self._chains.values()], 0)
        core = slowest(*(cycles[n] for n in cycles if not n.startswith("from")), overlap=5)
        caches = slowest(*(cycles[n] for n in cycles if n.startswith("from")))
        cycles["entry"] = _LOOP_ENTRY * self.steps / (self.loops[-1].trips if self.loops else 1)
        return cycles | {"total": slowest(core, caches, overlap=2) + cycles["entry"]}


def features(regions: Sequence[RegionCounts], machine: Machine, between: float) -> Features:
    """`cycles` is the logarithm of the estimate. Most others are shares of that, or of a limit.

    `between` two calls, so many bytes pass through the caches.
    """
    traffics = [Traffic(region.blocks) for region in regions]
    touched: dict[str, float] = defaultdict(float)
    for buffer, size in (pair for traffic in traffics for pair in traffic.buffers.items()):
        touched[buffer] = max(touched[buffer], size)
    own, threads = sum(touched.values()) + 1, max((each.threads for each in regions), default=1)
    capacities = machine.l1, machine.l2, machine.l3 / threads
    cold = [1 - fits(max(own, between / threads), capacity) for capacity in capacities]
    spent: dict[str, float] = defaultdict(float, total=_CALL)
    counts: dict[str, float] = defaultdict(float)
    hottest, hot, code = 0.0, Features(), 1.0
    for region, traffic in zip(regions, traffics, strict=True):
        bodies: dict[tuple[Loop, ...], _Body] = {}
        for block in region.blocks:
            loops = _rolled(block.loops)
            bodies.setdefault(loops, _Body(region, loops, machine)).add(block, traffic, cold)
        cycles = {body: body.cycles() for body in bodies.values()}
        by_thread = np.sum([each["total"] for each in cycles.values()], 0)
        busiest = int(by_thread.argmax())
        spent["idle"] += by_thread[busiest] - by_thread.mean() * region.threads / machine.threads
        for name in ("barrier", "total"):
            spent[name] += _BARRIER * log2(region.threads)
        for body, each in cycles.items():
            code += body.code
            for sums, parts in ((spent, each), (counts, body.totals)):
                for name, part in parts.items():
                    sums[name] += part[busiest]
            if each["total"][busiest] > hottest:
                hottest, hot = each["total"][busiest], _hot_loop(body, traffic, machine)
    total, issued = spent.pop("total"), counts["vector"] + counts["load"] + counts["store"] + 1
    row = {f"{name} share": part / total for name, part in spent.items()}
    row |= {f"{name} rate": counts[name] / issued for name in _TRAITS}
    for name in ("from L2", "from L3"):
        row[f"stored {name}"] = counts[f"stored {name}"] / total
        row[f"runs {name}"] = counts[f"runs {name}"] / total
    row |= {"cycles": log(total), "hot share": hottest / total, "code": log2(code)}
    row |= {"regions": len(regions), "thread share": threads / machine.threads}
    row |= {"footprint in L2": log2(own / machine.l2), "vector bits": machine.target.vector_bits}
    return row | hot


def _hot_loop(body: _Body, traffic: Traffic, machine: Machine) -> Features:
    """The loop that takes longest, with what it and the loops around it keep in cache."""
    totals, loops = body.totals, [None, None, None, *body.loops]
    row = {
        "trips": log2(body.loops[-1].trips if body.loops else 1),
        "outer trips": log2(body.loops[-2].trips if body.loops[1:] else 1),
        "tasks": log2(body.loops[0].trips if body.loops else 1),
        "hot code": log2(body.code + 1),
        "register use": body.live / machine.target.registers,
        "sums": body.sums,
        "streams": body.streams,
        "loads an operation": totals["load"].sum() / (totals["vector"] + totals["tile"] + 1).sum(),
    }
    for level in (2, 3):
        size = traffic.working_set[loops[-level]] + 1
        row[f"level {level} in L1"] = log2((traffic.crowded_set[loops[-level]] + 1) / machine.l1)
        row[f"level {level} in L2"] = log2(size / machine.l2)
    row["crowding"] = (traffic.crowded_set[loops[-1]] + 1) / machine.l1
    return {name: float(value) for name, value in row.items()}


def _rolled(loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
    """Without the unrolled loops at the end."""
    return _rolled(loops[:-1]) if loops and loops[-1].unrolled else loops
