"""The checker, against kernels written in NumPy: it must pass the right and catch the wrong."""

import itertools

import numpy as np
import pytest

from tilewright.kernels.reference import expected
from tilewright.kernels.reference.bounds import Bounds
from tilewright.problems import parse
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.tuner.check.buffers import NAN_BYTE, GuardedBuffer
from tilewright.tuner.check.case import Case
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.check.inputs import random_inputs
from tilewright.tuner.check.results import Expectation


def product(case):
    src, wei = (case.buffers[name].read().astype(np.float32) for name in ("src", "wei"))
    return src @ wei


def store(case, values):
    buffer = case.buffers["dst"]
    buffer.write(values.astype(buffer.spec.dtype))


@pytest.mark.parametrize("options", ["--dt=f32", "--dt=bf16", "--dt=u8:s8:s32 --wtag=ba"])
@pytest.mark.parametrize("guarded", [False, True])
def test_a_right_kernel_passes_and_a_missing_product_is_caught(options, guarded):
    case = Case(parse(f"matmul {options} 17x200:200x33"), guarded=guarded)
    assert case.check(lambda: store(case, product(case))) < 0.01
    src, wei = (case.buffers[name].read().astype(np.float32) for name in ("src", "wei"))
    with pytest.raises(WrongResultError, match=r"elements are wrong: dst\["):
        case.check(lambda: store(case, src[:, :-1] @ wei[:-1]))


def test_accumulating_in_bf16_is_caught():
    case = Case(parse("matmul --dt=bf16:bf16:f32 8x64:64x8"))
    with pytest.raises(WrongResultError):
        case.check(lambda: store(case, product(case).astype(DType.BF16.numpy)))


@pytest.mark.parametrize("types", ["f32", "u8:s8:s32", "u8:s8:u8", "f32:f32:f8_e4m3"])
def test_two_kernels_that_each_write_half_are_both_rejected(types):
    case = Case(parse(f"matmul --dt={types} 2x8:8x1"))
    right = product(case)
    if types.endswith("u8"):
        right = right.clip(0, 255)
    case.check(lambda: store(case, right))
    for row in (0, 1):
        with pytest.raises(WrongResultError, match="1 of 2"):
            case.check(lambda row=row: case.buffers["dst"].read().__setitem__(row, right[row]))


def test_old_values_come_back_under_a_sum():
    case = Case(parse("matmul --attr-post-ops=sum 4x8:8x4"))
    for _ in range(3):
        case.check(lambda: store(case, product(case) + case.buffers["dst"].read()))
    with pytest.raises(WrongResultError):
        case.check(lambda: store(case, product(case)))


def test_an_in_place_problem_has_one_buffer_that_is_refilled():
    case = Case(parse("eltwise --alg=square --inplace=true 4x8"))
    assert case.buffers["src"].address == case.buffers["dst"].address
    for _ in range(2):
        case.check(lambda: store(case, case.buffers["src"].read() ** 2))


@pytest.mark.parametrize("offset", [-1, 4 * 5, 4 * (3 * 9 + 5)], ids=["before", "gap", "after"])
def test_a_write_outside_the_elements_is_caught(offset):
    case = Case(parse("matmul --strides=::9x1 4x8:8x5"))
    dst = case.buffers["dst"]

    def stray():
        store(case, product(case))
        dst.memory[dst.start + offset] = 0

    with pytest.raises(WrongResultError, match="outside"):
        case.check(stray)


def test_gaps_hold_nan_and_a_guarded_tensor_ends_at_a_page():
    src = Case(parse("matmul --strides=12x1:: 4x8:8x5"), guarded=True).buffers["src"]
    values = src.data.view(np.float32)
    assert np.isnan(values[8:12]).all() and np.isfinite(values[:8]).all()
    assert (src.address + src.spec.nbytes) % 4096 == 0


