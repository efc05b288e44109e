import numpy as np
import pytest

import tilewright as tw
from support.graphs import gated_mlp

RNG = np.random.default_rng(0)


def drivers(problem):
    return [kernel.driver for kernel, count in problem.kernels.items() for _ in range(count)]


def test_a_gated_mlp_is_four_kernels_that_tune_export_and_query(tmp_path):
    (problem, weights, x, y), db = gated_mlp(), tmp_path / "tuning.db"
    assert len(drivers(problem)) == 4
    tw.tune([problem], db, trials=1, progress=False)
    assert tw.deploy.query(db, problem).kind == "exact"
    tw.export([problem], tmp_path / "bundle", db=db)
    for kernel in (tw.compile(problem, db), tw.deploy.load(tmp_path / "bundle").kernel(problem)):
        np.testing.assert_allclose(kernel.bind(**weights)(x=x), y, atol=1e-5)
        np.testing.assert_allclose(kernel(x=x, **weights), y, atol=1e-5)


def test_batch_norm_and_relu_join_a_convolution():
    g, names = tw.Graph(), ("mean", "variance", "scale", "shift")
    x = g.conv(g.input("x", (2, 5, 6, 6)), g.constant("w", (7, 5, 1, 1)))
    problem = g.partition(
        y=g.eltwise("relu", g.batch_norm(x, *(g.constant(n, (7,)) for n in names)))
    )
    assert drivers(problem).count("conv") == 1
    assert set(drivers(problem)) <= {"conv", "reorder"}
    given = {n: RNG.uniform(0.5, 2, spec.shape).astype("f4") for n, spec in problem.inputs.items()}
    mean, variance, scale, shift = (given[name][:, None, None] for name in names)
    y = np.einsum("nchw,oc->nohw", given["x"], given["w"][..., 0, 0])
    y = (y - 5 * mean) / np.sqrt(variance + 1e-5) * scale + shift
    got = tw.compile(problem)(**given | {"mean": 5 * given["mean"]})
    np.testing.assert_allclose(got, np.maximum(y, 0), atol=1e-4)


def test_quantization_folds_into_one_int8_kernel():
    g = tw.Graph()
    a, b, c = (g.constant(name, (1, 1)) for name in "abc")
    x, w = (
        g.dequantize(g.input("x", (5, 32), "u8"), a),
        g.dequantize(g.constant("w", (32, 7), "s8"), b),
    )
    problem = g.partition(y=g.quantize(g.matmul(x, w), "s8", c))
    [kernel] = problem.kernels
    assert "--dt=u8:s8:s8" in kernel.text
    x, w = RNG.integers(0, 256, (5, 32), np.uint8), RNG.integers(-128, 128, (32, 7), np.int8)
    y = tw.compile(problem)(x=x, w=w, a=0.5, b=0.25, c=256.0)
    np.testing.assert_array_equal(y, np.rint(x.astype(int) @ w / 2048).clip(-128, 127))


def test_shapes_that_disagree_are_refused_where_they_are_joined():
    g = tw.Graph()
    with pytest.raises(tw.InputError, match=r"3.*5"):
        g.matmul(g.input("a", (2, 3)), g.input("b", (5, 4)))
