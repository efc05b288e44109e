"""The busiest thread's work over the mean, for untuned kernels on many cores. Nothing is timed.

    python benchmarks/partition.py                  # every CPU suite and log
    python benchmarks/partition.py --large --target amx benchmarks/workloads/cpu-conv.txt

Work is counted from the lowered parallel regions. Idle threads count in the mean, and each region
lasts as long as its busiest thread. A star marks 10 MFLOP or more for each thread, where the ratio
must be at most 1.15, or this fails.
"""

import argparse
import re
import sys
from pathlib import Path

from tilewright.problems import read_workload
from tilewright.problems.errors import UnsupportedError
from tilewright.targets.machine import KIB, Machine
from tilewright.targets.target import CPU_TARGETS
from tilewright.tuner.measure.partition import partition

LARGE, LIMIT = 10e6, 1.15
WORKLOADS = Path(__file__).parent / "workloads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    suites = sorted([*WORKLOADS.glob("cpu-*.txt"), *WORKLOADS.glob("*.log")])
    parser.add_argument("files", nargs="*", default=[*map(str, suites)])
    parser.add_argument("--threads", default="16,56,128")
    parser.add_argument("--target", default="avx512_bf16", choices=CPU_TARGETS)
    parser.add_argument("--large", action="store_true", help="count only what has a star")
    parser.add_argument("--only", default="", metavar="REGEX")
    options = parser.parse_args()
    counts, ratios = [int(n) for n in options.threads.split(",")], []
    print(*(f"{n:7} " for n in counts), " threads")
    found = (each for file in options.files for each in read_workload([file]).problems)
    for problem in {p.key: p for p in found if re.search(options.only, p.text)}.values():
        cells = []
        for threads in counts:
            target, large = CPU_TARGETS[options.target], problem.operations >= LARGE * threads
            machine = Machine("generic", target, threads, 48 * KIB, 2048 * KIB, threads << 21)
            try:
                ratio = partition(problem, machine).imbalance if large or not options.large else 0
            except UnsupportedError:
                ratio = 0
            ratios += [ratio] * large
            cells.append(f"{ratio:7.2f}{' *'[large]}" if ratio else f"{'-':>7} ")
        if any("-" not in cell for cell in cells):
            print(*cells, "", problem.text, flush=True)
    over = sum(not 0 < ratio <= LIMIT for ratio in ratios)
    print(f"{over} of {len(ratios)} with a star are over {LIMIT}; worst {max([1, *ratios]):.2f}")
    sys.exit(over > 0)


if __name__ == "__main__":
    main()