@pytest.mark.parametrize("type", [DType.F32, DType.BF16, DType.U4, DType.S4])
@pytest.mark.parametrize("blocks", [(), ((1, 4),), ((0, 2), (1, 4), (0, 2))])
def test_elements_lie_where_the_layout_says(type, blocks):
    shape = (5, 7, 3)
    spec = TensorSpec(shape, type, Layout.dense(shape, (2, 0, 1), blocks))
    values = np.random.default_rng(0).integers(1, 8, shape).astype(spec.dtype)
    buffer = GuardedBuffer(spec, NAN_BYTE, guarded=True)
    buffer.write(values)
    assert np.array_equal(buffer.read(), values)
    flat = np.stack([buffer.data & 15, buffer.data >> 4], -1) if type.bits == 4 else buffer.data
    flat = flat.ravel().view(spec.dtype)
    for index in itertools.product(*map(range, shape)):
        assert flat[spec.layout.offset(index)] == values[index]


def accepts(type, value, got, error=0.0):
    spec = TensorSpec.plain((1,), type)
    wanted = Expectation("dst", spec, Bounds.around(np.array([float(value)]), error))
    try:
        wanted.compare(np.array([got]).astype(spec.dtype))
    except WrongResultError:
        return False
    return True


@pytest.mark.parametrize(
    ("type", "value", "right", "wrong"),
    [
        (DType.F32, np.nan, np.nan, 1.0),
        (DType.F32, np.inf, np.inf, np.nan),
        (DType.F32, 1e-40, 1e-40, 0.0),
        (DType.BF16, 1e-39, 0.0, -1e-39),
        (DType.BF16, -1e-39, 0.0, 1e-39),
        (DType.F16, 1e-6, 1e-6, 0.0),
        (DType.F16, 1e6, np.inf, 65504.0),
        (DType.F8_E4M3, 1000, np.nan, 416.0),
        (DType.F8_E4M3, -1000, -448.0, 448.0),
        (DType.F8_E4M3, 448, 448.0, np.nan),
        (DType.U8, 300, 255, 44),
        (DType.S8, 2.5, 2, 3),
        (DType.S32, 2**24 + 1, 2**24 + 1, 2**24),
        (DType.S32, 1e10, 2147483520, -(2**31)),
    ],
)
def test_rounding_rules(type, value, right, wrong):
    assert accepts(type, value, right)
    assert not accepts(type, value, wrong)


def test_unbounded_results_accept_anything():
    assert accepts(DType.F32, 1, np.nan, error=np.inf)
    assert accepts(DType.S8, np.nan, 17)


def test_inputs_are_seeded_and_full_range():
    problem = parse("matmul --dt=u8:s8:f32 64x64:64x64")
    first, again, other = (random_inputs(problem, seed) for seed in (1, 1, 2))
    assert np.array_equal(first["src"], again["src"])
    assert not np.array_equal(first["src"], other["src"])
    assert (first["src"].max(), first["wei"].min(), first["wei"].max()) == (255, -128, 127)


@pytest.mark.parametrize(
    "options",
    [
        "--dt=u8:s8:s8",
        "--dt=s8:s8:s8 --attr-scales=wei:per_oc",
        "--dt=u8:s8:s8 --attr-scales=dst:common:2",
        "--dt=u8:s8:u8 --attr-scales=src:common:1+wei:per_oc+dst:common:1"
        " --attr-zero-points=src:common:1+dst:common:1",
        "--dt=f32:f32:s8",
    ],
)
def test_quantized_results_mostly_do_not_saturate(options):
    problem = parse(f"matmul {options} 32x768:768x64")
    value = expected(problem, random_inputs(problem))["dst"].value
    least, greatest = problem.outputs["dst"].type.limits
    assert np.mean((least < value) & (value < greatest)) > 0.7
    assert value.std() > 8


def test_empty_tensors():
    case = Case(parse("matmul 0x4:4x3"), guarded=True)
    assert case.check(lambda: None) == 0
