"""ONNX's quantized forms, against the `onnx` package's evaluator or the formula in NumPy."""

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import tilewright as tw
from tilewright.cli import main

onnx = pytest.importorskip("onnx")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 64), np.float32)
W = RNG.integers(-127, 128, (64, 24), np.int8)
SCALES = RNG.uniform(0.01, 0.02, 24).astype(np.float32)


def saved(folder, body, shape=(3, 64), **weights):
    header = '<opset_import: ["": 21, "com.microsoft": 1], ir_version: 10>'
    model = onnx.parser.parse_model(f"{header} m (float{list(shape)} x) => (float y) {{ {body} }}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def ran(path, types, x=X):
    model = tw.model(path)
    assert [layer.types for layer in tw.explain(model)] == [types]
    return tw.compile(model)(x=x)["y"]


def evaluated(path, x=X):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(onnx.load(path)).run(None, {"x": x})[0]


def test_the_dynamic_form_and_its_fused_one(tmp_path):
    body = """q, s, z = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, z, zeros)
        wide = Cast<to = 1>(sums)  both = Mul(s, scales)  y = Mul(wide, both)"""
    weights = {"w": W, "scales": SCALES, "zeros": np.zeros(24, np.int8)}
    wanted = evaluated(path := saved(tmp_path, body, **weights))
    np.testing.assert_allclose(ran(path, "u8:s8"), wanted, atol=1e-4)
    path = saved(
        tmp_path, "y = com.microsoft.DynamicQuantizeMatMul(x, w, scales, zeros)", **weights
    )
    np.testing.assert_allclose(ran(path, "u8:s8"), wanted, atol=1e-4)


def test_a_residual_block_between_quantize_and_dequantize(tmp_path):
    body = """q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis = 0>(w, scales)  bias = DequantizeLinear<axis = 0>(sums, scales)
        c = Conv<pads = [1, 1, 1, 1]>(a, b, bias)
        r = QuantizeLinear(c, t, z)  d = DequantizeLinear(r, t, z)  e = Add(d, a)
        u = QuantizeLinear(e, t, z)  v = DequantizeLinear(u, t, z)
        p = MaxPool<kernel_shape = [2, 2]>(v)  o = QuantizeLinear(p, t, z)
        y = DequantizeLinear(o, t, z)"""
    x, w = RNG.standard_normal((1, 24, 4, 4), np.float32), RNG.integers(-9, 9, (24, 24, 3, 3))
    numbers = {"s": np.float32(0.021), "t": np.float32(0.019), "z": np.uint8(120)}
    numbers["sums"] = np.arange(24, dtype=np.int32)
    path = saved(tmp_path, body, x.shape, w=w.astype(np.int8), scales=SCALES, **numbers)
    np.testing.assert_allclose(ran(path, "u8:s8", x), evaluated(path, x), atol=1e-5)


def test_dequantized_blocks_of_four_bits(tmp_path):
    body = "b = DequantizeLinear<axis = 0, block_size = 32>(w, scales)  y = MatMul(x, b)"
    weights = {"w": (W >> 4).astype(ml_dtypes.int4), "scales": np.stack([SCALES, 3 * SCALES])}
    path = saved(tmp_path, body, **weights)
    np.testing.assert_allclose(ran(path, "f32:s4"), evaluated(path), atol=1e-5)


@pytest.mark.parametrize(
    ("level", "zeros", "types", "error"), [(0, ", zeros", "f32:u4", 1e-5), (4, "", "s8:s4", 0.02)]
)
def test_matmul_n_bits_with_a_short_last_block(tmp_path, level, zeros, types, error):
    values, scales = RNG.integers(0, 16, (24, 2, 32), np.uint8), np.stack([SCALES, 2 * SCALES], 1)
    middle = RNG.integers(0, 16, (24, 2), np.uint8) if zeros else np.full((24, 2), 8, np.uint8)
    w, packed = (each[..., ::2] | each[..., 1::2] << 4 for each in (values, middle))
    body = f"""y = com.microsoft.MatMulNBits<K = 50, N = 24, bits = 4, block_size = 32,
        accuracy_level = {level}>(x, w, scales{zeros})"""
    path = saved(tmp_path, body, (3, 50), w=w, scales=scales.ravel(), zeros=packed.ravel())
    real = ((values - middle[..., None].astype(float)) * scales[..., None]).reshape(24, 64)
    np.testing.assert_allclose(
        ran(path, types, X[:, :50].copy()), X[:, :50] @ real.T[:50], atol=error
    )


def test_a_command_takes_samples_from_files(tmp_path):
    x, w = (RNG.standard_normal(shape, np.float32) for shape in [(1, 16, 2, 2), (16, 16, 1, 1)])
    path = saved(tmp_path, "c = Conv(x, w)  y = Conv(c, w)", x.shape, w=w)
    np.savez(sample := tmp_path / "sample.npz", x=x)
    words = ["list", str(path), "--quantize", "int8", "--calibration"]
    assert "--dt=u8:s8:u8" in CliRunner().invoke(main, [*words, str(sample)]).output
    assert "numpy.savez" in CliRunner().invoke(main, [*words, str(path)]).output
