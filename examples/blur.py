"""A 3x3 box blur in two passes, the first of which slides down the image in a few rows of cache."""

import timeit

import numpy as np

import tilewright as tw
from tilewright import lang


class Inlined(lang.Schedule):
    """`across` has no stage, so each pixel computes it three times."""

    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        rows, columns = loops.dims
        (strip, y), x = rows.split(strip=64, y=1), columns.whole()
        result = loops.result(strip, y, x)

        p = loops.plan()
        p.parallelize(result, [strip], self.machine.threads)
        p.vectorize(result, x)
        return p


class Sliding(lang.Schedule):
    """Each row of the result needs three rows of `across`, of which only one is new."""

    def plan(self, loops: lang.Loops, c: lang.Config) -> lang.Plan:
        rows, columns = loops.dims
        (strip, y), x = rows.split(strip=64, y=1), columns.whole()
        across = loops.compute("across")
        result = loops.result(strip, y, x)

        p = loops.plan()
        p.compute_at(across, result, y)
        p.store_at(across, result, strip)
        p.parallelize(result, [strip], self.machine.threads)
        p.vectorize(across, across.axes[-1])
        p.vectorize(result, x)
        return p


def blur(image: lang.Tensor) -> lang.Tensor:
    h, w = lang.shape(image)
    across = lang.compute(
        (h, w - 2), lambda y, x: (image[y, x] + image[y, x + 1] + image[y, x + 2]) / 3, "across"
    )
    return lang.compute(
        (h - 2, w - 2), lambda y, x: (across[y, x] + across[y + 1, x] + across[y + 2, x]) / 3
    )


@lang.operator(Inlined)
def inlined_blur(image: lang.Tensor) -> lang.Tensor:
    return blur(image)


@lang.operator(Sliding)
def sliding_blur(image: lang.Tensor) -> lang.Tensor:
    return blur(image)


if __name__ == "__main__":
    image = np.random.default_rng(0).random((1021, 1531), np.float32)
    expected = np.lib.stride_tricks.sliding_window_view(image, (3, 3)).mean((2, 3))
    print(lang.loop_nest(sliding_blur(image.shape)))
    kernels = {form.name: tw.compile(form(image.shape)) for form in (inlined_blur, sliding_blur)}
    dst, times = np.empty_like(expected), {name: [] for name in kernels}
    for _ in range(15):
        for name, kernel in kernels.items():
            np.testing.assert_allclose(kernel(image=image), expected, rtol=1e-5)
            times[name] += [timeit.timeit(lambda k=kernel: k(image=image, dst=dst), number=20) / 20]
    for name, seconds in times.items():
        print(f"{name}: {np.median(seconds) * 1e6:.0f} us")
