"""The cycles that a CUDA kernel should take, and what they go to.

The blocks on a multiprocessor take as long as the busiest of its units, or as the longest path of
one warp through its instructions and its waits. A launch is some waves of those, unless memory is
slower. Inputs come from device memory, as they do when they are timed.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import ceil, log, log2

import numpy as np

from tilewright.dsl.cuda.grid import Grid
from tilewright.targets.cuda.hardware import usable_processors
from tilewright.targets.machine import KIB, Machine
from tilewright.tuner.model.correction import Array, Features
from tilewright.tuner.model.cuda_counts import LaunchCounts
from tilewright.tuner.model.walk import Loop, slowest

_REGISTERS, _THREADS, _BLOCKS, _MOST_REGISTERS, _BASE_REGISTERS = 65536, 2048, 32, 255, 28

# Cycles for one of each count. They began as Hopper's rates, and were fitted to recorded times.
_UNITS: dict[str, Features] = {
    "issue": {"issue": 0.15, "spill": 0.4},
    "special": {"special": 1, "convert": 0.5},
    "tensor": {"tensor": 1},
    "shared": {"shared": 0.7, "shuffle": 0.9, "lines": 0.5, "remote": 14},
    "L2": {"bytes copied": 0.002, "bytes loaded": 0.0035, "bytes stored": 0.1},
}
_PATH = {
    "issue": 1, "special": 3, "tensor": 0.4, "shuffle": 14, "barrier": 36, "wait": 18,
    "cluster barrier": 500, "drain": 60, "boxes": 35, "shared loads": 22, "remote": 8,
    "round trips": 160, "flag": 1000, "spill": 1.5,
}  # fmt: skip
_OTHER = {
    "latency": 1000, "first copy": 2500, "block": 170, "cluster": 300, "launch": 3400,
    "next launch": 2500, "memory": 0.07, "all L2": 0.011,
}  # fmt: skip
_UNITS_OVERLAP, _PATH_OVERLAP = 2.3, 1.3


def features(grids: Sequence[Grid], machine: Machine, footprint: int) -> Features:
    """`cycles` is the logarithm of the estimate. The others are those of the longest launch."""
    launches = [_summary(grid, machine) for grid in grids if grid.blocks and grid.wanted]
    cycles = [_cycles(launch) for launch in launches]
    memory = footprint * _OTHER["memory"] / machine.threads
    total = slowest(sum(each["total"] for each in cycles), memory) + _OTHER["launch"]
    total += _OTHER["next launch"] * (len(cycles) - 1)
    launch, spent = max(zip(launches, cycles, strict=True), key=lambda pair: pair[1]["total"])
    row = {f"{name} share": part / total for name, part in (spent | {"memory": memory}).items()}
    row |= {name: value for name, value in launch.items() if ":" not in name}
    return row | {"cycles": log(total), "launches": len(launches)}


def _cycles(n: Mapping[str, float]) -> Features:
    """The `total` of a launch, and how long each unit and each kind of wait would take alone."""
    units = {
        unit: sum(n[f"block:{name}"] * each for name, each in costs.items())
        for unit, costs in _UNITS.items()
    }
    waits = {name: n[f"warp:{name}"] * each for name, each in _PATH.items()}
    copying = n["block:refills"] * _OTHER["latency"]
    path = slowest(sum(waits.values()), copying) + _OTHER["first copy"] * (copying > 0)
    path += _OTHER["block"] + _OTHER["cluster"] * (n["cluster"] > 1)
    busy = slowest(*units.values(), overlap=_UNITS_OVERLAP)
    waves, rest = divmod(n["blocks each"], n["resident"])
    total = waves * slowest(busy * n["resident"], path, overlap=_PATH_OVERLAP)
    total += slowest(busy * rest, path, overlap=_PATH_OVERLAP) * (rest > 0)
    moved = sum(n[f"block:bytes {name}"] for name in ("copied", "stored")) * n["blocks each"]
    spent = {name: cycles * n["blocks each"] for name, cycles in units.items()}
    waits |= {"all": path, "copying": copying}
    spent |= {f"path {name}": cycles * (waves + (rest > 0)) for name, cycles in waits.items()}
    spent["all L2"] = moved * n["fill"] * _OTHER["all L2"]
    for name in ("stored", "loaded", "wasted"):
        spent[name] = n[f"block:bytes {name}"] * n["blocks each"] * _OTHER["all L2"]
    return spent | {"total": slowest(total, spent["all L2"])}


def _summary(grid: Grid, machine: Machine) -> Features:
    """A launch's shape and occupancy, with the counts of a `block:` and of its slowest `warp:`."""
    processors = usable_processors(machine, grid.cluster)
    room = min(_BLOCKS, _THREADS // grid.threads, (machine.l1 + KIB) // (grid.shared_bytes + KIB))
    blocks = min(grid.blocks, processors * room) if grid.persistent else grid.blocks
    counts = LaunchCounts(grid, blocks)
    wanted = counts.registers + _BASE_REGISTERS
    limit = min(_MOST_REGISTERS, _REGISTERS // (grid.threads * grid.resident))
    taken = limit if counts.register_limit else min(wanted, limit)
    room = max(1, min(room, _REGISTERS // (grid.threads * taken)))
    if grid.persistent and blocks > processors * room:
        counts = LaunchCounts(grid, blocks := processors * room)
    pressure, each = wanted / (counts.register_limit or limit), ceil(blocks / processors)
    totals, trips = _totals(counts)
    totals["spill"] = totals["issue"] * max(0, 1 - 1 / pressure)
    path = np.sum([totals[name] * cycles for name, cycles in _PATH.items()], 0)
    # Blocks that are dealt out as others end even out, and those that all start at once do not.
    chosen = [path.max(1).argmax()] if each <= room else np.arange(len(path))
    row: Features = defaultdict(float)
    for name, count in totals.items():
        row[f"block:{name}"] = count[chosen].sum(1).mean()
        row[f"warp:{name}"] = count[chosen, path[chosen].argmax(1)].mean()
    # No more is on its way than fits shared memory, beside the stage that is being read.
    stage = totals["bytes copied"].sum(1).mean() / trips
    depth = grid.shared_bytes / stage if stage else 0
    row["block:refills"] = row["block:bytes copied"] / max(grid.shared_bytes - stage, stage, 1)
    row |= {"blocks each": each, "resident": room, "waves": blocks / processors / room}
    row |= {"fill": blocks / machine.threads / each, "balance": path.max(1).mean() / path.max()}
    row |= {"occupancy": min(room, each) * grid.threads / _THREADS, "room left": room - each}
    row |= {"threads": grid.threads, "cluster": grid.cluster, "persistent": grid.persistent}
    row |= {"registers": wanted, "register use": pressure, "trips": trips, "depth": depth}
    row["shared use"] = grid.shared_bytes / machine.l1
    row["code"] = log2(1 + sum(block.counts["issue"] for block in counts.blocks))
    return row


def _totals(counts: LaunchCounts) -> tuple[dict[str, Array], float]:
    """Counts for each sampled block and warp, and how many steps a warp takes in the hot loop.

    The loads in one step of a loop are taken to be issued together, and so are waited for once.
    """
    none = 0 * counts.by_warp(counts.blocks[0])[0]
    totals: dict[str, Array] = defaultdict(none.copy)
    loading: dict[tuple[Loop, ...], Array] = defaultdict(none.copy)
    steps: dict[tuple[Loop, ...], float] = defaultdict(float)
    heat: dict[tuple[Loop, ...], float] = defaultdict(float)
    for block in counts.blocks:
        warp, lanes = counts.by_warp(block)
        for name, count in block.counts.items():
            totals[name] += count * (lanes if "bytes" in name else warp)
        if block.counts["global load"]:
            loading[block.loops] = np.maximum(loading[block.loops], warp)
        steps[block.loops] = max(steps[block.loops], warp.max(1).mean())
        heat[block.loops] += warp.sum() * (block.counts["issue"] + 4 * block.counts["tensor"])
    totals["round trips"] = sum(loading.values(), none)
    return totals, max(1, steps[max(heat, key=heat.__getitem__)])
