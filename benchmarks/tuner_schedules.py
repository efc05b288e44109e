"""Operators with schedules as users write them: open knobs, no default, and no word of their cost.

The tuner's benchmarks search them. Each knob lists its values in rising order.
"""

from tilewright import lang
from tilewright.lang import cuda


def among(*values: int | str) -> object:
    return lang.knob(lambda space, c: values)


class RegisterTiles(lang.Schedule):
    """A tile of sums in registers, in blocks of rows and columns that the threads share."""

    rows, vectors = among(2, 3, 4, 6, 8, 12), among(1, 2, 3, 4, 6)
    down, across = among(1, 2, 4, 8, 16), among(1, 2, 4, 8)
    order = among("rows", "columns")

    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        (m, n), k, lanes = loops.dims, loops.reduced[0].whole(), self.machine.target.lanes
        width = c.vectors * lanes
        mo, mt, mi = m.split("mt", mo=c.down * c.rows, mt=c.rows, mi=1)
        no, nt, ni, lane = n.split("nt", no=c.across * width, nt=width, ni=lanes, lane=1)
        outer, inner = (mt, nt) if c.order == "rows" else (nt, mt)
        total = loops.total(mo, no, outer, inner, k, mi, ni, lane)
        result = loops.result(mo, no, outer, inner, mi, ni, lane)

        p = loops.plan()
        p.compute_at(total, result, inner)
        p.keep_in_registers(total)
        p.parallelize(result, [mo, no], self.machine.threads)
        for stage in (total, result):
            p.unroll(stage, mi, ni)
            p.vectorize(stage, lane)
        return p


class Panels(lang.Schedule):
    """The schedule of examples/matmul.py, with knobs in place of its rules."""

    rows, vectors, steps = among(2, 4, 6, 8, 12), among(1, 2, 3, 4), among(1, 2, 4)
    depth, down, across = among(32, 64, 128, 256, 1024), among(1, 4, 8, 32), among(1, 2, 4, 8)
    a = among("place", "copy")

    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        op = loops.contraction()
        mma, width = op.mma, c.vectors * op.mma.n
        mo, mt, mi = op.m.split("mt", mo=c.down * c.rows, mt=c.rows, mi=mma.m)
        no, nt, ni = op.n.split("nt", no=c.across * width, nt=width, ni=mma.n)
        ko, kt, ki = op.k.split("kt", ko=c.depth * mma.k, kt=c.steps * mma.k, ki=mma.k)
        b = op.pack(op.b, width)
        a = op.a if c.a == "place" and op.a.is_stored else op.cache_read(op.a, at=ko)
        acc = op.accumulate(a, b, [op.batch, mo, no, ko, nt, mt, kt, ki, mi, ni])
        result = op.epilogue(acc, at=mt if ko.extent == 1 else no)

        p = loops.plan()
        p.parallelize(result, [op.batch, mo, no], self.machine.threads)
        p.keep_in_registers(acc)
        p.unroll(acc, ki, mi, ni)
        p.tensorize(acc, acc.intrinsic())
        return p


class Strips(lang.Schedule):
    """The schedules of examples/blur.py and two more, on tiles of any size."""

    first = among("inline", "row", "slide", "tile")
    height, width = among(4, 8, 16, 32, 64, 128), among(32, 64, 128, 256, 1024)
    lanes = among(4, 8, 16, 32)

    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        rows, columns = loops.dims
        (strip, y), (tile, x) = rows.split(strip=c.height, y=1), columns.split(tile=c.width, x=1)
        across = None if c.first == "inline" else loops.compute("across")
        result = loops.result(strip, tile, y, x)

        p = loops.plan()
        if across:
            p.compute_at(across, result, tile if c.first == "tile" else y)
            if c.first == "slide":
                p.store_at(across, result, tile)
            p.vectorize(across, across.axes[-1], c.lanes)
        p.parallelize(result, [strip, tile], self.machine.threads)
        p.vectorize(result, x, c.lanes)
        return p


