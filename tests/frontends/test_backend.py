"""`torch.compile(backend="tilewright")` against eager PyTorch."""

from importlib import import_module

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def compiled(model):
    return torch.compile(model, backend="tilewright", options={"db": None})


def runner():
    return import_module("tilewright.frontends.pytorch.runner")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        heads = (
            t.unflatten(-1, (2, 16)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return x + functional.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


def cnn():
    norm = nn.BatchNorm2d(16)
    norm.running_mean.normal_()
    layers = nn.Conv2d(3, 16, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Conv2d(16, 16, 3, groups=16), nn.Flatten(), nn.Linear(144, 5))


@pytest.mark.parametrize(("make", "shape"), [(Block, (2, 9, 32)), (cnn, (2, 3, 10, 10))])
def test_models_match_and_run_in_our_kernels(make, shape):
    model, x = make().eval(), torch.randn(shape)
    torch.testing.assert_close(compiled(model)(x), model(x), atol=2e-5, rtol=1e-4)
    assert tw.pytorch.explain(model, x).share == 1


def test_no_result_is_stale():
    model = nn.Sequential(nn.Linear(8, 24), nn.ReLU()).eval()
    fast = compiled(model)
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[0].weight.data.add_(1),
        lambda: model.load_state_dict({k: -v for k, v in model.state_dict().items()}),
        lambda: setattr(model[0], "bias", nn.Parameter(torch.randn(24))),
    ]
    for change in changes:
        change()
        for x in (
            torch.randn(4, 8),
            torch.randn(7, 8),
            torch.randn(8, 5).T,
            torch.randn(4, 16)[:, ::2],
        ):
            torch.testing.assert_close(fast(x), model(x))


def test_what_is_left_to_pytorch_is_reported(tmp_path):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)

    def model(x):
        return layer(x).cumsum(0)

    torch.testing.assert_close(compiled(model)(x), model(x))
    report = tw.pytorch.explain(model, x)
    assert "cumsum" in str(report)
    report.save(tmp_path / "model.txt")
    assert "4x8:8x8" in (tmp_path / "model.txt").read_text()


def test_modes(monkeypatch, tmp_path):
    tuned = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        import_module("tilewright.tuner.tune"), "tune", lambda *_, time, **__: tuned.append(time)
    )
    monkeypatch.setattr(runner(), "compile", lambda problem, *_: tw.compile(problem))
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    for mode, seconds in (("reduce-overhead", []), ("max-autotune", [10])):
        fast = torch.compile(model, backend="tilewright", mode=mode)
        torch.testing.assert_close(fast(x), model(x))
        assert tuned == seconds
    with pytest.raises(Exception, match="tilewright has no mode 'fastest'; use default"):
        torch.compile(model, backend="tilewright", mode="fastest")(x)


def test_explain_leaves_dynamo_as_it_was():
    layer, traces = nn.Linear(8, 8), []

    def model(x):
        return layer(x)

    def recording(module, examples):
        traces.append(examples)
        return module.forward

    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=2):
        for rows in (2, 3, 4):
            assert tw.pytorch.explain(model, torch.ones(rows, 8)).workload
        torch.compile(model, backend=recording)(torch.ones(5, 8))
        assert tw.pytorch.explain(model, torch.ones(6, 8)).workload
        torch.compile(model, backend=recording)(torch.ones(5, 8))
    assert len(traces) == 1
    assert not any(isinstance(example, torch.SymInt) for example in traces[0])


@pytest.mark.parametrize("stage", ["graph", "schedule"])
def test_a_refusal_leaves_the_region_to_pytorch(stage, monkeypatch, capsys):
    def refuse(*_):
        raise tw.UnsupportedError("it is too odd")

    if stage == "graph":
        monkeypatch.setattr(runner().Region, "problem", refuse)
    else:
        monkeypatch.setattr(runner(), "compile", refuse)
    monkeypatch.setenv("TILEWRIGHT_VERBOSE", "1")
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    torch.testing.assert_close(compiled(model)(x), model(x))
    assert "aten.addmm.default to PyTorch: it is too odd" in capsys.readouterr().err
    monkeypatch.setattr(runner().BackendOptions, "check", refuse)
    report = tw.pytorch.explain(model, x)
    assert report.share == 0
    assert report.left == {("aten.addmm.default", "it is too odd"): 1}


def test_a_mistake_in_the_options_is_no_refusal():
    fast = torch.compile(nn.Linear(8, 8), backend="tilewright", options={"target": "avx9"})
    with pytest.raises(tw.InputError, match="unknown target"):
        fast(torch.ones(4, 8))


def test_explain_spends_no_recompiles_where_dynamo_cannot_isolate_them(monkeypatch):
    monkeypatch.setattr("tilewright.frontends.pytorch.isolation._CAN_ISOLATE", False)

    def scores(x):
        return (x @ x.T).softmax(1)

    assert all(tw.pytorch.explain(scores, torch.ones(n, 8)).workload for n in range(2, 13))
    assert not torch._C._dynamo.eval_frame._debug_get_cache_entry_list(scores.__code__)
