"""GPU kernels as users call them: from PyTorch, NumPy and C, on streams and in graphs."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from support import machine_or_skip
from tilewright import deploy
from tilewright.dsl.cuda import nvcc
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.targets.cuda import driver

LINEAR = "matmul --dt=bf16:bf16:f32 --wtag=ba --attr-post-ops=relu 70x136:136x200"
QUANTIZED = (
    "matmul --dt=bf16:s4:f32 --attr-fpmath=bf16:true --attr-scales=wei:common:0.5 4x256:256x128"
)
BUNDLE_DEVICE_ERROR = 8

gpu = pytest.mark.gpu
no_gpu = pytest.mark.skipif(driver.refusal() is None, reason="needs a host without a GPU")


@pytest.fixture(scope="module")
def torch():
    machine_or_skip("cuda")
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def linear(torch):
    return tw.compile(LINEAR, target="cuda")


@pytest.fixture
def operands(torch):
    """Small integers, whose products are exact."""
    src, wei = (torch.randint(-4, 5, (n, 136), device="cuda").bfloat16() for n in (70, 200))
    return {"src": src, "wei": wei.T}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    if nvcc.find() is None:
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("cuda") / "bundle"
    tw.export([LINEAR, QUANTIZED], folder, targets="cuda")
    return folder


def expected(src, wei):
    return (src.double() @ wei.double()).relu().float()


def run_from_c(folder, addresses, stream=None):
    """The status of the bundle's LINEAR, called through its C interface."""
    library, kernel = ctypes.CDLL(str(folder / "libbundle.so")), ctypes.c_void_p()
    assert library.bundle_find(LINEAR.encode(), 0, ctypes.byref(kernel)) == 0
    options = (ctypes.c_void_p * 8)(None, None, None, None, None, stream)
    return library.bundle_run(kernel, (ctypes.c_void_p * 3)(*addresses), None, options)


@no_gpu
def test_compiling_without_a_gpu_says_so():
    with pytest.raises(UnsupportedError, match=r"cannot run target cuda: .*NVIDIA driver"):
        tw.compile(LINEAR, target="cuda")


@no_gpu
def test_a_bundle_exported_without_a_gpu_holds_cubins_and_fails_cleanly(exported):
    assert (exported / "libbundle.so").read_bytes().count(b"\x7fELF") == 3
    assert run_from_c(exported, [1 << 20, 2 << 20, 3 << 20]) == BUNDLE_DEVICE_ERROR


@gpu
def test_a_result_is_a_tensor_beside_the_inputs(linear, operands):
    assert linear(**operands).equal(expected(**operands))
    assert "wgmma" in linear.instructions


@gpu
def test_other_strides_and_any_alignment_are_taken(torch, linear, operands):
    src = torch.empty(70 * 136 + 1, dtype=torch.bfloat16, device="cuda")[1:].view(70, 136)
    shifted = torch.zeros(70 * 200 + 1, device="cuda")[1:].view(70, 200)
    for dst in (shifted, torch.zeros(200, 70, device="cuda").T):
        result = linear(src=src.copy_(operands["src"]), wei=operands["wei"].contiguous(), dst=dst)
        assert result is dst
        assert dst.equal(expected(**operands))


@gpu
def test_work_is_ordered_on_the_current_stream(torch, linear, operands):
    want, src = expected(**operands), torch.zeros_like(operands["src"])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        dst = linear(src=src.copy_(operands["src"]), wei=operands["wei"])
    stream.synchronize()
    assert dst.equal(want)


@gpu
def test_even_a_first_call_with_scratch_memory_can_be_captured(torch):
    kernel = tw.compile("matmul --dt=f16:f16:f32 --attr-post-ops=relu 9x33:33x17", target="cuda")
    src, wei = (torch.ones(shape, device="cuda").half() for shape in ((9, 33), (33, 17)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dst = kernel(src=src, wei=wei)
    for value in (2, 3):
        src.fill_(value)
        graph.replay()
        assert dst.eq(33 * value).all()


@gpu
def test_a_chain_of_calls_sees_each_result(torch):
    """Each grid starts before the last has ended, and must wait for it by itself."""
    step = tw.compile("matmul --dt=f16 --wtag=ba 256x256:256x256", target="cuda")
    step = step.bind(wei=torch.eye(256, device="cuda").roll(1, 1).half())
    buffers = [torch.randn(256, 256, device="cuda").half() for _ in range(2)]
    want = buffers[0].roll(100, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for i in range(100):
            step(src=buffers[i % 2], dst=buffers[1 - i % 2])
    graph.replay()
    assert buffers[0].equal(want)


@gpu
def test_numpy_weights_are_packed_once_or_at_each_call(torch):
    rng, kernel = np.random.default_rng(0), tw.compile(QUANTIZED, target="cuda")
    src, wei = rng.integers(-4, 5, (4, 256)), rng.integers(-8, 8, (256, 128), np.int8)
    halves = src.astype(ml_dtypes.bfloat16)
    assert np.array_equal(kernel(src=halves, wei=wei), src @ wei / 2)
    layer = kernel.bind(wei=torch.from_numpy(wei).cuda())
    dst = layer(src=torch.from_numpy(src).cuda().bfloat16(), wei_scales=2.0)
    assert np.array_equal(dst.cpu(), src @ wei * 2)


@gpu
def test_any_dlpack_tensor_is_used_in_place(torch, linear, operands):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    dst, foreign = torch.zeros(70, 200, device="cuda"), {n: Foreign(t) for n, t in operands.items()}
    linear(**foreign, dst=Foreign(dst))
    assert dst.equal(expected(**operands))
    with pytest.raises(InputError, match="pass dst"):
        linear(**foreign)


@gpu
def test_an_output_may_overlap_an_input(torch):
    x = torch.randint(-2, 3, (512, 512), device="cuda").half()
    want = x @ x
    assert tw.compile("matmul --dt=f16 512x512:512x512", target="cuda")(src=x, wei=x, dst=x).equal(
        want
    )


@gpu
def test_wrong_arguments_are_named(linear, operands):
    with pytest.raises(InputError, match="src has type"):
        linear(src=operands["src"].float(), wei=operands["wei"])
    with pytest.raises(InputError, match="src has shape"):
        linear(src=operands["src"][1:], wei=operands["wei"])
    with pytest.raises(InputError, match="missing wei"):
        linear(src=operands["src"])


@gpu
def test_offsets_past_2_to_the_31_are_right(torch):
    src = torch.ones(1 << 16, (1 << 15) + 16, dtype=torch.int8, device="cuda")
    src[-1, -1] = -7
    dst = tw.compile(f"eltwise --dt=s8 --alg=abs {1 << 16}x{src.shape[1]}", target="cuda")(src=src)
    assert dst[-1, -2:].tolist() == [1, 7]


@gpu
def test_a_bundle_runs_from_python_and_from_c(torch, exported, operands):
    assert deploy.load(exported).kernel(LINEAR)(**operands).equal(expected(**operands))
    dst, stream = torch.zeros(70, 200, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    addresses = [tensor.data_ptr() for tensor in (*operands.values(), dst)]
    assert run_from_c(exported, addresses, stream.cuda_stream) == 0
    stream.synchronize()
    assert dst.equal(expected(**operands))


@gpu
def test_a_tuned_config_is_found_again(torch, tmp_path, operands):
    tw.tune(LINEAR, tmp_path / "tuning.db", target="cuda", trials=3, progress=False)
    kernel = tw.compile(LINEAR, tmp_path / "tuning.db", target="cuda")
    assert kernel.match == "exact"
    assert kernel(**operands).equal(expected(**operands))
