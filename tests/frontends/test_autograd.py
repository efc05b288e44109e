"""Gradients against PyTorch's in float64, and training against PyTorch's loss."""

from functools import partial

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
functional = torch.nn.functional
causal = partial(
    functional.scaled_dot_product_attention, is_causal=True, scale=0.4, enable_gqa=True
)


def operations(ours):
    if not ours:
        return {"matmul": torch.matmul, "conv": functional.conv2d, "attention": causal}
    attention = partial(tw.pytorch.attention, is_causal=True, scale=0.4)
    return {"matmul": tw.pytorch.matmul, "conv": tw.pytorch.conv, "attention": attention}


def assert_near(ours, exact, tolerance):
    for got, wanted in zip(ours, exact, strict=True):
        assert got.shape == wanted.shape
        assert (got.double() - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "shapes", "options", "type"),
    [
        ("matmul", [(2, 1, 5, 7), (3, 7, 9)], (), "float32"),
        ("matmul", [(2, 20, 40), (40, 24)], (), "bfloat16"),
        ("conv", [(2, 6, 9, 8), (10, 3, 3, 2), (10,)], (2, 1, 1, 2), "float32"),
        ("attention", [(2, 4, 19, 16), (2, 2, 19, 16), (2, 2, 19, 8)], (), "float32"),
    ],
)
def test_gradients(name, shapes, options, type, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device=device).to(getattr(torch, type)) for shape in shapes]

    def run(ours):
        leaves = [(t if ours else t.double()).clone().requires_grad_() for t in tensors]
        result = operations(ours)[name](*leaves, *options)
        return result, *torch.autograd.grad(result.square().sum(), leaves)

    assert_near(run(True), run(False), 1e-6 if type == "float32" else 2**-7)


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_recurrent_gradients(cell):
    """PyTorch's GRU is linear before reset, with the gates r, u, o."""
    torch.manual_seed(0)
    layer = getattr(torch.nn, cell)(5, 12, bias=False).double()
    order, alg = ([0, 1, 2, 3], "VANILLA_LSTM") if cell == "LSTM" else ([1, 0, 2], "LBR_GRU")
    x = torch.randn(4, 3, 5, dtype=torch.float64, requires_grad=True)
    y = layer(x)[0]
    exact = torch.autograd.grad(y.square().sum() / 2, [x, *layer.parameters()])

    def ours(weights):
        return weights.detach().unflatten(0, (-1, 12))[order].permute(2, 0, 1)[None, None].float()

    def call(prop, **given):
        problem = tw.problem(f"rnn --prop={prop} --alg={alg} t4mb3slc5sic12")
        zeros = {name: torch.zeros(spec.shape) for name, spec in problem.inputs.items()}
        return tw.compile(problem)(**zeros | given)

    w, u = map(ours, layer.parameters())
    given = {"src_layer": x.detach().float(), "weights_layer": w, "weights_iter": u}
    out = call("FWD_D", **given)
    saved = {"states": out.states, "workspace": out.workspace, "diff_dst_layer": out.dst_layer}
    diffs = call("BWD_DW", **given, **saved)
    got = out.dst_layer, diffs.diff_src_layer, diffs.diff_weights_layer, diffs.diff_weights_iter
    assert_near(got, [y, exact[0], *map(ours, exact[1:])], 1e-6)


def cnn(ops, x, first, bias, second, head):
    x = ops["conv"](ops["conv"](x, first, bias, 1, 1).tanh(), second, None, 2).tanh()
    return ops["matmul"](x.flatten(1), head)


def transformer(ops, x, qkv, up, head):
    heads = ops["matmul"](x, qkv).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    x = functional.layer_norm(x + ops["attention"](*heads).transpose(1, 2).flatten(2), [16])
    return ops["matmul"](functional.gelu(ops["matmul"](x, up)).mean(1), head)


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (cnn, [(16, 3, 8, 8), (8, 3, 3, 3), (8,), (8, 8, 3, 3), (72, 4)]),
        (transformer, [(16, 6, 16), (16, 48), (16, 32), (32, 4)]),
    ],
)
def test_200_steps_follow_pytorchs_loss(model, shapes):
    def losses(ours):
        torch.manual_seed(0)
        x, labels = torch.randn(shapes[0]), torch.randint(4, shapes[0][:1])
        weights = [(torch.randn(shape) / 5).requires_grad_() for shape in shapes[1:]]
        optimizer, curve = torch.optim.SGD(weights, lr=0.1), []
        for _ in range(200):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(operations(ours), x, *weights), labels)
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        return curve

    ours, theirs = losses(True), losses(False)
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert ours[-1] < ours[0] / 10
