"""The time that Tilewright takes to reach the best speed that TVM's MetaSchedule finds.

    python benchmarks/tuner_metaschedule.py [--trials 128]

MetaSchedule gets the same cores and instruction set, and may lay the weights out as it likes.
Its speed is the best that its own runner measured. Both clocks include starting the workers.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

import tvm
from tuner_common import logs_without
from tvm import te
from tvm.s_tir import meta_schedule

from tilewright.deploy.records import Records
from tilewright.problems import parse
from tilewright.spaces.machine import Machine
from tilewright.tuner import units
from tilewright.tuner.knowledge import shipped_logs
from tilewright.tuner.lab import Setup
from tilewright.tuner.plan import Budget
from tilewright.tuner.session import Session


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


def theirs(tensors: list, machine: Machine, trials: int, folder: str) -> tuple[float, float]:
    """The best time, and the seconds spent in finding it."""
    os.environ["TVM_NUM_THREADS"] = str(machine.threads)
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": machine.threads})
    start = time.time()
    database = meta_schedule.tune_tir(
        te.create_prim_func(tensors),
        target,
        folder,
        trials,
        num_tuning_cores=machine.threads,
        seed=1,
        num_trials_per_iter=min(trials, 64),
    )
    times = [[float(t) for t in record.run_secs] for record in database.get_all_tuning_records()]
    return min(sum(each) / len(each) for each in times if each), time.time() - start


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
    print(units.machine_name(setup.machine()))
    for text, tensors in cases[: options.first]:
        problem = parse(parse(text).key)
        with tempfile.TemporaryDirectory() as folder:
            goal, spent = theirs(tensors, setup.machine(), options.trials, folder)
            logs, db = logs_without([problem], shipped_logs(), Path(folder)), Path(folder, "t.db")
            start, budget = time.time(), Budget.of(None, spent / 10)
            [result] = Session({problem: 1}, db, setup, budget, logs=logs).run_here()
            with Records(db) as records:
                fast = [t.measured - start for t in records.trials(1) if t.ok and t.seconds <= goal]
        reached = f"as fast within {min(fast):.1f} s" if fast else "never as fast"
        print(
            f"{text}: MetaSchedule {units.duration(goal)} in {spent:.0f} s;"
            f" Tilewright {units.duration(result.seconds)} in {budget.spent:.0f} s, {reached}"
        )


if __name__ == "__main__":
    main()