class SharedTiles(lang.Schedule):
    """Tiles of A and B in shared memory, and `rows` x `columns` sums in each of y x x threads."""

    backend = "cuda"
    rows, columns = among(2, 4, 8), among(2, 4, 8)
    y, x, depth = among(8, 16), among(8, 16, 32), among(8, 16, 32)

    def plan(self, loops: cuda.Loops, c: lang.Config) -> None:
        op, threads = loops.contraction(), c.y * c.x
        height, width = c.y * c.rows, c.x * c.columns
        tiles = cuda.TileScheduler(op, height, width, cuda.ceil_div(op.k.size, c.depth))
        with loops.launch(tiles.blocks, threads) as grid, tiles.each(grid) as at:
            a, b = grid.shared(c.depth * height * 4), grid.shared(c.depth * width * 4)
            y, x = grid.thread // c.x, grid.thread % c.x
            acc = cuda.Registers(c.rows * c.columns, fill=0)

            def stage(tile, operand, axes, first, length):
                for start in range(0, c.depth * length, threads):
                    k, i = lang.unflatten(grid.thread + start, [c.depth + threads, length])
                    with cuda.when(k < c.depth):
                        known = axes.at(cuda.least(first + i, axes.size - 1))
                        value = grid.evaluate(operand, known | op.k.at(step * c.depth + k))
                        value = lang.guarded(step * c.depth + k < op.k.size, value)
                        grid.store("shared", tile + (k * length + i) * 4, [value])

            def line(tile, first, count):
                part = min(count, 4)
                addresses = (tile + (first + i) * 4 for i in range(0, count, part))
                return [v for at in addresses for v in grid.load("shared", at, part, "float32")]

            with cuda.loop(0, tiles.k_tiles) as step:
                stage(a, op.a.value(), op.m, at.row, height)
                stage(b, op.b.value(), op.n, at.column, width)
                grid.sync()
                with cuda.loop(0, c.depth) as k:
                    rows = line(a, k * height + y * c.rows, c.rows)
                    columns = line(b, k * width + x * c.columns, c.columns)
                    for n in range(c.rows * c.columns):
                        acc[n] += rows[n // c.columns] * columns[n % c.columns]
                grid.sync()
            for n in range(c.rows * c.columns):
                i, j = y * c.rows + n // c.columns, x * c.columns + n % c.columns
                grid.evaluate.store_output(op, 0, at.row + i, at.column + j, acc[n])


def product(a: lang.Tensor, b: lang.Tensor) -> lang.Tensor:
    (m, d), (_, n) = lang.shape(a), lang.shape(b)
    return lang.reduce((m, n), d, lambda i, j, k: a[i, k] * b[k, j])


def separable(image: lang.Tensor, weights: list[float]) -> lang.Tensor:
    (h, w), taps, edge = lang.shape(image), list(enumerate(weights)), len(weights) - 1
    across = lang.compute(
        (h, w - edge), lambda y, x: sum(image[y, x + i] * n for i, n in taps), "across"
    )
    return lang.compute(
        (h - edge, w - edge), lambda y, x: sum(across[y + i, x] * n for i, n in taps)
    )


@lang.operator(RegisterTiles, reference=lambda a, b: a @ b)
def tiled_product(a: lang.Tensor, b: lang.Tensor) -> lang.Tensor:
    return product(a, b)


@lang.operator(Panels, constants=["b"], reference=lambda a, b: a @ b)
def panel_product(a: lang.Tensor, b: lang.Tensor) -> lang.Tensor:
    return product(a, b)


@lang.operator(SharedTiles, reference=lambda a, b: a @ b)
def shared_product(a: lang.Tensor, b: lang.Tensor) -> lang.Tensor:
    return product(a, b)


@lang.operator(RegisterTiles)
def distances(a: lang.Tensor, b: lang.Tensor) -> lang.Tensor:
    (m, d), (_, n) = lang.shape(a), lang.shape(b)
    return lang.reduce((m, n), d, lambda i, j, k: (a[i, k] - b[k, j]) * (a[i, k] - b[k, j]))


@lang.operator(RegisterTiles)
def fir(signals: lang.Tensor, taps: lang.Tensor) -> lang.Tensor:
    (m, n), (d,) = lang.shape(signals), lang.shape(taps)
    return lang.reduce((m, n - d + 1), d, lambda i, j, k: signals[i, j + k] * taps[k])


@lang.operator(Strips)
def box_blur(image: lang.Tensor) -> lang.Tensor:
    return separable(image, [1 / 3] * 3)


@lang.operator(Strips)
def gaussian_blur(image: lang.Tensor) -> lang.Tensor:
    return separable(image, [1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16])
