"""The steps of docs/tutorial-hopper.md, each checked and then timed beside cuBLASLt."""

import random
import statistics
from collections.abc import Callable

from hopper_matmul import COLUMNS, K_TILE, ROWS, hopper_matmul

import tilewright as tw
from tilewright import lang
from tilewright.lang import cuda

SIZE = 4096


class Elements(lang.Schedule):
    """A thread for each element."""

    backend = "cuda"

    def plan(self, loops: cuda.Loops, c: lang.Config) -> None:
        op = loops.contraction()
        with loops.launch(cuda.ceil_div(op.m.size * op.n.size, 256), 256) as grid:
            i, j = lang.unflatten(grid.block * 256 + grid.thread, [op.m.size, op.n.size])
            acc = cuda.Registers(1, fill=0)
            with cuda.when(i < op.m.size), cuda.loop(0, op.k.size) as k:
                known = op.m.at(i) | op.n.at(j) | op.k.at(k)
                acc[0] += grid.evaluate(op.a.value() * op.b.value(), known)
            grid.evaluate.store_output(op, 0, i, j, acc[0])


class SharedTiles(lang.Schedule):
    """Tiles of 64 x 16 of A and 16 x 64 of B in shared memory, and 4 x 4 sums in each thread."""

    backend = "cuda"

    def plan(self, loops: cuda.Loops, c: lang.Config) -> None:
        op = loops.contraction()
        tiles = cuda.TileScheduler(op, 64, 64, cuda.ceil_div(op.k.size, 16))
        with loops.launch(tiles.blocks, 256) as grid, tiles.each(grid) as at:
            a, b = grid.shared(16 * 64 * 4), grid.shared(16 * 64 * 4)  # float32 [k][64]
            y, x = grid.thread // 16, grid.thread % 16
            acc = cuda.Registers(16, fill=0)

            def stage(tile, operand, axes, first, i, k):
                known = axes.at(cuda.least(first + i, axes.size - 1)) | op.k.at(step * 16 + k)
                value = lang.guarded(step * 16 + k < op.k.size, grid.evaluate(operand, known))
                grid.store("shared", tile + (k * 64 + i) * 4, [value])

            with cuda.loop(0, tiles.k_tiles) as step:
                for part in range(0, 64, 16):
                    stage(a, op.a.value(), op.m, at.row, part + x, y)
                    stage(b, op.b.value(), op.n, at.column, part + x, y)
                grid.sync()
                for k in range(16):
                    rows = grid.load("shared", a + (k * 64 + y * 4) * 4, 4, "float32")
                    columns = grid.load("shared", b + (k * 64 + x * 4) * 4, 4, "float32")
                    for n in range(16):
                        acc[n] += rows[n // 4] * columns[n % 4]
                grid.sync()
            for n in range(16):
                i, j = at.row + y * 4 + n // 4, at.column + x * 4 + n % 4
                grid.evaluate.store_output(op, 0, i, j, acc[n])


class TensorCores(lang.Schedule):
    """TMA and wgmma, one after the other."""

    backend = "cuda"

    def plan(self, loops: cuda.Loops, c: lang.Config) -> None:
        op = loops.contraction()
        mma = loops.wgmma(op.a.type, op.b.type, COLUMNS)
        a, b = loops.operand(op, "a", mma.a, K_TILE), loops.operand(op, "b", mma.b, K_TILE)
        tiles = cuda.TileScheduler(op, ROWS, COLUMNS, a.k_tiles)
        with loops.launch(tiles.blocks, 256) as grid, tiles.each(grid) as at:
            pipeline = cuda.TmaPipeline(grid, {a: ROWS, b: COLUMNS}, stages=1, consumers=2)
            epilogue = cuda.Epilogue(grid, op, COLUMNS)
            cuda.init_pipelines(grid, pipeline)
            loading, reading, row = pipeline.state(), pipeline.state(), grid.warp // 4 * 64
            acc = mma.accumulator(fill=0)
            with cuda.loop(0, a.k_tiles) as step:
                with cuda.when(grid.thread == 0):
                    pipeline.load(
                        loading, (0, at.row, step * K_TILE), (0, at.column, step * K_TILE)
                    )
                grid.sync()
                stage, (a_tile, b_tile) = pipeline.take(reading, row)
                with mma.group(acc):
                    for i in range(K_TILE // mma.k):
                        mma.multiply(acc, a_tile, b_tile, i)
                mma.wait(0, acc)
                pipeline.release(stage)
            epilogue.store(acc, at.moved(rows=row))


def scheduled(schedule: type[lang.Schedule]) -> Callable[..., object]:
    def product(a: lang.Tensor, b: lang.Tensor) -> lang.Tensor:
        return hopper_matmul.function(a, b)

    product.__name__ = schedule.__name__.lower()
    return lang.operator(schedule, reference=lambda a, b: a @ b)(product)


STEPS = {
    "a thread for each element": (scheduled(Elements), {}),
    "shared memory and registers": (scheduled(SharedTiles), {}),
    "TMA and wgmma": (scheduled(TensorCores), {}),
    "a pipeline": (hopper_matmul, {"buffers": 0, "cluster": 1}),
    "stores by TMA": (hopper_matmul, {"cluster": 1}),
    "multicast": (hopper_matmul, {}),
}


def main() -> None:
    import torch

    torch.backends.cuda.preferred_blas_library("cublaslt")
    calls = {"cuBLASLt": lambda a, b: a @ b}
    for name, (operator, config) in STEPS.items():
        problem = operator((SIZE, SIZE), (SIZE, SIZE), dtype="bf16")
        calls[name] = tw.compile(problem, target="cuda", config=config)
    # Four sets of inputs overflow L2, and a CUDA graph leaves out the cost of Python.
    inputs = torch.randn(4, 2, SIZE, SIZE, device="cuda", dtype=torch.bfloat16)
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    for name, graph in graphs.items():
        calls[name](a=inputs[0, 0], b=inputs[0, 1])
        with torch.cuda.graph(graph):
            for a, b in [*inputs] * 4:
                calls[name](a=a, b=b)
    rates, order = {name: [] for name in calls}, random.Random(0)
    for _ in range(15):  # Under a power limit, each one's clock depends on the one before.
        for name in order.sample(list(graphs), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for action in (graphs[name].replay, start.record, graphs[name].replay, end.record):
                action()
            end.synchronize()
            rates[name].append(16 * 2 * SIZE**3 / start.elapsed_time(end) / 1e9)
    print(torch.cuda.get_device_name())
    for name, each in rates.items():
        rate = statistics.median(each)
        print(f"{name:28}{rate:7.1f} TFLOP/s {rate / statistics.median(rates['cuBLASLt']):7.1%}")


if __name__ == "__main__":
    main()
