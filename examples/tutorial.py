"""A matmul from plain loops to the built-in's speed, a step at a time. docs/tutorial.md follows it.

python examples/tutorial.py [SIZE] [--loops]
"""

import sys
import timeit
from typing import Any

import numpy as np
from matmul import Panels, block

import tilewright as tw
from tilewright import lang


class Plain(lang.Schedule):
    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        i, j, k = (dim.whole() for dim in (*loops.dims, *loops.reduced))
        total, result = loops.total(i, j, k), loops.result(i, j)

        p = loops.plan()
        p.compute_at(total, result, j)
        return p


class Vectorized(lang.Schedule):
    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        i, j, k = (dim.whole() for dim in (*loops.dims, *loops.reduced))
        total, result = loops.total(i, j, k), loops.result(i, j)

        p = loops.plan()
        p.compute_at(total, result, i)
        p.reorder(total, k, j)
        p.vectorize(total, j)
        p.vectorize(result, j)
        return p


class RegisterTile(lang.Schedule):
    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        (m, n), k, target = loops.dims, loops.reduced[0].whole(), self.machine.target
        mt, mi = m.split("mt", mt=6, mi=1)
        nt, ni, lane = n.split(
            "nt", nt=target.registers // 8 * target.lanes, ni=target.lanes, lane=1
        )
        total, result = loops.total(mt, nt, k, mi, ni, lane), loops.result(mt, nt, mi, ni, lane)

        p = loops.plan()
        p.compute_at(total, result, nt)
        p.keep_in_registers(total)
        for stage in (total, result):
            p.unroll(stage, mi, ni)
            p.vectorize(stage, lane)
        return p


class Blocked(lang.Schedule):
    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        (m, n), k, target = loops.dims, loops.reduced[0].whole(), self.machine.target
        width = target.registers // 8 * target.lanes
        mo, mt, mi = m.split("mt", mo=96, mt=6, mi=1)
        no, nt, ni, lane = n.split("nt", no=width, nt=width, ni=target.lanes, lane=1)
        total = loops.total(mo, no, nt, mt, k, mi, ni, lane)
        result = loops.result(mo, no, nt, mt, mi, ni, lane)

        p = loops.plan()
        p.compute_at(total, result, mt)
        p.keep_in_registers(total)
        p.parallelize(result, [mo, no], self.machine.threads)
        for stage in (total, result):
            p.unroll(stage, mi, ni)
            p.vectorize(stage, lane)
        return p


class Packed(lang.Schedule):
    tensorized = False

    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        op, threads = loops.contraction(None if self.tensorized else "fma"), self.machine.threads
        mma, size = op.mma, op.mma.a.bits // 8
        rows, vectors = (2, 2) if mma.uses_tiles else (6, self.machine.target.registers // 8)
        height, width, step = rows * mma.m, vectors * mma.n, 2 * mma.k
        depth = block(op.k.bound, step, self.machine.l2 // 4 // (width * size))
        tall = block(op.m.bound, height, self.machine.l2 // 2 // (depth * size))
        wide = block(op.n.bound, width, op.n.bound, threads)
        mo, mt, mi = op.m.split("mt", mo=tall, mt=height, mi=mma.m)
        no, nt, ni = op.n.split("nt", no=wide, nt=width, ni=mma.n)
        ko, kt, ki = op.k.split("kt", ko=depth, kt=step, ki=mma.k)

        b = op.pack(op.b, width)
        a = op.a if op.a.is_stored and not mma.uses_tiles else op.cache_read(op.a, at=ko)
        acc = op.accumulate(a, b, [op.batch, mo, no, ko, nt, mt, kt, ki, mi, ni])
        result = op.epilogue(acc, at=mt if ko.extent == 1 else no)

        p = loops.plan()
        p.parallelize(result, [op.batch, mo, no], threads)
        p.keep_in_registers(acc)
        p.unroll(acc, ki, mi, ni)
        if self.tensorized:
            p.tensorize(acc, acc.intrinsic())
        else:
            p.vectorize(acc, acc.axes[-1])
        return p


class Tensorized(Packed):
    tensorized = True


def product(schedule: type[lang.Schedule], size: int, types: tuple[str, str]) -> Any:
    @lang.operator(schedule, constants=["wei"], reference=lambda src, wei: src @ wei)
    def tutorial(src: lang.Tensor, wei: lang.Tensor) -> lang.Tensor:
        return lang.reduce((size, size), size, lambda i, j, k: src[i, k] * wei[k, j])

    return tutorial((size, size), (size, size), dtype=types)


def timer(problem: Any) -> timeit.Timer:
    rng, specs = np.random.default_rng(0), problem.inputs.values()
    src, wei = (rng.uniform(0, 100, spec.shape).astype(spec.dtype) for spec in specs)
    kernel = tw.compile(problem).bind(wei=wei)
    dst = kernel(src=src)
    return timeit.Timer(lambda: kernel(src=src, dst=dst))


if __name__ == "__main__":
    size = next((int(word) for word in sys.argv[1:] if word.isdecimal()), 768)
    first = [Plain, Vectorized, RegisterTile, Blocked, Packed]
    for a, b, dst in ("f32", "f32", "f32"), ("bf16", "bf16", "bf16"), ("u8", "s8", "s32"):
        timers = {}
        for schedule in [*(first if a == "f32" else []), Tensorized, Panels]:
            timers[schedule.__name__] = timer(problem := product(schedule, size, (a, b)))
            if "--loops" in sys.argv:
                print(f"\n# {a} {schedule.__name__}\n{lang.loop_nest(problem)}")
        timers["built-in"] = timer(
            tw.problem(f"matmul --dt={a}:{b}:{dst} {size}x{size}:{size}x{size}")
        )
        calls = {name: 1 + int(0.05 / each.timeit(1)) for name, each in timers.items()}
        rounds = [{name: timers[name].timeit(n) / n for name, n in calls.items()} for _ in range(7)]
        seconds = {name: np.median([each[name] for each in rounds]) for name in timers}
        for name, taken in seconds.items():
            share = seconds["built-in"] / taken
            print(f"{a:5}{name:13}{2 * size**3 / taken / 1e9:8.1f} GOP/s{share:7.1%}")
