"""A mixture of experts' router: the best experts for each token, and a softmax over those."""

import torch

import tilewright as tw
from tilewright import lang


@lang.operator()
def top_k_routing(logits, *, k=8):
    tokens, experts = lang.shape(logits)
    best, chosen = lang.top_k((tokens,), experts, lambda i, e: logits[i, e], k)
    powers = lang.compute((tokens, k), lambda i, r: lang.exp(best[i, r] - best[i, 0]))
    total = lang.reduce((tokens,), k, lambda i, r: powers[i, r])
    weights = lang.compute((tokens, k), lambda i, r: powers[i, r] / total[i])
    return {"weights": weights, "experts": chosen}


def in_pytorch(logits):
    best, chosen = logits.topk(8)
    return best.softmax(-1), chosen


def case(shape, target, device):
    logits, kernel = (
        torch.randn(shape, device=device),
        tw.compile(top_k_routing(shape), target=target),
    )
    return lambda: kernel(logits=logits), in_pytorch, logits


def check(target, device):
    ours, theirs, logits = case((29, 61), target, device)
    torch.testing.assert_close(tuple(ours()), theirs(logits), check_dtype=False)


def cases(target, device):
    for shape in (4096, 256), (4096, 64):
        yield "8 of {1} experts for {0} tokens".format(*shape), *case(shape, target, device)


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
