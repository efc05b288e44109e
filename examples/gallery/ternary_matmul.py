"""A product by ternary weights, as BitNet has: -1, 0 or 1 in 2 bits, and a scale a column."""

from functools import partial

import torch

import tilewright as tw
from tilewright import lang


@lang.operator("contraction", constants=["codes", "scales"])
def ternary_matmul(x, codes, scales):
    """Each byte of `codes` has four weights, the first in its lowest bits."""
    (m, d), (n, _) = lang.shape(x), lang.shape(codes)

    def weight(j, k):
        return lang.real((codes[j, k // 4] >> k % 4 * 2 & 3) - 1) * scales[j]

    return lang.reduce((m, n), d, lambda i, j, k: x[i, k] * weight(j, k))


def case(m, n, k, target, device):
    fields = torch.randint(3, (n, -(-k // 4), 4), device=device)
    codes = (fields << torch.arange(0, 8, 2, device=device)).sum(-1).byte()
    weights = {"codes": codes, "scales": torch.rand(n, device=device)}
    problem = ternary_matmul((m, k), codes.shape, (n,), dtype=("f32", "u8", "f32"))
    layer = tw.compile(problem, target=target).bind(**weights)
    return layer, torch.randn(m, k, device=device), weights


def check(target, device):
    layer, x, weights = case(3, 37, 203, target, device)
    fields = torch.stack([weights["codes"] >> shift & 3 for shift in range(0, 8, 2)], -1)
    decoded = (fields.flatten(1)[:, :203] - 1.0) * weights["scales"][:, None]
    torch.testing.assert_close(layer(x=x), x @ decoded.T, atol=1e-4, rtol=1e-5)


if __name__ == "__main__":
    import nf4_matmul
    import timing

    timing.main(check, partial(nf4_matmul.cases, case=case))
