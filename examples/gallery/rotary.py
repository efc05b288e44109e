"""An interleaved rotary embedding, as GPT-J's, for any number of tokens."""

import torch

import tilewright as tw
from tilewright import lang


@lang.operator()
def rotary_embedding(x, cos, sin):
    def rotated(t, head, j):
        other = lang.where(j % 2 == 0, -x[t, head, j + 1], x[t, head, j - 1])
        return x[t, head, j] * cos[t, j // 2] + other * sin[t, j // 2]

    return lang.compute(lang.shape(x), rotated)


def in_pytorch(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None], sin[:, None]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def case(tokens, heads, width, target, device):
    x = torch.randn(tokens, heads, width, device=device)
    angles = torch.randn(tokens, width // 2, device=device)
    cos, sin, n = angles.cos(), angles.sin(), tw.Size("tokens", 1, 4096)
    problem = rotary_embedding((n, heads, width), (n, width // 2), (n, width // 2))
    kernel = tw.compile(problem, target=target)
    return lambda: kernel(x=x, cos=cos, sin=sin), in_pytorch, x, cos, sin


def check(target, device):
    ours, theirs, *tensors = case(13, 3, 42, target, device)
    torch.testing.assert_close(ours(), theirs(*tensors))


def cases(target, device):
    yield "1024 tokens of 32 heads of 128", *case(1024, 32, 128, target, device)


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
