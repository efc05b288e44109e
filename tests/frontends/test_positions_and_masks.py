"""The back end takes what lies between a decoder's layers, and still reports a wrong token."""

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
F = torch.nn.functional
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def layer(ids, seen, table, w):
    x = F.embedding(ids, table)
    places = torch.arange(ids.shape[1], device=ids.device)
    angles = places[:, None] * 0.3
    q = x @ w
    q = q * angles.cos() + torch.cat([-q[..., 8:], q[..., :8]], -1) * angles.sin()
    mask = (places[:, None] >= places) & (seen[:, None] | (places == 0))
    return (q @ x.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ x, mask


@torch.no_grad()
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_an_embedding_a_mask_and_rotary_embedding(device):
    torch.manual_seed(0)
    torch._dynamo.reset()
    given = torch.randint(9, (2, 5)), torch.rand(2, 5) < 0.6, torch.randn(9, 16), torch.eye(16) / 4
    ids, *others = (x.to(device) for x in given)
    compiled = torch.compile(layer, backend="tilewright", dynamic=False, options={"db": None})
    for _ in range(2):
        torch.testing.assert_close(compiled(ids, *others), layer(ids, *others))
    if device == "cpu":
        assert not tw.pytorch.explain(layer, ids, *others).left
        with pytest.raises(IndexError):
            compiled(ids + 9, *others)
