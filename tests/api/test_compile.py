"""`tw.compile`, and calling what it returns."""

import os
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.problems import read_workload
from tilewright.runtime import cache
from tilewright.schedules.registry import spaces_for
from tilewright.targets import host

LAYER = "matmul --bia-dt=f32 24x24:24x24"
QUANTIZED = (
    "matmul --dt=u8:s8:f32 --attr-scales=src:common:0.5+wei:per_oc --attr-post-ops=sum 5x16:16x7"
)
RNG = np.random.default_rng(0)
A, W, B = (RNG.integers(-4, 5, s).astype(np.float32) for s in ((24, 24), (24, 24), (1, 24)))
EXPECTED = A @ W + B


@pytest.fixture(scope="module")
def kernel():
    return tw.compile(LAYER)


def python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def shifted(array, offset):
    copy = np.zeros(array.nbytes + offset, np.uint8)[offset:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    "change",
    [
        np.copy,
        np.asfortranarray,
        lambda array: array[::-1].copy()[::-1],
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: shifted(array, 4),
        lambda array: shifted(array, 1),
    ],
)
def test_any_strides_and_alignment_give_the_same_result(kernel, change):
    dst = change(np.zeros_like(A))
    assert kernel(src=change(A), wei=change(W), bia=change(B), dst=dst) is dst
    np.testing.assert_array_equal(dst, EXPECTED)


@pytest.mark.parametrize("name", ["src", "wei", "bia"])
def test_dst_may_overlap_an_input(kernel, name):
    memory = np.zeros((30, 24), np.float32)
    inputs = {"src": A, "wei": W, "bia": B}
    view = memory[3 : 3 + len(inputs[name])]
    view[...] = inputs[name]
    np.testing.assert_array_equal(kernel(**inputs | {name: view}, dst=memory[:24]), EXPECTED)


def test_a_bound_kernel_keeps_its_own_constants(kernel):
    wei, bia = W.copy(), B[0].copy()
    layer = kernel.bind(wei=wei).bind(bia=bia)
    wei[:] = bia[:] = 0
    np.testing.assert_array_equal(layer(src=A), EXPECTED)
    np.testing.assert_array_equal(kernel(src=A, wei=-W, bia=B), B - A @ W)
    with pytest.raises(tw.InputError, match="wei is already bound"):
        layer(src=A, wei=W)


def test_a_bound_call_allocates_no_tensor():
    src, dst = np.ones((128, 128), np.float32), np.empty((128, 128), np.float32)
    layer = tw.compile("matmul 128x128:128x128").bind(wei=src)
    tracemalloc.start()
    layer(src=src, dst=dst)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 and (dst == 128).all()


def test_defaults_scalars_and_the_sum_post_op():
    kernel = tw.compile(QUANTIZED)
    src, wei = RNG.integers(0, 9, (5, 16), np.uint8), RNG.integers(-9, 9, (16, 7), np.int8)
    scales = np.arange(7, dtype=np.float32)
    product = src.astype(np.float32) @ wei * scales
    layer, dst = kernel.bind(wei=wei, wei_scales=scales), np.ones((5, 7), np.float32, order="F")
    np.testing.assert_array_equal(layer(src=src, dst=dst), 1 + product / 2)
    np.testing.assert_array_equal(layer(src=src, src_scales=2, dst=dst), 1 + 2.5 * product)
    with pytest.raises(tw.InputError, match=r"missing dst \(float32 \(5, 7\)\)"):
        layer(src=src)
    with pytest.raises(tw.InputError, match=r"wei_scales is a scalar.*\(1, 7\)"):
        kernel.bind(wei_scales=0.5)


