"""A cumulative sum along either axis of a matrix."""

import torch

import tilewright as tw
from tilewright import lang


@lang.operator()
def cumsum(x, *, axis=1):
    return lang.scan(lang.shape(x), axis, 0, lambda previous, i, j: previous + x[i, j])


def case(shape, axis, target, device):
    x, kernel = (
        torch.randn(shape, device=device),
        tw.compile(cumsum(shape, axis=axis), target=target),
    )
    return lambda: kernel(x=x), lambda x: torch.cumsum(x, axis), x


def check(target, device):
    for axis in 0, 1:
        ours, theirs, x = case((37, 203), axis, target, device)
        torch.testing.assert_close(ours(), theirs(x), atol=1e-4, rtol=1e-5)


def cases(target, device):
    for shape, axis in ((1024, 4096), 1), ((4096, 1024), 0):
        yield f"{shape} along {axis}", *case(shape, axis, target, device)


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
