"""`tw.pytorch.attention` with masks and dropout, against PyTorch in float64."""

import pytest

import tilewright as tw
from tilewright.problems.errors import InputError

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention
SETTINGS = [
    ("cpu", "float32", 1e-6),
    pytest.param("cuda", "bfloat16", 2**-7, marks=pytest.mark.gpu),
]


def operands(device, type):
    """As a fused projection leaves them: slices of one tensor, with heads inside positions."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    torch.manual_seed(0)
    fused = torch.randn(2, 24, 8, 24, device=device).to(getattr(torch, type))
    return fused.transpose(1, 2).split([4, 2, 2], 1)


def assert_agree(ours, theirs, tensors, tolerance):
    def run(attention, tensors):
        leaves = [t.detach().requires_grad_() for t in tensors]
        result = attention(*leaves)
        return result, *torch.autograd.grad(result.square().sum(), leaves)

    for got, wanted in zip(
        run(ours, tensors), run(theirs, [t.double() for t in tensors]), strict=True
    ):
        assert (got - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize(("device", "type", "tolerance"), SETTINGS)
def test_a_mask_and_dropout_apply_alike_in_both_directions(device, type, tolerance):
    tensors = q, k, v = operands(device, type)
    mask = (torch.arange(24) < torch.tensor([[24], [7]]))[:, None, None].to(device)

    def ours(*tensors):
        torch.manual_seed(1)
        return tw.pytorch.attention(*tensors, mask, 0.25)

    identity = v.clone().copy_(torch.eye(24))
    kept = ours(q, k, identity) != 0
    assert 0.7 < kept[0].float().mean() < 0.8
    assert not torch.equal(kept, tw.pytorch.attention(q, k, identity, mask, 0.25) != 0)

    def theirs(q, k, v):
        probabilities = sdpa(q, k, identity.double(), mask, enable_gqa=True)
        return probabilities * kept / 0.75 @ v.repeat_interleave(2, 1)

    assert_agree(ours, theirs, tensors, tolerance)


def test_a_mask_that_cannot_be_taken_is_named():
    tensors = operands("cpu", "float32")
    with pytest.raises(InputError, match=r"\[3, 24\] does not broadcast"):
        tw.pytorch.attention(*tensors, torch.zeros(3, 24))
    with pytest.raises(InputError, match="takes no gradient"):
        tw.pytorch.attention(*tensors, torch.zeros(24, 24, requires_grad=True))
