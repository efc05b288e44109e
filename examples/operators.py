"""Tutorial: write an operator, and its schedule. docs/operators.md walks through it.

python examples/operators.py
tilewright tune --operators examples/operators.py distances 512x256:1024x256
"""

from collections.abc import Iterable

import numpy as np

import tilewright as tw
from tilewright import lang


@lang.operator("contraction", constants=["y"])
def distances(x: lang.Tensor, y: lang.Tensor) -> lang.Tensor:
    """The squared distance from each row of x to each row of y."""
    (m, d), (n, _) = lang.shape(x), lang.shape(y)
    dots = lang.reduce((m, n), d, lambda i, j, k: x[i, k] * y[j, k])
    xx = lang.reduce((m,), d, lambda i, k: x[i, k] * x[i, k])
    yy = lang.reduce((n,), d, lambda j, k: y[j, k] * y[j, k])
    return lang.compute((m, n), lambda i, j: xx[i] + yy[j] - 2 * dots[i, j])


@lang.operator("contraction", constants=["wei"])
def rotary(src: lang.Config, wei: lang.Tensor, cos: lang.Tensor, sin: lang.Tensor) -> lang.Tensor:
    """A projection into heads, each rotated by its position, as Llama's queries are."""
    (m, d), (_, n), (_, half) = lang.shape(src), lang.shape(wei), lang.shape(cos)
    q = lang.reduce((m, n), d, lambda i, j, k: src[i, k] * wei[k, j])

    def rotated(i: lang.Expr, head: lang.Expr, side: lang.Expr, j: lang.Expr) -> lang.Expr:
        own, other = ((2 * head + s) * half + j for s in (side, 1 - side))
        return q[i, own] * cos[i, j] + lang.real(2 * side - 1) * q[i, other] * sin[i, j]

    return lang.compute((m, n // half // 2, 2, half), rotated)


class RegisterTiles(lang.Schedule):
    """Keep a tile of results in registers through the whole reduction."""

    @lang.knob
    def vectors(self, c: lang.Config) -> Iterable[int]:
        return 2, 1, 4

    @lang.knob
    def rows(self, c: lang.Config) -> Iterable[int]:
        """Legal by construction: a register for each result, and some to spare."""
        most = (self.machine.target.registers - 4) // c.vectors - 1
        return [rows for rows in (4, 2, 6, 8, 12) if rows <= most]

    @lang.knob
    def threads(self, c: lang.Config) -> Iterable[int]:
        return self.machine.threads, 1

    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        (m, n), (k,), lanes = loops.dims, loops.reduced, self.machine.target.lanes
        mo, mt, r = m.split("mt", mo=8 * c.rows, mt=c.rows, r=1)
        no, nt, v, lane = n.split("nt", no=c.vectors * lanes, nt=c.vectors * lanes, v=lanes, lane=1)
        total = loops.total(no, mo, nt, mt, k.whole(), r, v, lane)
        result = loops.result(no, mo, nt, mt, r, v, lane)

        p = loops.plan()
        p.compute_at(total, result, mt)
        p.keep_in_registers(total)
        p.parallelize(result, [no, mo], c.threads)
        for stage in (total, result):
            p.unroll(stage, r, v)
            p.vectorize(stage, lane)
        return p


@lang.operator(RegisterTiles, reference=lambda a, b: (a[:, :, None] + b).min(1))
def min_plus(a: lang.Tensor, b: lang.Tensor) -> lang.Tensor:
    """The shortest paths of two steps: a matmul with + for its product and min for its sum."""
    (m, d), (_, n) = lang.shape(a), lang.shape(b)
    return lang.reduce((m, n), d, lambda i, j, k: a[i, k] + b[k, j], "min")


if __name__ == "__main__":  # Tuning runs this file again in each worker.
    problem = min_plus((100, 70), (70, 90))
    [tuned] = tw.tune(problem, "operators.db", trials=4)
    a, b = (np.random.default_rng(0).random(s.shape, np.float32) for s in problem.inputs.values())
    paths = tw.compile(problem, "operators.db")(a=a, b=b)
    np.testing.assert_array_equal(paths, (a[:, :, None] + b).min(1))
    print(f"{problem}: {tuned.config}")
