"""Causal attention over documents that are packed end to end. A token sees only its own."""

import torch

import tilewright as tw
from tilewright import lang


@lang.operator()
def document_mask(q, k, v, ids):
    return lang.attention(q, k, v, mask=lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i))


def case(shape, dtype, target, device, documents):
    q, k, v = torch.randn((3, *shape), dtype=dtype, device=device)
    batch, _, tokens, _ = shape
    starts = torch.randint(tokens, (batch, 1, documents - 1), generator=torch.manual_seed(0))
    ids = (torch.arange(tokens)[:, None] >= starts).sum(2).int().to(device)
    problem = document_mask(shape, shape, shape, ids.shape, dtype=[dtype] * 3 + ["s32"])
    kernel = tw.compile(problem, target=target)
    return (
        lambda: kernel(q=q, k=k, v=v, ids=ids),
        (q, k, v),
        None,
        lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i),
    )


def check(target, device):
    ours, (q, k, v), _, mask = case((2, 3, 203, 40), torch.float16, target, device, 4)
    scores = q.double() @ k.double().mT / 40**0.5
    at = torch.meshgrid(*(torch.arange(n, device=device) for n in scores.shape), indexing="ij")
    wanted = torch.where(mask(*at), scores, -torch.inf).softmax(-1) @ v.double()
    torch.testing.assert_close(ours().double(), wanted, atol=4e-3, rtol=0)


def cases(target, device):
    import timing

    on_gpu = device == "cuda"
    shape, dtype = (
        ((2, 16, 16384, 128), torch.bfloat16) if on_gpu else ((1, 2, 4096, 128), torch.float32)
    )
    yield timing.attention(f"{shape}, 4 documents", *case(shape, dtype, target, device, 4))


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
