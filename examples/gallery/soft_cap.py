"""Attention whose logits are capped by a tanh, as in Gemma 2."""

import torch

import tilewright as tw
from tilewright import lang


@lang.operator()
def soft_cap(q, k, v, *, cap=50.0):
    return lang.attention(q, k, v, score=lambda s, b, h, i, j: cap * lang.tanh(s / cap))


def case(shape, dtype, target, device, cap=50.0):
    q, k, v = torch.randn((3, *shape), dtype=dtype, device=device)
    kernel = tw.compile(soft_cap(shape, shape, shape, dtype=dtype, cap=cap), target=target)
    return lambda: kernel(q=q, k=k, v=v), (q, k, v), lambda s, *_: cap * torch.tanh(s / cap), None


def check(target, device):
    ours, (q, k, v), score, _ = case((2, 3, 203, 40), torch.float16, target, device, cap=2.0)
    scores = q.double() @ k.double().mT / 40**0.5
    at = torch.meshgrid(*(torch.arange(n, device=device) for n in scores.shape), indexing="ij")
    wanted = score(scores, *at).softmax(-1) @ v.double()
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
