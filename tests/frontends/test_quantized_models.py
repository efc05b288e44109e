import numpy as np
import pytest

import tilewright as tw
from tilewright.frontends.model import quantization
from tilewright.frontends.model.assembly import Assembly
from tilewright.schedules.cuda.scores import with_float_scores

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def layers_of(model):
    calls = (step.problem for step in model.network.steps if not step.constant)
    return [f"{p.src.type}:{p.wei.type}" for p in calls if p.driver in ("matmul", "conv")]


@pytest.mark.parametrize(
    ("mode", "layers", "bits", "most"),
    [("int8", ["u8:s8"] * 2, 8, 0.02), ("int4", ["s8:s4"] * 2, 4, 0.16)],
)
def test_a_tied_table_and_shared_projections(mode, layers, bits, most, monkeypatch):
    monkeypatch.setattr(quantization, "_LARGE_TABLE", 1000)
    table, first, second, bias = normal(50, 64), normal(32, 64), normal(32, 64), normal(32)
    a = Assembly("tied", mode)
    g, words = a.graph, a.constant("table", table)
    x = g.embedding(words, a.input("ids", (3,), "int64"))
    parts = [g.linear(x, a.constant("w", w), a.constant("b", bias)) for w in (first, second)]
    y = g.concat([g.slice(part, 1, 0, 16) for part in parts], 1)
    model = a.model({"y": (y, "float32"), "logits": (g.linear(x, words), "float32")})

    assert layers_of(model) == layers
    specs = [model.network.inputs[name] for name in model.weights]
    assert sum(spec.nbytes for spec in specs) < (2 * table.size + 2 * first.size) * (bits + 1) / 8
    assert model.inputs["ids"].limits == (0, 49)
    found, x = tw.compile(model)(ids=np.array([49, 0, 7])), table[[49, 0, 7]]
    assert error(found["logits"], x @ table.T) < most
    assert error(found["y"], np.hstack([(x @ w.T + bias)[:, :16] for w in (first, second)])) < most


def test_each_image_has_its_own_scale_and_a_short_sum_stays_float():
    weights, images = [normal(16, 3, 1, 1), normal(16, 16, 3, 3)], normal(2, 3, 6, 6)
    images[1] *= 1000

    def built(mode):
        a = Assembly("images", mode)
        g, (first, second) = a.graph, (a.constant("w", w) for w in weights)
        x = g.eltwise("relu", g.conv(a.input("x", images.shape, "float32"), first))
        return a.model({"y": (g.conv(x, second, padding=1), "float32")})

    assert layers_of(built(None)) == ["f32:f32"] * 2
    assert layers_of(model := built("int8")) == ["f32:f32", "u8:s8"]
    x = np.pad(
        np.einsum("nchw,oc->nohw", images, weights[0][..., 0, 0]).clip(0),
        [(0, 0)] * 2 + [(1, 1)] * 2,
    )
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    wanted = np.einsum("nchwij,ocij->nohw", windows, weights[1])
    assert max(map(error, tw.compile(model)(x=images)["y"], wanted)) < 0.02


def test_an_unknown_mode_is_refused():
    with pytest.raises(tw.InputError, match="int8 or int4, not 'fp4'"):
        tw.model("model.onnx", quantize="fp4")


def test_a_first_convolution_with_a_long_sum_is_quantized():
    wei, image = normal(16, 3, 5, 5), normal(1, 3, 9, 9) + 1
    a = Assembly("first", "int8")
    y = a.graph.conv(a.input("x", image.shape, "float32"), a.constant("w", wei), padding=2)
    assert layers_of(model := a.model({"y": (y, "float32")})) == ["u8:s8"]
    padded = np.pad(image, [(0, 0)] * 2 + [(2, 2)] * 2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (2, 3))
    assert (
        error(tw.compile(model)(x=image)["y"], np.einsum("nchwij,ocij->nohw", windows, wei)) < 0.02
    )


def residual_network(mode=None, calibration=None):
    a, own = Assembly("residual", mode, calibration), np.random.default_rng(1)
    g = a.graph

    def conv(x, side=1):
        wei = own.standard_normal((16, 16, side, side), np.float32) / (4 * side)
        return g.conv(x, a.constant("w", wei), padding=side // 2)

    x = g.pool("max", g.eltwise("relu", conv(a.input("x", (1, 16, 8, 8), "float32"), 3)), 2)
    x = g.eltwise("relu", g.binary("add", conv(x), conv(x)))
    return a.model({"y": (g.binary("add", conv(x), x), "float32")})


def test_calibrated_convolutions_hand_each_other_bytes():
    samples = [{"x": normal(1, 16, 8, 8) * size} for size in (0.1, 1, 0.1)]
    model = residual_network("int8", iter(samples))
    calls = [step.problem for step in model.network.steps if not step.constant]
    assert [p.driver for p in calls] == [
        "reorder",
        "conv",
        "pool",
        "conv",
        "conv",
        "conv",
        "reorder",
    ]
    assert [p.dst.type for p in calls[:5]] == ["u8"] * 5
    found, wanted = (tw.compile(each)(**samples[1])["y"] for each in (model, residual_network()))
    assert 1e-4 < error(found, wanted) < 0.03


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "one request or more"),
        ({"x": normal(1, 16, 8, 8)}, "request 0: give a dict of inputs, not a str"),
        ([{"z": normal(1, 16, 8, 8)}], "request 0: unknown input 'z'"),
        ([{"x": normal(1, 16, 8, 8) * np.nan}], "NaN or infinity"),
    ],
)
def test_bad_samples_are_refused(samples, message):
    with pytest.raises(tw.InputError, match=message):
        residual_network("int8", samples)


def test_calibration_needs_quantization():
    with pytest.raises(tw.InputError, match="calibration needs quantize"):
        tw.model("model.onnx", calibration=[])


def long_attention(monkeypatch):
    """Its heads are slices of one tensor, as after a merged projection."""
    monkeypatch.setattr(quantization, "_FEWEST_TOKENS", 40)
    a = Assembly("long", "int8")
    g, x = a.graph, a.input("x", (2, 45, 6, 32), "float32")
    heads = [g.permute(g.slice(x, 2, i, i + 2), (0, 2, 1, 3)) for i in (0, 2, 4)]
    x = normal(2, 45, 6, 32)
    q, k, v = np.split(x.transpose(0, 2, 1, 3), 3, 1)
    weights = np.exp(q @ k.swapaxes(2, 3) / 32**0.5)
    wanted = weights @ v / weights.sum(3, keepdims=True)
    return a.model({"y": (g.attention(*heads), "float32")}), x, wanted


def test_long_attention_gets_its_scores_from_bytes(monkeypatch):
    model, x, wanted = long_attention(monkeypatch)
    drivers = [step.problem.driver for step in model.network.steps]
    assert drivers[:3] == ["dynamic_quantize", "dynamic_quantize", "sdpa"]
    assert 1e-4 < error(tw.compile(model)(x=x)["y"], wanted) < 0.02


def test_a_gpu_widens_those_bytes_for_its_fused_attention(monkeypatch):
    model, x, wanted = long_attention(monkeypatch)
    assert [layer.instructions for layer in tw.explain(model, target="cuda")] == [
        ("attention_mma",)
    ]
    assert error(tw.compile(with_float_scores(model.network))(x=x), wanted) < 0.02