class Foreign:
    """A tensor of a library that Tilewright has never heard of."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_pytorch_and_other_dlpack_tensors():
    torch = pytest.importorskip("torch")
    kernel = tw.compile("matmul --dt=bf16 24x24:24x24")
    src, wei = torch.tensor(A).bfloat16(), torch.nn.Parameter(torch.tensor(W).bfloat16())
    expected = (A @ W.T).astype(ml_dtypes.bfloat16).astype(np.float32)
    for weights in (wei.T, wei.T.contiguous(), wei.T.contiguous()):
        result = kernel(src=src, wei=weights)
        assert result.dtype == torch.bfloat16
        np.testing.assert_array_equal(result.float(), expected)
    dst = torch.zeros_like(src)
    kernel(src=Foreign(src), wei=Foreign(wei.detach().T), dst=Foreign(dst))
    np.testing.assert_array_equal(dst.float(), expected)
    with pytest.raises(tw.InputError, match="src must be a dense tensor in CPU memory"):
        kernel(src=src.to("meta"), wei=wei)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"src": A.astype(np.float64)}, "src has type float64; expected float32"),
        ({"src": A.astype(">f4")}, "src has type >f4"),
        ({"src": A[:5]}, r"src has shape \(5, 24\); expected \(24, 24\)"),
        ({"src": A.tolist()}, "src is a list"),
        ({"bia": B[:, :3]}, r"bia has shape \(1, 3\); expected \(1, 24\)"),
        ({"wei": None}, r"missing wei \(float32 \(24, 24\)\)"),
        ({"weights": W}, "unknown argument 'weights'; use src, wei, bia, dst"),
        ({"dst": read_only(A.copy())}, "dst is read-only"),
        ({"dst": np.lib.stride_tricks.as_strided(A.copy(), A.shape, (0, 4))}, "broadcast view"),
    ],
)
def test_a_bad_argument_is_named(kernel, change, message):
    with pytest.raises(tw.InputError, match=message):
        kernel(**{"src": A, "wei": W, "bia": B} | change)


def test_a_repeated_call_is_still_checked(kernel):
    src, dst = A.copy(), np.empty_like(A)
    for sign in (1, -1):
        kernel(src=sign * src, wei=W, bia=B, dst=dst)
        np.testing.assert_array_equal(dst, sign * A @ W + B)
    np.testing.assert_array_equal(kernel(src=src.T, wei=W, bia=B, dst=dst), A.T @ W + B)
    np.testing.assert_array_equal(kernel(src=src, wei=W, bia=B, dst=src), EXPECTED)
    with pytest.raises(tw.InputError, match="read-only"):
        kernel(src=src, wei=W, bia=B, dst=read_only(dst))


def test_a_forced_config_is_used_or_refused(kernel):
    assert kernel.match == "default"
    other = spaces_for(tw.problem(LAYER), host.resolve())[0].neighbours(kernel.config)[0]
    forced = tw.compile(LAYER, config=dict(other))
    assert (forced.match, forced.config) == ("given", other)
    np.testing.assert_array_equal(forced(src=A, wei=W, bia=B), EXPECTED)
    with pytest.raises(tw.InputError, match=r"rows=999 is not legal here; use [0-9]"):
        tw.compile(LAYER, config={"rows": 999})
    with pytest.raises(tw.InputError, match="no knob 'colour'"):
        tw.compile(LAYER, config={"colour": 1})


def test_run_time_rows():
    kernel = tw.compile("matmul --runtime_dims_masks=1:0 --attr-post-ops=add:f32:3 24x24:24x24")
    layer = kernel.bind(wei=W)
    for rows in (0, 1, 7, 24, 70):
        src = np.resize(A, (rows, 24))
        np.testing.assert_array_equal(layer(src=src, post_op0=src), src @ W + src)
    with pytest.raises(tw.InputError, match=r"0 of post_op0 is 24, .* 0 of src makes rows 7"):
        layer(src=A[:7], post_op0=A)


def test_verbose_lines_read_back_as_a_workload(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_VERBOSE", "1")
    layer = tw.compile(LAYER).bind(wei=W, bia=B)
    layer(src=A), layer(src=A)
    log = capsys.readouterr().err
    assert "schedule=" in log and "match=default" in log
    (tmp_path / "log").write_text(f"starting\n{log}")
    [entry] = read_workload([str(tmp_path / "log")]).entries
    assert (entry.problem, entry.weight) == (tw.problem(LAYER), 2)


def test_a_second_start_needs_neither_tvm_nor_a_compiler():
    code = f"""
import sys, numpy as np, tilewright as tw
one = np.ones((24, 24), "f")
dst = tw.compile({LAYER!r})(src=one, wei=one, bia=one[0])
print(dst.min(), {{"tvm", "xgboost"}} & set(sys.modules))
"""
    python(code)
    assert python(code, PATH="").stdout == "25.0 set()\n"


def test_the_disk_cache_drops_the_oldest_and_ignores_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    data = bytes(400_000)
    for key in "ab":
        cache.write(key, data)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    cache.read("a")
    cache.write("c", data)
    assert [cache.read(key) for key in "abc"] == [data, None, data]
    for path in tmp_path.iterdir():
        os.truncate(path, 1000)
    assert cache.read("a") is None


def test_every_public_name_loads():
    assert all(callable(getattr(tw, name)) for name in tw.__all__)
    assert all(callable(getattr(tw.deploy, name)) for name in tw.deploy.__all__)
