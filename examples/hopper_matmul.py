"""A matmul for Hopper: one thread feeds a pipeline by TMA, and two warpgroups run wgmma on it."""

import tilewright as tw
from tilewright import lang
from tilewright.lang import cuda

# Each of 256 threads holds 128 sums. A stage takes 48 KiB of the 227 KiB of shared memory.
ROWS, COLUMNS, K_TILE, CONSUMERS = 128, 256, 64, 2


class Pipelined(lang.Schedule):
    backend = "cuda"

    @lang.knob
    def stages(self, c: lang.Config) -> list[int]:
        return [4, 3, 2]

    @lang.knob
    def buffers(self, c: lang.Config) -> list[int]:
        """With buffers, each warp hands its output to TMA. With none, threads store it."""
        return [2, 1, 0]

    @lang.knob
    def cluster(self, c: lang.Config) -> list[int]:
        """Blocks, one below the other, that share each tile of B."""
        return [2, 1]

    def plan(self, loops: cuda.Loops, c: lang.Config) -> None:
        op = loops.contraction()
        mma = loops.wgmma(op.a.type, op.b.type, COLUMNS)
        a = loops.operand(op, "a", mma.a, K_TILE, copy=True)  # Rows of odd lengths are copied.
        b = loops.operand(op, "b", mma.b, K_TILE, copy=True)
        tiles = cuda.TileScheduler(op, ROWS, COLUMNS, a.k_tiles, down=c.cluster, band=8)
        threads = cuda.WarpSpecialization.threads(CONSUMERS)

        with loops.launch(tiles.blocks, threads, cluster=tiles.cluster, persistent=True) as grid:
            pipeline = cuda.TmaPipeline(grid, {a: ROWS, b: COLUMNS}, c.stages, CONSUMERS, tiles)
            epilogue = cuda.Epilogue(grid, op, COLUMNS, 4 * CONSUMERS, c.buffers)
            cuda.init_pipelines(grid, pipeline)
            roles, state = cuda.WarpSpecialization(grid, CONSUMERS), pipeline.state()

            with roles.producer(), tiles.each(grid) as at, cuda.loop(0, a.k_tiles) as step:
                k = step * K_TILE
                pipeline.load(state, (at.batch, at.row, k), (at.batch, at.column, k))

            with roles.consumers():
                row, previous = cuda.bind(roles.group * 64), cuda.Registers(1, "int32", 0)
                with tiles.each(grid) as at:
                    acc = mma.accumulator(fill=0)
                    with cuda.loop(0, a.k_tiles) as step:
                        stage, (a_tile, b_tile) = pipeline.take(state, row)
                        with mma.group(acc):
                            for i in range(K_TILE // mma.k):
                                mma.multiply(acc, a_tile, b_tile, i)
                        mma.wait(1)  # This step runs on, but the one before has ended.
                        with cuda.when(step > 0):
                            pipeline.release(previous[0])
                        previous[0] = stage
                    mma.wait(0, acc)
                    pipeline.release(previous[0])
                    epilogue.store(acc, at.moved(rows=row))
                epilogue.drain()
                pipeline.drain()


@lang.operator(Pipelined, reference=lambda a, b: a @ b)
def hopper_matmul(a: lang.Tensor, b: lang.Tensor) -> lang.Tensor:
    (m, d), (_, n) = lang.shape(a), lang.shape(b)
    return lang.reduce((m, n), d, lambda i, j, k: a[i, k] * b[k, j])


if __name__ == "__main__":
    import torch

    # No tile divides these sizes. Sums of small integers are exact, up to the last rounding.
    a = torch.randint(-4, 5, (777, 333), device="cuda").bfloat16()
    b = torch.randint(-4, 5, (333, 1001), device="cuda").bfloat16()
    kernel = tw.compile(hopper_matmul(a.shape, b.shape, dtype="bf16"), target="cuda")
    assert torch.equal(kernel(a=a, b=b), (a.double() @ b.double()).bfloat16())
    print(kernel)
