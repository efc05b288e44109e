"""The steps of `mma.sync`, under the plainest matmul that they make."""

import pytest

from support import machine_or_skip
from tilewright import kernels
from tilewright.dsl.cuda import nvcc
from tilewright.dsl.lang import cuda
from tilewright.problems import parse
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config
from tilewright.schedules.registry import for_target
from tilewright.targets import host
from tilewright.tuner.check.case import Case
from tilewright.tuner.measure.device import device_for

ROWS, COLUMNS, CONFIG = 64, 48, Config({"schedule": "own"})


def product(text, machine, k_bytes=128):
    problem = for_target(parse(text), machine.target)
    loops = cuda.Loops(kernels.declare(problem), machine, CONFIG)
    op = loops.contraction()
    mma = loops.mma(op.a.type, op.b.type)
    op, k_tile = loops.hoist_scales(op, mma.sum_type), k_bytes * 8 // mma.a.bits
    a = cuda.AsyncOperand(loops, op, "a", mma.a, ROWS, k_tile)
    b = cuda.AsyncOperand(loops, op, "b", mma.b, COLUMNS, k_tile)
    tiles = cuda.TileScheduler(op, ROWS, COLUMNS, a.k_tiles)
    with loops.launch(tiles.blocks, 128) as grid, tiles.each(grid) as at:
        pipeline, acc = cuda.AsyncPipeline(grid, 3, a.nbytes + b.nbytes), mma.accumulator(COLUMNS)

        def load(step, stage):
            a.load(grid, stage, (at.batch, at.row, step * k_tile))
            b.load(grid, stage + a.nbytes, (at.batch, at.column, step * k_tile))

        with pipeline.each(0, a.k_tiles, load) as (_, stage):
            for step in range(k_tile // mma.k):
                left = mma.terms(a.tile(stage).load_a(grid, grid.warp * 16, step), exact=True)
                for column in range(0, COLUMNS, 16):
                    right = b.tile(stage + a.nbytes).load_b(grid, column, step)
                    mma.multiply_terms(acc, left, mma.terms(right, exact=True), column)
        cuda.Epilogue(grid, op, COLUMNS).store(acc, at)
    return loops.program()


@pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")
def test_an_ampere_multiplies_windows_where_they_lie():
    ampere = host.resolve("cuda:sm_80", runnable=False)
    program = product("conv --dt=f16 --stag=axb mb2ic16ih9oc20kh3ph1", ampere)
    ptx = program.assembly()
    assert len(program.run) == 1
    assert [each for each in ("mma.sync", "ldmatrix", "cp.async.cg") if each not in ptx] == []
    with pytest.raises(UnsupportedError, match="needs sm_89"):
        product("matmul --dt=f8_e4m3:f8_e4m3:f32 64x64:64x64", ampere)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("text", "k_bytes"),
    [
        ("matmul --dt=bf16 --wtag=acb 2x75x200:2x200x101", 128),
        ("matmul --dt=f16 --stag=ba --wtag=ab 72x203:203x104", 64),
        ("matmul --dt=f16 75x203:203x101", 96),
        ("matmul --dt=f32 --wtag=ba 75x100:100x101", 256),
        ("matmul --dt=f32 --stag=ba --weights=variable 76x99:99x100", 64),
        ("matmul --dt=u8:s8:s32 75x208:208x101", 64),
        ("matmul --dt=f8_e4m3:f8_e5m2:f32 --wtag=ba 75x208:208x101", 32),
        ("conv --dt=f16 --stag=axb mb2ic16ih9oc20kh3ph1", 64),
    ],
)
def test_every_type_and_layout_is_right(text, k_bytes):
    machine = machine_or_skip("cuda")
    program, device = product(text, machine, k_bytes), device_for(machine)
    case = Case(program.problem, guarded=True)
    case.check(device.load(device.link(program.compile(CONFIG, "kernel")), case).run)
