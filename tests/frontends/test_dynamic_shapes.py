"""The back end under Dynamo's symbolic sizes: one build and one packed copy serve every shape."""

import math

import pytest

import tilewright as tw
from support import machine_or_skip

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

from torch.fx.experimental import _config as shape_config  # noqa: E402

from tilewright.frontends.pytorch import runner  # noqa: E402
from tilewright.frontends.pytorch.calls import HostKernel  # noqa: E402


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def work(monkeypatch):
    """The graphs that are built, and the weights that are packed."""
    built, packed, compile, pack = [], [], runner.compile, HostKernel.pack
    monkeypatch.setattr(runner, "compile", lambda p, *a: built.append(p) or compile(p, *a))
    monkeypatch.setattr(HostKernel, "pack", lambda *a: packed.append(a[1]) or pack(*a))
    return built, packed


def compiled(model, dynamic=True):
    options = {"db": None, "threads": 1, "freeze": True}
    return torch.compile(model, backend="tilewright", dynamic=dynamic, options=options)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.layer(x)


class Decoder(nn.Module):
    """Attention over a cache whose keys and values Dynamo does not know to be equally long."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x, keys, values):
        q, k, v = (t.unsqueeze(1) for t in self.qkv(x).split(16, -1))
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return functional.scaled_dot_product_attention(q, keys, values), keys, values


def test_all_traces_share_kernels_and_packed_weights(work):
    model, (built, packed) = Residual(), work
    fast = compiled(model)
    for shape in ((3, 3), (3, 5), (1, 7), (1, 1), (2, 300), (1, 2), (9, 9)):
        x = torch.randn(*shape, 16)
        torch.testing.assert_close(fast(x), model(x))
    assert len(built) == 4  # Equal sizes, any sizes, a batch of one, and one row.
    assert len({problem for network in built for problem in network.kernels}) == 1
    assert len(packed) == 1


@shape_config.patch(use_duck_shape=False)
def test_a_growing_cache_is_built_once(work):
    model, (built, _) = Decoder(), work
    fast, cache = compiled(model), [torch.randn(1, 1, 3, 16) for _ in range(2)]
    for _ in range(40):
        x = torch.randn(1, 1, 16)
        results = fast(x, *cache)
        torch.testing.assert_close(results, model(x, *cache))
        cache = results[1:]
    assert len(built) == 1
    assert {"matmul", "sdpa"} <= {problem.driver for problem in built[0].kernels}


def test_sizes_that_no_range_holds_are_built_and_reported(work, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_VERBOSE", "1")
    model, (built, packed) = Residual(), work
    fast = compiled(model)
    for rows in (5, 65536, 65537, 70000, 6):
        x = torch.randn(rows, 16)
        torch.testing.assert_close(fast(x), model(x))
    news = [line for line in capsys.readouterr().err.splitlines() if "builds" in line]
    assert len(built) == len(news) == 2
    assert news[0].endswith("1:65536: its first call")
    assert news[1].endswith("sizes of [65537] fit none of its ranges")
    assert len(packed) == 1


def test_inputs_may_have_gaps_or_repeats():
    model = Residual()
    fast = compiled(model)
    for x in (
        torch.randn(5, 32)[:, ::2],
        torch.randn(7, 32)[:, ::2],
        torch.randn(1, 16).expand(7, 16),
    ):
        torch.testing.assert_close(fast(x), model(x))


def test_what_cannot_take_sizes_stays_with_pytorch(work):
    layer, (built, _) = Residual(), work

    def model(x):
        return layer(x) / x.shape[0]

    fast = compiled(model)
    for rows in (3, 5, 8):
        x = torch.randn(rows, 16)
        torch.testing.assert_close(fast(x), model(x))
    assert len(built) == 1


def test_explain_names_the_symbolic_sizes():
    model, x = Residual(), torch.randn(3, 5, 16)
    report = tw.pytorch.explain(model, x, dynamic=True)
    assert list(report.sizes.values()) == [(1, 65536)] * 2
    assert "size()[1] is symbolic, from 1 to 65536" in str(report)
    assert report.operations == 2 * 15 * 16 * 16
    assert not tw.pytorch.explain(model, x).sizes


def test_a_models_floats_stay_constants_and_its_arguments_do_not():
    class Model(Residual):
        cubic = 0.044715

        def forward(self, x, gain):
            x = self.layer(x)
            inner = math.sqrt(2 / math.pi) * (x + self.cubic * torch.pow(x, 3.0))
            return 0.5 * x * (1.0 + torch.tanh(inner)) * gain

    model, x = Model(), torch.randn(5, 16)
    (problem,) = tw.pytorch.explain(model, x, 1.5, dynamic=True).workload
    assert "gelu_tanh" in problem.text
    assert "1.5" not in problem.text
    fast = compiled(model)
    torch.testing.assert_close(fast(x, 1.5), model(x, 1.5))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(fast(x, 2.5), model(x, 2.5))


@pytest.mark.gpu
@pytest.mark.parametrize("freeze", [False, True])
def test_sizes_on_a_gpu(work, freeze):
    machine_or_skip("cuda")
    model, (built, _) = nn.Sequential(Residual(), nn.LayerNorm(16)).cuda().half(), work
    fast = torch.compile(model, backend="tilewright", dynamic=True, options={"freeze": freeze})
    for shape in ((3, 5), (2, 300), (3, 5), (9, 9), (3, 5), (3, 5), (3, 5)):
        x = torch.randn(*shape, 16, device="cuda", dtype=torch.half)
        torch.testing.assert_close(fast(x), model(x), atol=1e-2, rtol=1e-2)
    assert [len(network.ranges) for network in built] == [2]


def test_a_layer_reads_a_slice_of_rows_in_place(work):
    model, (_, packed) = Residual(), work
    fast = compiled(lambda x: model.layer(x[:, 0]))
    for shape in ((3, 5), (4, 2), (1, 6)):
        x = torch.randn(*shape, 16)
        torch.testing.assert_close(fast(x), model.layer(x[:, 0]))
    assert len(packed) == 1
