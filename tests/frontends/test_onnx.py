"""Importing ONNX files, against the `onnx` package's own evaluator."""

import numpy as np
import pytest

import tilewright as tw

onnx = pytest.importorskip("onnx")
RNG = np.random.default_rng(0)


def saved(folder, text, weights=(), opset=17, **options):
    """A model from ONNX's textual syntax, with random weights of these shapes."""
    model = onnx.parser.parse_model(f'<opset_import: ["": {opset}, "my": 1]> model {text}')
    for name, shape in dict(weights).items():
        values = RNG.standard_normal(shape, np.float32) / 2
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def assert_matches(path, compiled, given):
    from onnx.reference import ReferenceEvaluator

    expected = ReferenceEvaluator(onnx.load(path)).run(None, given)
    for ours, theirs in zip(compiled(**given).values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-5, strict=True)


ENCODER = """(int64[batch_size, length] "ids:0", bool[batch_size, length] mask) => (
    float[batch_size, length, 32] "last/state", int64 count)
<int64 one = {1}, int64 zero = {0}, int64[1] front = {0}, int64[2] heads = {2, 16},
 int64[2] middle = {1, 2}, int64[3] joined = {0, 0, -1}, float least = {-3.4e38}, float four = {4},
 int64[1] two = {2}> {
    shape = Shape("ids:0")
    length = Gather(shape, one)
    positions = Range(zero, length, one)
    words = Gather(table, "ids:0")
    places = Gather(places_table, positions)
    sum = Add(words, places)
    x = LayerNormalization(sum, scale)
    outer = Slice(shape, front, two)
    split = Concat<axis = 0>(outer, heads)
    q0 = MatMul(x, wq)
    q1 = Reshape(q0, split)
    q = Transpose<perm = [0, 2, 1, 3]>(q1)
    k0 = MatMul(x, wk)
    k1 = Reshape(k0, split)
    k = Transpose<perm = [0, 2, 3, 1]>(k1)
    scores = MatMul(q, k)
    scaled = Div(scores, four)
    seen = Unsqueeze(mask, middle)
    masked = Where(seen, scaled, least)
    weights = Softmax(masked)
    mixed = MatMul(weights, q)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    "last/state" = Reshape(back, joined)
    count = Size(mask)
}"""
WEIGHTS = {"table": (50, 32), "places_table": (6, 32), "scale": 32, "wq": (32, 32), "wk": (32, 32)}
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}


def test_an_encoder_runs_at_any_size_and_refuses_wrong_inputs(tmp_path):
    path = saved(tmp_path, ENCODER, WEIGHTS, **EXTERNAL)
    model = tw.model(path, sizes={"batch": 2, "length": (1, 6)})
    drivers = sorted(kernel.driver for kernel in model.network.kernels)
    assert [name for name in drivers if name != "pointwise"] == ["lnorm", "matmul", "sdpa"]
    assert not model.weights["table"].flags.writeable  # It is a map of the file.
    compiled = tw.compile(model)
    for length in (1, 6, 3):
        given = {"ids:0": RNG.integers(50, size=(2, length)), "mask": RNG.random((2, length)) < 0.7}
        assert_matches(path, compiled, given)
    for change, cause in (
        ({"ids:0": given["ids:0"] * 0 + 50}, "ids:0 holds 50.*0 to 49"),
        ({"ids:0": given["ids:0"] * 0 - 1}, "ids:0 holds -1"),
        ({"ids:0": given["ids:0"].astype("i4")}, "type int32; expected int64"),
        ({"ids:0": given["ids:0"][:, :2]}, "mask|length"),
        ({"ids": 1}, "unknown input 'ids'.*'ids:0', 'mask'"),
    ):
        with pytest.raises(tw.InputError, match=cause):
            compiled(**given | change)


