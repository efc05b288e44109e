"""From a log to calls: what the log leaves out is asked for, and our own log lists kernels."""

import ctypes

import numpy as np
import pytest
from click.testing import CliRunner

import tilewright as tw
from support import assert_right
from support.graphs import gated_mlp
from tilewright import deploy
from tilewright.cli import listing
from tilewright.dsl.cuda import nvcc
from tilewright.problems import parse, read_workload
from tilewright.problems.errors import InputError
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, for_target
from tilewright.targets import host

LOG = """\
onednn_verbose,v1,primitive,exec,cpu,layer_normalization,jit,forward_inference,\
src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0,,flags:,1x4,0.01
onednn_verbose,v1,primitive,exec,cpu,reorder,jit,undef,src:u8::blocked:a::f0 \
dst:f32::blocked:a::f0,attr-scales:src0:0:f32 attr-zero-points:src0:0:s32,,2,0.01
"""
ROW = np.float32([[-0.03, -0.01, 0.01, 0.03]])
ON_GPU = [
    "lnorm --dir=FWD_I --dt=bf16 --flags=CH --eps=runtime 64x768",
    "gnorm --dir=FWD_I --eps=runtime g2mb2ic8ih5",
    "lrn --alpha=runtime --k=runtime mb2ic20ih5",
]


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A bundle of what `list` prints for the log."""
    folder = tmp_path_factory.mktemp("logged")
    (folder / "model.log").write_text(LOG)
    texts = CliRunner().invoke(listing.command, [str(folder / "model.log")]).stdout.splitlines()
    tw.export(texts, folder / "bundle")
    return folder / "bundle", texts


def test_python_must_give_what_the_log_leaves_out(listed):
    norm, reorder = map(deploy.load(listed[0]).kernel, listed[1])
    with pytest.raises(InputError, match="missing eps"):
        norm(src=ROW)
    for eps in (1e-5, 0.5):
        np.testing.assert_allclose(norm(src=ROW, eps=eps), ROW / np.sqrt(5e-4 + eps), rtol=1e-5)
    with pytest.raises(InputError, match=r"missing src_scales.*src_zero_points"):
        reorder(src=np.uint8([3, 7]))
    assert reorder(src=np.uint8([3, 7]), src_scales=0.5, src_zero_points=1).tolist() == [1, 3]


def test_c_must_give_it_too(listed):
    library, kernel = ctypes.CDLL(listed[0] / "libbundle.so"), ctypes.c_void_p()
    library.bundle_message.restype = ctypes.c_char_p
    assert library.bundle_find(listed[1][0].encode(), 0, ctypes.byref(kernel)) == 0
    eps, dst = np.float32([1e-5]), np.zeros_like(ROW)
    arguments = (ctypes.c_void_p * 3)(ROW.ctypes.data, None, dst.ctypes.data)
    assert library.bundle_run(kernel, arguments, None, None) != 0
    assert b"eps" in library.bundle_message()
    arguments[1] = eps.ctypes.data
    assert library.bundle_run(kernel, arguments, None, None) == 0
    np.testing.assert_allclose(dst, ROW / np.sqrt(5.1e-4), rtol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "reorder --sdt=u8 --attr-scales=src:common:{0} --attr-zero-points=src:common:{0} 8",
        "sum --scales={0} 8",
        "eltwise --attr-dropout={0}:{0}:any:{0} 8",
        "rnn --cfg=u8u8u8u8 --alg=VANILLA_GRU --zero-point={0} sic8",
    ],
)
def test_losing_a_default_keeps_the_key_and_so_the_records(text):
    required, defaulted = parse(text.format("runtime")), parse(text.format(1))
    assert required.key == defaulted.key
    assert {spec.default for spec in required.inputs.values()} == {None}


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("bnorm --dir=BWD_DW --flags=CH --eps={eps} mb2ic8ih3", {"eps": 0.25}),
        ("lrn --alpha={alpha} --k={k} mb1ic20ih3", {"alpha": 0.5, "k": 3}),
        ("lrn --dir=BWD_D --alpha={alpha} --k={k} mb1ic20ih3", {"alpha": 0.5, "k": 3}),
        ("rnn --alpha={alpha} t2mb2sic8", {"alpha": 0.25}),
    ],
)
def test_a_number_of_the_call_acts_as_one_in_the_text(text, numbers):
    given = assert_right(text.format_map(dict.fromkeys(numbers, "runtime")), inputs=numbers)
    written = assert_right(text.format_map(numbers))
    pairs = zip(*(x.values() if type(x) is dict else [x] for x in (given, written)), strict=True)
    for first, second in pairs:
        np.testing.assert_allclose(first, second, rtol=1e-5, atol=1e-6)


@pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")
def test_cuda_code_takes_the_numbers():
    hopper = host.resolve("cuda:sm_90a", runnable=False)
    for problem in (for_target(parse(text), "cuda") for text in ON_GPU):
        source = compiler.schedule(problem, hopper, default_config(problem, hopper)).source()
        assert all(f"{name})[0]" in source for name in problem.runtime_parameters)


@pytest.mark.gpu
@pytest.mark.parametrize("text", ON_GPU)
def test_a_gpu_reads_the_numbers(text):
    assert_right(text, "cuda")


def test_our_log_of_a_graph_lists_its_kernels(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TILEWRIGHT_VERBOSE", "1")
    problem, weights, x, _ = gated_mlp()
    tw.export([problem], tmp_path / "bundle")
    kernels = tw.compile(problem), deploy.load(tmp_path / "bundle").kernel(problem)
    capfd.readouterr()
    for kernel in kernels:
        kernel(x=x, **weights)
    (log := tmp_path / "run.log").write_text(capfd.readouterr().err)
    workload = read_workload([str(log)])
    assert {each.problem: each.weight / 2 for each in workload.entries} == problem.kernels
    assert not workload.skipped
