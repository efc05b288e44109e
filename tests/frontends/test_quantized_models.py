import numpy as np
import pytest

import tilewright as tw
from tilewright.frontends.model import quantization
from tilewright.frontends.model.assembly import Assembly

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


def test_each_image_has_its_own_scale_and_a_first_convolution_stays_float():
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