def test_a_vision_model(tmp_path):
    text = """(float[1, 3, 9, 9] x) => (float[1, 4] y, float[1, 8, 6, 6] large, int64[1] label)
    <float low = {0}, float high = {6}, float[4] twice = {1, 1, 2, 2}> {
        a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)
        b = Clip(a, low, high)
        c = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(b)
        large = Resize<mode = "linear">(c, , twice)
        d = GlobalAveragePool(large)
        e = Flatten(d)
        y = Gemm<transB = 1, alpha = 0.5>(e, fc, bias)
        label = ArgMax<axis = 1, keepdims = 0>(y)
    }"""
    path = saved(tmp_path, text, {"w": (8, 3, 2, 2), "fc": (4, 8), "bias": 4})
    given = {"x": RNG.standard_normal((1, 3, 9, 9), np.float32)}
    assert_matches(path, tw.compile(tw.model(path)), given)


def test_transposed_convolutions(tmp_path):
    torch = pytest.importorskip("torch")
    text = """(float[2, 4, 5, width] x) => (float[2, 6, 10, more] y) {
        a = ConvTranspose<strides = [2, 3], pads = [1, 0, 1, 0], output_padding = [1, 0],
                          dilations = [1, 2], group = 2>(x, w, b)
        y = Relu(a)
    }"""
    model = tw.model(saved(tmp_path, text, {"w": (4, 3, 3, 2), "b": 6}), {"width": 4})
    assert [kernel.driver for kernel in model.network.kernels] == ["deconv", "reorder"]
    x, (w, b) = torch.randn(2, 4, 5, 4), (torch.tensor(model.weights[name]) for name in "wb")
    wanted = torch.conv_transpose2d(x, w, b, (2, 3), (1, 0), (1, 0), 2, (1, 2)).relu()
    np.testing.assert_allclose(tw.compile(model)(x=x.numpy())["y"], wanted, atol=1e-5)
    layer = torch.nn.ConvTranspose1d(4, 5, 4, 2, 1)
    compiled = tw.compile(tw.model(torch.export.export(layer, (rows := x[:, :, 0].clone(),))))
    np.testing.assert_allclose(compiled(input=rows)["output"], layer(rows).detach(), atol=1e-5)


def test_all_that_is_lacking_is_named_at_once(tmp_path):
    text = """(float[4] x, int64[1] shape) => (float[4] y, float[4] z) {
        [first] a = Atan(x)
        [second] b = my.Own(a)
        [fine] y = Relu(b)
        [third] z = Reshape(x, shape)
    }"""
    causes = r"(?s)Atan: at 'first'.*my.Own: at 'second'.*Reshape, as .* not data: at 'third'"
    with pytest.raises(tw.UnsupportedError, match=causes):
        tw.model(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"batch": (1, 2)}, r"no range is given for 'length' \(ids:0.1\)"),
        ({"batch": 1, "time": 2}, "'time' is none of .*'batch_size'"),
        ({"batch": 1, "length": "long"}, "give a range"),
        ({"batch": 1, "length": (1, 7)}, "indices from 0 to 6 can leave"),
    ],
)
def test_wrong_sizes_are_refused(tmp_path, sizes, cause):
    with pytest.raises(tw.InputError, match=cause):
        tw.model(saved(tmp_path, ENCODER, WEIGHTS), sizes=sizes)


def test_damaged_and_missing_files_are_refused(tmp_path):
    path, data = saved(tmp_path, ENCODER, WEIGHTS, **EXTERNAL), tmp_path / "weights.bin"

    def assert_refused(cause):
        with pytest.raises(tw.InputError, match=cause):
            tw.model(path, sizes={"batch": 1, "length": 2})

    data.write_bytes(data.read_bytes()[:-1])
    assert_refused("weights.bin is cut short")
    data.unlink()
    assert_refused("weights.bin is missing")
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"weights.bin", b"../ghts.bin"))
    assert_refused("must lie in the model's folder")
    for length in (0, 1, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert_refused("model.onnx: it is cut short")
