"""A product by NF4 weights: 4-bit codes into a table of 16, with a scale for each 64.

The codes stay at 4 bits when they are packed, and one permutation looks up a vector of them.
"""

from functools import partial

import torch

import tilewright as tw
from tilewright import lang

GROUP = 64


@lang.operator("contraction", constants=["codes", "scales", "table"])
def nf4_matmul(x, codes, scales, table):
    """Each byte of `codes` has two weights, the first in its high half."""
    (m, d), (n, _) = lang.shape(x), lang.shape(codes)

    def weight(j, k):
        code = codes[j, k // 2] >> (1 - k % 2) * 4 & 15
        return lang.take(table, code) * scales[j, k // GROUP]

    return lang.reduce((m, n), d, lambda i, j, k: x[i, k] * weight(j, k))


def case(m, n, k, target, device):
    """The table has quantiles of a normal distribution: 7 below zero, and 8 above."""
    below, above = (torch.linspace(0.5, 0.9677083, count) for count in (8, 9))
    table = torch.special.ndtri(torch.cat([1 - below[1:].flip(0), above])).to(device)
    weights = {
        "codes": torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device),
        "scales": torch.rand(n, -(-k // GROUP), device=device),
        "table": table / table.max(),
    }
    tensors = {"x": torch.randn(m, k, device=device), **weights}
    types = [x.dtype for x in tensors.values()]
    problem = nf4_matmul(*(x.shape for x in tensors.values()), dtype=types)
    return tw.compile(problem, target=target).bind(**weights), tensors["x"], weights


def check(target, device):
    layer, x, weights = case(3, 37, 202, target, device)
    codes, scales, table = weights.values()
    codes = torch.stack([codes >> 4, codes & 15], -1).flatten(1).long()
    decoded = table[codes] * scales.repeat_interleave(GROUP, 1)[:, :202]
    torch.testing.assert_close(layer(x=x), x @ decoded.T, atol=1e-4, rtol=1e-5)


def built_in_int4(x, n, target):
    """The peer: the same product by s4 weights, with the same groups."""
    m, k = x.shape
    options = f"--attr-fpmath=strict:true --attr-scales=wei:per_ocic:f32:{GROUP}x1"
    kernel = tw.compile(f"matmul --dt=f32:s4:f32 {options} {m}x{k}:{k}x{n}", target=target)
    codes = torch.randint(256, (k * n // 2,), dtype=torch.uint8, device=x.device)
    layer = kernel.bind(wei=codes, wei_scales=torch.rand(k // GROUP, n, device=x.device))
    return {"built-in int4": partial(layer, src=x)}


def cases(target, device, case=case):
    for rows in 1, 4, 16:
        layer, x, weights = case(rows, 4096, 4096, target, device)
        size = layer.packed_bytes / sum(each.nbytes for each in weights.values())
        label = f"{rows} x 4096 x 4096, packed in {size:.2f}x its bytes"
        yield label, partial(layer, x=x), built_in_int4(x, 4096, target)


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
