"""The self-check passes right kernels, fails wrong ones, and never passes on nothing."""

import numpy as np
import pytest

import tilewright as tw
from support.kernels import machine_or_skip
from tilewright import deploy
from tilewright.exporter import probes
from tilewright.exporter.corners import corner
from tilewright.kernels.reference import REFERENCES, expected
from tilewright.kernels.reference.bounds import Bounds


def block(dtype):
    g = tw.Graph(f"block_{dtype}")
    x = g.input("x", (8, 64), dtype)
    hidden = g.eltwise("relu", g.linear(x, g.constant("up", (32, 64), dtype)))
    return g.partition(y=g.reshape(g.linear(hidden, g.constant("down", (16, 32), dtype)), (4, 32)))


KINDS = {
    "graph": lambda: block("bf16"),
    "sparse": lambda: tw.problem("matmul --encoding=csr+0.5:: 90x70:70x16"),
    "grouped": lambda: tw.problem("matmul --grouped=0:3:2+0+5 7x16:3x16x8"),
    "large": lambda: tw.problem("matmul --bia-dt=f32 --wtag=ba 2x16:16x1000"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_problem_is_checked(kind, tmp_path, monkeypatch):
    problem, right = KINDS[kind](), dict(REFERENCES)
    if kind == "large":
        monkeypatch.setattr(probes, "_MOST_ELEMENTS", 5000)
    tw.export(problem, tmp_path)
    deploy.load(tmp_path).self_check()

    def other(problem, inputs):
        [(name, bounds)] = right[problem.driver](problem, inputs).items()
        return {name: Bounds(*(1.1 * part for part in (bounds.value, bounds.low, bounds.high)))}

    for driver in right:
        monkeypatch.setitem(REFERENCES, driver, other)
    with pytest.raises(tw.TilewrightError, match="is wrong at element"):
        tw.export(problem, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "matmul --attr-scales=wei:per_oc --attr-post-ops=add:f32:7,sum 3x300x8:1x8x520",
        "matmul --dt=f32:s4:f32 --attr-fpmath=strict:true --attr-scales=wei:3:f32:32x1 2x64:64x512",
        "conv --dir=FWD_I mb3ic4oc4ih5kh3",
        "ip --dir=FWD_B mb3ic4oc300",
        "sdpa 2x4x5x8:2x2x8x6:2x2x6x8",
        "softmax --axis=1 3x4x300",
        "binary 3x4x300:1x4x1",
    ],
)
def test_the_corners_of_a_problem_have_the_results_of_the_whole(text):
    problem = tw.problem(text.replace(",", "+"))
    small, dst = corner(problem), problem.outputs["dst"]
    assert small.outputs["dst"].span < dst.span
    patterns = probes._patterns(small, np.asarray)
    inputs = {n: probes._repeated(patterns[n], s).read() for n, s in problem.inputs.items()}
    whole = np.zeros(dst.span, "f4")
    whole[dst.layout.offset(np.indices(dst.shape))] = expected(problem, inputs)["dst"].value
    ranks = probes._ordered(whole, dst)
    samples = list(probes._expected(problem, small, patterns))
    assert all(low <= ranks[at] <= high for _, at, low, high in samples)
    assert {0, dst.span - 1} <= {at for _, at, _, _ in samples}


def test_what_was_not_checked_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "_MOST_ELEMENTS", 100)
    tw.export(["eltwise --alg=relu 8", "softmax --axis=1 1x200"], tmp_path)
    with pytest.raises(tw.UnsupportedError, match=r"1 of 2 kernels were not checked.*: softmax"):
        deploy.load(tmp_path).self_check()


@pytest.mark.gpu
def test_a_cuda_bundle_checks_itself(tmp_path):
    machine_or_skip("cuda")
    texts = [
        "matmul --dt=bf16:s4:bf16 --attr-fpmath=bf16:true 16x256:256x256",
        "matmul --dt=bf16 4096x4096:4096x4096",
        "eltwise --alg=linear --alpha=2 --inplace=true 7x13",
        "sdpa --dt=bf16 1x2x128x64:1x2x64x128:1x2x128x64",
    ]
    tw.export([*texts, block("bf16")], tmp_path, targets="cuda")
    deploy.load(tmp_path).self_check()
