"""A model's log tuned from an empty database with no budget given, against a long run.

    python benchmarks/tuner_budget.py [--long 1800] [benchmarks/workloads/resnet50-f32.log]

The log's shapes are left out of the shipped records. Memory is the peak of the proportional set
sizes of the tuner and its workers, added up.
"""

import argparse
import contextlib
import os
import re
import tempfile
import threading
from pathlib import Path

from tuner_common import logs_without, retime

from tilewright.cli.selection import Selection
from tilewright.problems import parse
from tilewright.tuner.measure.measurer import Measurer, Setup
from tilewright.tuner.report import units
from tilewright.tuner.search.priors import shipped_logs
from tilewright.tuner.search.tasks import Budget
from tilewright.tuner.session import Session


def family_memory() -> int:
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((process / "stat").read_text().rpartition(") ")[2].split()[1])
            if os.getpid() in (parent, int(process.name)):
                rollup = (process / "smaps_rollup").read_text()
                total += 1024 * sum(map(int, re.findall(r"^Pss: +(\d+)", rollup, re.MULTILINE)))
    return total


def watch_memory(samples: list[int], done: threading.Event) -> None:
    while not done.wait(2):
        samples.append(family_memory())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = Path(__file__).with_name("workloads") / "resnet50-f32.log"
    parser.add_argument("workload", nargs="?", default=str(usual))
    parser.add_argument("--short", type=float, help="seconds, instead of the default budget")
    parser.add_argument("--long", type=float, default=1800)
    options, setup = parser.parse_args(), Setup()
    selection = Selection.read([options.workload])
    selection.keep_supported(setup.machine())
    weights = {parse(p.key): weight for p, weight in selection.announce(strict=False).items()}
    print(units.machine_name(setup.machine()))
    runs = []
    with tempfile.TemporaryDirectory() as name:
        logs = logs_without(weights, shipped_logs(), Path(name))
        for seed, seconds in enumerate((options.short, options.long)):
            memory, done, budget = [0], threading.Event(), Budget.of(None, seconds)
            threading.Thread(target=watch_memory, args=(memory, done), daemon=True).start()
            results = Session(
                weights, Path(name, f"{seed}.db"), setup, budget, seed, True, logs
            ).run_here()
            done.set()
            trials = sum(result.trials for result in results)
            print(f"{budget.spent:.0f} s, {trials} trials, {units.size(max(memory))}")
            runs.append(results)
    totals = [0.0, 0.0, 0.0]
    with Measurer(setup) as measurer:
        for short, long in zip(*runs, strict=True):
            speedups = retime(measurer, parse(short.problem), [short.config, long.config])
            default = long.weight * long.seconds * long.speedup
            for i, speedup in enumerate((1, speedups[short.config], speedups[long.config])):
                totals[i] += default / speedup
    print("total by weight: untuned {}, short {}, long {}".format(*map(units.duration, totals)))
    print(f"the short run is {totals[1] / totals[2] - 1:+.1%} from the long one")


if __name__ == "__main__":
    main()
