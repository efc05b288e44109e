"""Sparse and grouped matmul, whose arguments hold indices."""

import numpy as np
import pytest
from scipy import sparse

import tilewright as tw
from support import assert_right, assert_sampled_configs_right, machine_or_skip
from support.training_cases import GROUPED
from tilewright.problems import parse
from tilewright.schedules.compiler import build
from tilewright.schedules.registry import default_config
from tilewright.tuner.check.case import Case
from tilewright.tuner.measure.device import device_for

SPARSE = [
    "matmul --encoding=csr+0.9:: 37x200:200x150",
    "matmul --encoding=coo+0.9:: --dt=f16 --wtag=ba --weights=variable --attr-post-ops=relu "
    "--bia-dt=f32 37x200:200x50",
    "matmul --encoding=:csr+0.9: 37x200:200x150",
    "matmul --encoding=:coo+0.9: --dt=u8:s8:s32 --stag=ba 70x200:200x15",
]
RNG = np.random.default_rng(0)
WEI = RNG.standard_normal((30, 17), np.float32)


@pytest.mark.parametrize("text", [*SPARSE, *GROUPED])
def test_the_default_and_a_random_config(text):
    assert_right(text)
    assert_sampled_configs_right(text, 1, "avx2")


@pytest.mark.parametrize("text", [*SPARSE, GROUPED[0]])
def test_no_index_leads_a_kernel_outside_its_tensors(text):
    """As from C, where nothing checks them first. A stray access would end this process."""
    problem, machine = parse(text), machine_or_skip()
    case, device = Case(problem, guarded=True), device_for(machine)
    for name, buffer in case.buffers.items():
        if name.endswith(("indices", "indptr", "row", "col", "offsets")):
            case.buffers[name] = wild = type(buffer)(buffer.spec, 0, True)
            wild.write(
                RNG.choice([-(2**31), -1, 5, 10**6, 2**31 - 1], buffer.spec.shape).astype("i4")
            )
    before = case.buffers["dst"].memory.copy()
    device.load(device.link(build(problem, machine, default_config(problem, machine))), case).run()
    assert not case.buffers["dst"].strayed_from(before)


@pytest.mark.parametrize("encoding", ["csr", "coo"])
def test_scipy_matrices_of_any_format_and_density(encoding, tmp_path):
    text = f"matmul --encoding={encoding}+0.9:: 20x30:30x17"
    tw.export([text], tmp_path / "bundle")
    for kernel in (tw.compile(text), tw.deploy.load(tmp_path / "bundle").kernel(text)):
        for format, density in (("csr", 0.1), ("coo", 0.9), ("csc", 0.0), ("lil", 0.3)):
            src = sparse.random(20, 30, density, format, np.float32, RNG)
            np.testing.assert_allclose(kernel(src=src, wei=WEI), src @ WEI, atol=1e-5)
            np.testing.assert_allclose(kernel.bind(src=src)(wei=WEI), src @ WEI, atol=1e-5)
            np.testing.assert_allclose(kernel.bind(wei=WEI)(src=src), src @ WEI, atol=1e-5)


@pytest.mark.parametrize(
    ("part", "index", "value", "words"),
    [
        ("indices", 3, 30, r"src_indices\[3\] is 30; expected 0 to 29"),
        ("indices", 0, -1, r"src_indices\[0\] is -1"),
        ("indptr", 4, 10**6, "src_indptr must rise from 0"),
        ("indptr", -1, 1000, "src_indptr must rise from 0"),
    ],
)
def test_malformed_indices_are_refused_in_every_call(part, index, value, words):
    kernel = tw.compile("matmul --encoding=csr+0.9:: 20x30:30x17")
    src = sparse.random(20, 30, 0.1, "csr", np.float32, RNG)
    arrays = {f"src_{name}": getattr(src, name) for name in ("data", "indices", "indptr")}
    kernel(**arrays, wei=WEI)
    getattr(src, part)[index] = value
    for given in (arrays, {"src": src}):
        with pytest.raises(tw.InputError, match=words):
            kernel(**given, wei=WEI)


def test_groups_may_change_with_each_call():
    kernel = tw.compile("matmul --grouped=0:3:4+4+4 12x30:3x30x17")
    src, wei = RNG.standard_normal((12, 30), np.float32), np.stack([WEI, 2 * WEI, 3 * WEI])
    dst = kernel(src=src, wei=wei, offsets=np.array([1, 1, 12], np.int32))
    np.testing.assert_allclose(dst, src @ WEI * np.c_[[1, *[3] * 11]], atol=1e-4)
