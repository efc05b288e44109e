"""A matmul schedule for f32, bf16 and int8, on whichever MMA instruction the CPU has."""

import numpy as np

import tilewright as tw
from tilewright import lang


class Panels(lang.Schedule):
    """Keep a tile of sums in registers while a packed panel of B streams by."""

    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        op, threads = loops.contraction(), self.machine.threads
        mma = op.mma
        # 6 x 4 sums, 4 vectors of B and one of A fit 32 registers. AMX has room for 2 x 2 tiles.
        rows, vectors = (2, 2) if mma.uses_tiles else (6, self.machine.target.registers // 8)
        height, width, step = rows * mma.m, vectors * mma.n, 2 * mma.k
        # A panel takes a quarter of L2 and a block of rows half. Threads share the columns.
        size = mma.a.bits // 8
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
        p.tensorize(acc, acc.intrinsic())
        lang.prefetch_next_panel(p, acc)
        return p


def block(size: int, step: int, most: int, parts: int = 1) -> int:
    """A multiple of `step`, about `most` or less, that cuts `size` into `parts` or more evenly."""
    count = max(parts, -(-size // most))
    return -(-size // (count * step)) * step


@lang.operator(Panels, constants=["b"])
def product(a: lang.Tensor, b: lang.Tensor) -> lang.Tensor:
    (m, d), (_, n) = lang.shape(a), lang.shape(b)
    return lang.reduce((m, n), d, lambda i, j, k: a[i, k] * b[k, j])


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (197, 771), np.uint8), rng.integers(-128, 128, (771, 301), np.int8)
    kernel = tw.compile(product(a.shape, b.shape, dtype=("u8", "s8"))).bind(b=b)
    np.testing.assert_array_equal(kernel(a=a), a.astype(np.int32) @ b)
    print(kernel)
