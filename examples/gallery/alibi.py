"""Causal attention with ALiBi: a bias that grows with distance, at a slope for each head."""

import torch

import tilewright as tw
from tilewright import lang


@lang.operator()
def alibi(q, k, v, slopes):
    return lang.attention(
        q,
        k,
        v,
        score=lambda s, b, h, i, j: s + slopes[h] * (j - i),
        mask=lambda b, h, i, j: j <= i,
    )


def case(shape, dtype, target, device):
    q, k, v = torch.randn((3, *shape), dtype=dtype, device=device)
    slopes = 2 ** (-8 * torch.arange(1, shape[1] + 1, device=device) / shape[1])
    problem = alibi(shape, shape, shape, slopes.shape, dtype=[dtype] * 3 + ["f32"])
    kernel = tw.compile(problem, target=target)
    modifiers = lambda s, b, h, i, j: s + slopes[h] * (j - i), lambda b, h, i, j: j <= i
    return lambda: kernel(q=q, k=k, v=v, slopes=slopes), (q, k, v), *modifiers


def check(target, device):
    ours, (q, k, v), score, mask = case((2, 3, 203, 40), torch.float16, target, device)
    scores = q.double() @ k.double().mT / 40**0.5
    at = torch.meshgrid(*(torch.arange(n, device=device) for n in scores.shape), indexing="ij")
    wanted = torch.where(mask(*at), score(scores, *at), -torch.inf).softmax(-1) @ v.double()
    torch.testing.assert_close(ours().double(), wanted, atol=4e-3, rtol=0)


def cases(target, device):
    import timing

    on_gpu = device == "cuda"
    shape, dtype = (
        ((2, 16, 8192, 128), torch.bfloat16) if on_gpu else ((1, 2, 4096, 128), torch.float32)
    )
    yield timing.attention(f"{shape}", *case(shape, dtype, target, device))


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
