"""The best kernel that TVM's MetaSchedule finds, against Tilewright's in a tenth of the time.

    python benchmarks/tuner_metaschedule.py [--trials 128]

MetaSchedule gets the same cores and instruction set, and may lay the weights out as it likes.
Both clocks include starting the workers. The kernels that won are then timed in alternation.
"""

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tvm
from tuner_common import logs_without
from tvm import te
from tvm.s_tir import meta_schedule
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

from tilewright.problems import Problem, parse
from tilewright.runtime.config import Config
from tilewright.runtime.executable import Executable
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config
from tilewright.targets.machine import Machine
from tilewright.tuner.measure.measurer import Setup
from tilewright.tuner.report import units
from tilewright.tuner.search.priors import shipped_logs
from tilewright.tuner.search.tasks import Budget
from tilewright.tuner.session import Session

BUILD_SECONDS = 120
"""A worker's first build imports all of TVM's intrinsics, which can outlast the usual 30 s."""

Timer = Callable[[int], float]
"""From a number of calls to the seconds that they take."""


def matmul(m: int, k: int, n: int) -> tuple[str, list]:
    src, wei, r = te.placeholder((m, k)), te.placeholder((k, n)), te.reduce_axis((0, k))
    free = {"layout_free_placeholders": [wei]}
    dst = te.compute((m, n), lambda i, j: te.sum(src[i, r] * wei[r, j], r), "dst", attrs=free)
    return f"matmul {m}x{k}:{k}x{n}", [src, wei, dst]


def convolution(size: int, channels: int) -> tuple[str, list]:
    """3x3, channels last, over an image that is already padded."""
    src = te.placeholder((1, size + 2, size + 2, channels))
    wei = te.placeholder((3, 3, channels, channels))
    h, w, c = (te.reduce_axis((0, extent)) for extent in (3, 3, channels))
    dst = te.compute(
        (1, size, size, channels),
        lambda n, y, x, o: te.sum(src[n, y + h, x + w, c] * wei[h, w, c, o], [h, w, c]),
        "dst",
        attrs={"layout_free_placeholders": [wei]},
    )
    return f"conv --dir=FWD_I mb1ic{channels}ih{size + 2}oc{channels}kh3", [src, wei, dst]


def theirs(tensors: list, machine: Machine, trials: int, folder: str) -> tuple[Timer, float]:
    """The best kernel, less its packing of the weights, and the seconds spent in finding it."""
    os.environ["TVM_NUM_THREADS"] = str(machine.threads)
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": machine.threads})
    function, start = te.create_prim_func(tensors), time.time()
    database = meta_schedule.tune_tir(
        function,
        target,
        folder,
        trials,
        builder=meta_schedule.builder.LocalBuilder(timeout_sec=BUILD_SECONDS),
        num_tuning_cores=machine.threads,
        seed=1,
        num_trials_per_iter=min(trials, 64),
    )
    spent = time.time() - start
    best = meta_schedule.tir_integration.compile_tir(database, function, target).mod
    shapes = (info.shape for info in meta_schedule.arg_info.ArgInfo.from_entry_func(best))
    arrays = [tvm.runtime.tensor(np.random.rand(*shape).astype("float32")) for shape in shapes]
    best = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(best)
    module = tvm.driver.build(best, target=target)

    def timer(calls: int) -> float:
        return calls * module.time_evaluator("main", tvm.cpu(), number=calls)(*arrays).mean

    return timer, spent


def ours(problem: Problem, machine: Machine, config: Config) -> Timer:
    executable = Executable(compiler.build(problem, machine, config), machine.threads)
    inputs = problem.inputs.items()
    return executable.timer({n: np.random.rand(*s.shape).astype(s.dtype) for n, s in inputs})


def alternate(timers: list[Timer]) -> list[float]:
    """Median seconds. Before each sample, the other side's threads are left to stop spinning."""

    def sample(timer: Timer) -> float:
        time.sleep(0.1)
        timer(3)
        return timer(10) / 10

    return np.median([[sample(timer) for timer in timers] for _ in range(21)], axis=0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=128, help="MetaSchedule's")
    parser.add_argument("--first", type=int, help="take only so many of the problems")
    options, setup = parser.parse_args(), Setup()
    logging.disable(logging.INFO)
    cases = (
        matmul(384, 768, 3072),
        matmul(1024, 1024, 1024),
        matmul(197, 384, 1000),
        convolution(28, 128),
    )
    print(units.machine_name(machine := setup.machine()))
    for text, tensors in cases[: options.first]:
        problem = parse(parse(text).key)
        with tempfile.TemporaryDirectory() as folder:
            peer, spent = theirs(tensors, machine, options.trials, folder)
            logs, db = logs_without([problem], shipped_logs(), Path(folder)), Path(folder, "t.db")
            budget = Budget.of(None, spent / 12)  # Finalists may overrun it.
            [result] = Session({problem: 1}, db, setup, budget, logs=logs).run_here()
            taken = budget.spent
        configs = result.config, default_config(problem, machine)
        goal, tuned, untuned = alternate([peer, *(ours(problem, machine, c) for c in configs)])
        print(
            f"{text}: MetaSchedule {units.duration(goal)} after {spent:.0f} s;"
            f" Tilewright {goal / tuned:.2f}x as fast after {taken:.0f} s,"
            f" and {goal / untuned:.2f}x untuned",
            flush=True,
        )


if __name__ == "__main__":
    main()
