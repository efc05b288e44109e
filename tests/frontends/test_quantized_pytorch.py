"""Layers on integers, spelled out as torchao's tensors do when they are traced."""

import pytest

import tilewright as tw
from support import machine_or_skip

torch = pytest.importorskip("torch")
aten, TARGETS = torch.ops.aten, {"cpu": "host", "cuda": "cuda"}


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


class PackedLinear(torch.nn.Module):
    def __init__(self, columns, device):
        super().__init__()
        torch.manual_seed(0)
        values = torch.randint(16, (columns, 256), dtype=torch.int32, device=device)
        factors = torch.rand(8, columns, 2, device=device).bfloat16()
        scales, offsets = factors.float().repeat_interleave(32, 0).unbind(2)
        self.exact = (values.T - 8) * scales + offsets
        if device == "cpu":
            packed = aten._convert_weight_to_int4pack_for_cpu(values, 1)
        else:
            pairs = (values[:, ::2] << 4 | values[:, 1::2]).to(torch.uint8)
            packed = aten._convert_weight_to_int4pack(pairs, 8)
        self.register_buffer("packed", packed)
        self.register_buffer("factors", factors)

    def forward(self, x):
        product = aten._weight_int4pack_mm_for_cpu if x.is_cpu else aten._weight_int4pack_mm
        return product(x, self.packed, 32, self.factors)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_packed_int4_weights_stay_four_bits_wide(device):
    if device == "cuda":
        machine_or_skip("cuda")
    module, x = PackedLinear(144, device), torch.randn(3, 256, device=device).bfloat16()
    options, exact = {"freeze": True}, x.float() @ module.exact
    report = tw.pytorch.explain(module, x, options=options)
    assert "bf16:s4" in [layer.types for layer in report.layers]
    assert report.share == 1
    with torch.no_grad():
        found = torch.compile(module, backend="tilewright", options=options)(x)
    assert (found - exact).norm() < 2**-7 * exact.norm()
    model = tw.model(torch.export.export(module, (x,)))
    assert "bf16:s4" in [layer.types for layer in tw.explain(model, target=TARGETS[device])]
