"""The squared distance from each row of x to each row of y, as one product and its epilogue.

It takes the schedules of the built-in matmul, beside which it is timed: on Hopper, `wgmma` in bf16.
"""

from functools import partial

import torch

import tilewright as tw
from tilewright import lang


def expanded(x, y):
    return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T


@lang.operator("contraction", constants=["y"], reference=expanded)
def squared_distance(x, y):
    (m, d), (n, _) = lang.shape(x), lang.shape(y)
    dots = lang.reduce((m, n), d, lambda i, j, k: x[i, k] * y[j, k])
    xx = lang.reduce((m,), d, lambda i, k: x[i, k] * x[i, k])
    yy = lang.reduce((n,), d, lambda j, k: y[j, k] * y[j, k])
    return lang.compute((m, n), lambda i, j: xx[i] + yy[j] - 2 * dots[i, j])


def case(m, n, k, target, device):
    type = torch.bfloat16 if device == "cuda" else torch.float32
    x, y = (torch.randn(rows, k, dtype=type, device=device) for rows in (m, n))
    kernel = tw.compile(squared_distance(x.shape, y.shape, dtype=type), target=target)
    return partial(kernel.bind(y=y), x=x), x, y


def check(target, device):
    ours, x, y = case(51, 100, 25, target, device)
    torch.testing.assert_close(ours(), torch.cdist(x.double(), y.double()).square().to(x.dtype))


def cases(target, device):
    shapes = [(4096, 4096, 4096), (4096, 4096, 768)] if device == "cuda" else [(512, 1024, 256)]
    for m, n, k in shapes:
        ours, x, y = case(m, n, k, target, device)
        text = f"matmul --dt={'bf16' if device == 'cuda' else 'f32'} --wtag=ba {m}x{k}:{k}x{n}"
        matmul = partial(tw.compile(text, target=target).bind(wei=y.T), src=x)
        yield f"{m} x {n} x {k}", ours, expanded, x, y
        yield f"{m} x {n} x {k}", ours, {"built-in matmul": matmul}


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
