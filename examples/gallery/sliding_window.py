"""Attention in which a query sees only the last few keys, as in Mistral."""

import torch

import tilewright as tw
from tilewright import lang


@lang.operator()
def sliding_window(q, k, v, *, window=4096):
    return lang.attention(q, k, v, mask=lambda b, h, i, j: (j <= i) & (i - j < window))


def case(shape, dtype, target, device, window):
    q, k, v = torch.randn((3, *shape), dtype=dtype, device=device)
    problem = sliding_window(shape, shape, shape, dtype=dtype, window=window)
    kernel = tw.compile(problem, target=target)
    return (
        lambda: kernel(q=q, k=k, v=v),
        (q, k, v),
        None,
        lambda b, h, i, j: (j <= i) & (i - j < window),
    )


def check(target, device):
    ours, (q, k, v), _, mask = case((2, 3, 203, 40), torch.float16, target, device, 50)
    scores = q.double() @ k.double().mT / 40**0.5
    at = torch.meshgrid(*(torch.arange(n, device=device) for n in scores.shape), indexing="ij")
    wanted = torch.where(mask(*at), scores, -torch.inf).softmax(-1) @ v.double()
    torch.testing.assert_close(ours().double(), wanted, atol=4e-3, rtol=0)


def cases(target, device):
    import timing

    on_gpu = device == "cuda"
    shape, dtype = (
        ((2, 16, 8192, 128), torch.bfloat16) if on_gpu else ((1, 2, 4096, 128), torch.float32)
    )
    for window in (4096, 1024) if on_gpu else (1024,):
        given = case(shape, dtype, target, device, window)
        yield timing.attention(f"{shape}, window {window}", *given)


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
