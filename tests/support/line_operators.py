"""Operators that take the schedule for lines. Importing this makes them drivers."""

from tilewright import lang


@lang.operator()
def decayed(src):
    """Two scans in one sweep, the last element of one, and a fold."""
    m, n = lang.shape(src)
    sums = lang.scan((m, n), 1, 0, lambda p, i, j: p + src[i, j])
    means = lang.scan((m, n), 1, 0, lambda p, i, j: p * 0.5 + sums[i, j])
    return {
        "means": means,
        "last": lang.compute((m,), lambda i: sums[i, n - 1]),
        "peak": lang.argmax((m,), n, lambda i, j: src[i, j]),
    }


@lang.operator()
def looked_up(src, ids):
    (_, width), (bags, length) = lang.shape(src), lang.shape(ids)
    return lang.reduce((bags, width), length, lambda b, j, k: lang.take(src, ids[b, k], j))
