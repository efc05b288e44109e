"""Layers on integers, spelled out as torchao's tensors do when they are traced."""

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")


class Linear(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.form = form
        self.register_buffer("values", torch.randint(-8, 8, (24, 64), dtype=torch.int8))
        self.register_buffer("zeros", torch.randint(-2, 2, (24, 2, 1), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(24, 2, 1))

    def forward(self, x):
        if self.form == "weights only":
            return x @ self.values.t().float() * self.scales[:, 0, 0]
        if self.form == "activations too":
            return torch._int_mm((x * 9).to(torch.int8), self.values.t()).float() / 9
        groups = (self.values.view(24, 2, 32).float() - self.zeros.float()) * self.scales
        weights = groups.view(24, 64)
        return x @ (weights if self.form == "groups" else weights.tanh()).t()


@pytest.mark.parametrize(
    ("form", "types"),
    [("weights only", "f32:s8"), ("groups", "f32:s8"), ("activations too", "s8:s8")],
)
def test_the_kernel_reads_the_integers(form, types):
    module, x = Linear(form), torch.randn(3, 64)
    report = tw.pytorch.explain(module, x, options={"freeze": True})
    assert ([layer.types for layer in report.layers], report.share) == ([types], 1)
    model = tw.model(torch.export.export(module, (x,)))
    assert [layer.types for layer in tw.explain(model)] == [types]
    found = torch.as_tensor(tw.compile(model)(x=x)["output"])
    torch.testing.assert_close(found, module(x), atol=1e-4, rtol=1e-5)


def test_widened_weights_do_not_count_as_ours():
    report = tw.pytorch.explain(Linear("another"), torch.randn(3, 64))
    assert report.share == 0
    assert "widened to floats" in str(report)
    assert "matmul f32:f32 3x64:64x24 runs on fma" in str(report)
