"""The C runtime, under regions written in C that report how they were called."""

import gc
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tilewright.problems import parse
from tilewright.runtime.config import Config
from tilewright.runtime.executable import Executable
from tilewright.runtime.module import CompiledModule, ParallelRegion, Routine
from tilewright.runtime.portable.memory import HUGE_PAGE, address, aligned, lasting
from tilewright.targets import host

SOURCE = """
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>
#define REGION(name) void name(float **a, float *shared, float *own, int64_t part, int64_t parts)

REGION(stage) { for (int i = part; i < 64; i += parts) shared[i] = a[0][i]; }
REGION(reverse) {
    for (int i = part; i < 64; i += parts) {
        *(volatile float *)own = shared[63 - i];
        sched_yield();
        a[1][i] = *(volatile float *)own + ((uintptr_t)shared | (uintptr_t)own) % 64;
    }
}
REGION(report) { a[1][part] = parts; }
REGION(relay) {
    if (part == parts - 1 && (int)a[1][0] % 16 == 6) usleep(20000); /* The others fall asleep. */
    for (int i = part; i < 64; i += parts) shared[i] = a[1][(i + 1) % 64] + 1;
}
REGION(keep) { for (int i = part; i < 64; i += parts) a[1][i] = shared[i]; }
REGION(count) { a[1][0] += 1; }
"""
VALUES = np.arange(64, dtype=np.float32)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    code = tmp_path_factory.mktemp("regions") / "regions.o"
    command = ["cc", "-O1", "-fPIC", "-c", "-xc", "-", "-o", code]
    subprocess.run(command, input=SOURCE, text=True, check=True)

    def load(*regions, threads=None, shared=256, own=4):
        run = Routine(
            ("src", "dst"), tuple(ParallelRegion(*region) for region in regions), shared, own
        )
        problem, config = parse("eltwise --alg=relu 64"), Config({"schedule": "test"})
        module = CompiledModule(problem, host.best_target(), config, "", code.read_bytes(), run)
        return Executable(module, threads)

    return load


@pytest.mark.parametrize("widths", [(1, 1), (3, 3), (1, 4), (4, 2)])
@pytest.mark.parametrize("shared", [256, 8000, 3 << 20])
def test_regions_run_in_order_on_aligned_private_scratch(load, widths, shared):
    kernel = load(("stage", widths[0]), ("reverse", widths[1]), shared=shared).kernel
    np.testing.assert_array_equal(kernel(src=VALUES), VALUES[::-1])


@pytest.mark.parametrize("team", [2, 16, 128])
def test_threads_that_skip_narrow_regions_rejoin_in_order(load, team):
    widths = np.random.default_rng(0).choice([1, 1, 1, 2, 3, 56, 128], 80).tolist()
    widths[20:60] = [1] * 40  # Longer than the channels that sleepers wait on.
    kernel = load(*zip(["relay", "keep"] * 40, widths, strict=True), threads=team).kernel
    np.testing.assert_array_equal(kernel(src=VALUES, dst=VALUES.copy()), np.roll(VALUES, -40) + 40)


@pytest.mark.parametrize(("tuned", "team", "parts"), [(1, 4, 1), (3, 4, 3), (4, 2, 2)])
def test_a_region_has_no_more_parts_than_it_was_tuned_for(load, tuned, team, parts):
    dst = load(("report", tuned), threads=team).kernel(src=VALUES, dst=np.zeros_like(VALUES))
    assert dst[:5].tolist() == [parts] * parts + [0] * (5 - parts)


def test_callers_on_many_threads_do_not_share_scratch(load):
    kernel = load(("stage", 2), ("reverse", 2), shared=1 << 16).kernel
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: kernel(src=VALUES + i), range(16)))
    np.testing.assert_array_equal(results, [VALUES[::-1] + i for i in range(16)])


def test_a_forked_child_neither_hangs_nor_loses_its_threads(load):
    kernel = load(("report", 2)).kernel
    kernel(src=VALUES)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(int(kernel(src=VALUES)[1]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert kernel(src=VALUES)[1] == 2


def test_the_timer_takes_argument_sets_in_turn(load):
    sets = [{"src": VALUES, "dst": np.zeros_like(VALUES)} for _ in range(3)]
    timer = load(("count", 1)).timer(*sets)
    assert timer(4) > 0 and timer(4) > 0
    assert [each["dst"][0] for each in sets] == [3, 3, 2]


def test_a_kernel_is_unloaded_with_its_last_reference(load):
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:kernel")

    before = mappings()
    kernel = load(("count", 1)).kernel.bind(src=VALUES)
    assert mappings() > before
    assert kernel(dst=np.zeros_like(VALUES))[0] == 1
    del kernel
    assert mappings() == before


def test_a_new_kernel_is_never_mistaken_for_one_still_loaded(load):
    kernels = [load((name, 1)).kernel for name in ("count", "report", "count")]
    assert [k(src=VALUES, dst=np.full_like(VALUES, 5))[0] for k in kernels] == [6, 1, 6]


def test_memory_is_aligned_and_its_address_is_numpys():
    small, large = aligned(100), lasting(3 * HUGE_PAGE + 5)
    assert (small.size, large.size) == (100, 3 * HUGE_PAGE + 5)
    assert (small.ctypes.data % 64, large.ctypes.data % HUGE_PAGE) == (0, 0)
    assert address(small[3:]) == small.ctypes.data + 3
