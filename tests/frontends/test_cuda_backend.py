"""The back end on a GPU: PyTorch's tf32 settings, and graphs that replay without going stale."""

import pytest

import tilewright as tw
from support import machine_or_skip

torch = pytest.importorskip("torch")
nn = torch.nn


def error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


@pytest.fixture
def on_gpu():
    machine_or_skip("cuda")
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = False, True


def test_a_graph_allows_tf32_only_in_the_layers_named():
    g = tw.Graph(tf32=["conv"])
    x = g.conv(g.input("x", (1, 8, 8, 8)), g.constant("w", (8, 8, 1, 1)))
    network = g.partition(dst=g.matmul(x, g.constant("v", (8, 8))))
    allowed = {p.driver for p in network.kernels if "--attr-fpmath=tf32" in p.text}
    assert allowed == {"conv"}
    with pytest.raises(ValueError, match="pool"):
        tw.Graph(tf32=["pool"])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("layer", ["conv", "matmul"])
def test_tf32_follows_the_settings_of_each_call(on_gpu, layer, mode):
    model = (nn.Conv2d(64, 64, 3) if layer == "conv" else nn.Linear(64, 256)).cuda()
    x = torch.randn(2, 64, 64, 64, device="cuda")
    exact = model.double()(x.double())
    fast = torch.compile(model.float(), backend="tilewright", mode=mode)
    old = torch.backends.cudnn if layer == "conv" else torch.backends.cuda.matmul
    new = torch.backends.cudnn.conv if layer == "conv" else old

    def rounds():
        (found,) = {error(fast(x), exact) > 1e-5 for _ in range(5)}
        return found

    assert rounds() == (layer == "conv")
    for allowed in (True, False):
        old.allow_tf32 = allowed
        assert rounds() == allowed
    for precision in ("tf32", "ieee"):
        new.fp32_precision = precision
        assert rounds() == (precision == "tf32")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_replays_see_new_inputs_and_weights(on_gpu, mode):
    layers = nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.Softplus(), nn.Conv2d(32, 32, 1)
    model = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 16))
    model = model.eval().to("cuda", torch.float16)
    fast, pairs = torch.compile(model, backend="tilewright", mode=mode), []
    x = torch.empty(4, 32, 8, 8, device="cuda", dtype=torch.float16)
    for step in range(24):
        x.normal_()
        model[0].weight.data.neg_()
        model[1].running_var.data.uniform_(0.5, 2)
        if step == 12:
            model[3].weight.data = -model[3].weight.data
        with torch.inference_mode(step % 8 < 4):
            pair = fast(x), model(x)
        assert error(*pair) < 5e-3
        pairs += [pair] * (step % 6 == 0)
        del pair
    assert max(error(*pair) for pair in pairs) < 5e-3  # Later calls left earlier results alone.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = fast(x)
    x.normal_()
    graph.replay()
    assert error(captured, model(x)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_region_between_an_index_and_an_expansion(on_gpu, mode):
    def model(table, rows, token, weight):
        return torch.cat([token.expand(4, 64), table[rows]]) @ weight

    fast = torch.compile(model, backend="tilewright", mode=mode)
    for _ in range(6):
        table, weight = torch.randn(2, 64, 64, device="cuda")
        given = table, torch.randint(64, (8,), device="cuda"), torch.randn_like(table[:1]), weight
        assert error(fast(*given), model(*given)) < 1e-5


@pytest.mark.gpu
def test_a_repeated_call_still_sees_an_overlap(on_gpu):
    kernel = tw.compile("matmul 512x512:512x512", target="cuda")
    src, wei, dst = torch.randn(3, 512, 512, device="cuda")
    exact = src.double() @ wei.double()
    for target in (dst, dst, src):
        assert kernel(src=src, wei=wei, dst=target) is target
        assert error(target, exact) < 1e-5
