"""A read that `where` rules out in every lane is not made, even if all lanes share its index."""

import pytest

from support import assert_right
from tilewright import lang

pytestmark = pytest.mark.usefixtures("own_drivers")

N = 32
TERMS = {
    "next": lambda x, y, i, j: lang.where(j > i, x[i + 1], 0.0),
    "otherwise": lambda x, y, i, j: lang.where((j <= i) | (j < 0), 0.0, x[i + 1]),
    "looked_up": lambda x, y, i, j: lang.where(j > i, x[(y[i + 1] % 2 + j) % N], 0.0),
    "row_looked_up": lambda x, y, i, j: lang.where(j > i, x[y[i + 1] % 2 + j // 2], 0.0),
}


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize("term", TERMS)
def test_it_stays_inside_the_buffer(term, reduced):
    @lang.operator()
    def upper(x, y):
        def value(i, j):
            return TERMS[term](x, y, i, j)

        return lang.reduce((N,), N, value) if reduced else lang.compute((N, N), value)

    assert_right(upper((N,), (N,), dtype=("f32", "s32")))
