"""Several copies of a kernel running at once, each on cores of its own, as on a loaded server."""

import os
import statistics
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from tilewright.tuner.measure.device import Runner


class MultiInstanceRunner:
    """Runners of one kernel, each over its own case. Its time is their mean."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self._runners = runners

    def run(self) -> None:
        self._runners[0].run()

    def time(self, calls: int, cold: bool) -> float:
        together = threading.Barrier(len(self._runners))

        def timed(runner: Runner) -> float:
            together.wait()
            return runner.time(calls, cold)

        seats = zip(_seats(len(self._runners)), self._runners, strict=True)
        futures = [seat.submit(timed, runner) for seat, runner in seats]
        return statistics.fmean(future.result() for future in futures)


@cache
def _seats(count: int) -> list[ThreadPoolExecutor]:
    """A thread for each share of the cores. The OpenMP team that it starts inherits the share."""
    cores = sorted(os.sched_getaffinity(0))
    share = len(cores) // count
    return [
        ThreadPoolExecutor(1, "instance", os.sched_setaffinity, (0, cores[start : start + share]))
        for start in range(0, count * share, share)
    ]
