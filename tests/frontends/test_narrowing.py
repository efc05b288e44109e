"""Computing only the token that is read."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontends.graph.narrowing import narrowed

BATCH, LENGTH = tw.Size("b", 1, 3), tw.Size("n", 1, 9)


def block(g, x):
    """Its product has the batch and the tokens as one dimension."""
    rows = g.matmul(g.reshape(g.layer_norm(x), (-1, 8)), g.constant("w", (8, 8)))
    y = g.binary("add", g.reshape(g.eltwise("relu", rows), x.shape), x)
    return g.binary("add", g.eltwise("sin", y), g.constant("places", (1, 5, 8)))


def rows_of(network):
    return [p.src.shape[0] for p in network.kernels if p.driver == "matmul"]


@pytest.mark.parametrize(
    ("tail", "rows"),
    [
        (lambda g, y: g.slice(y, 1, 3, 4), 2),
        (lambda g, y: g.slice(g.softmax(y, 2), 1, -1, None), 2),
        (lambda g, y: g.slice(g.softmax(y, 1), 1, 0, 1), 10),
        (lambda g, y: g.slice(g.cumsum(y, 1), 1, 2, 3), 10),
        (lambda g, y: g.slice(y, 2, 1, 2), 10),
        (lambda g, y: g.binary("sub", g.slice(y, 1, 0, 1), g.slice(y, 1, 4, 5)), 10),
        (lambda g, y: g.binary("sub", y, g.slice(y, 1, 0, 1)), 10),
    ],
)
def test_tokens_are_dropped_only_where_nothing_needs_them(tail, rows):
    def built(narrows):
        g = tw.Graph()
        g.passes = [each for each in g.passes if narrows or each is not narrowed]
        return g.partition(y=tail(g, block(g, g.input("x", (2, 5, 8)))))

    network = built(True)
    assert rows_of(network) == [rows]
    if rows == 2:
        rng = np.random.default_rng(0)
        inputs = {n: rng.standard_normal(s.shape, np.float32) for n, s in network.inputs.items()}
        found, wanted = (tw.compile(each)(**inputs) for each in (network, built(False)))
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_the_last_of_any_number_of_tokens():
    g = tw.Graph()
    x = g.input("x", (BATCH, LENGTH, 8))
    y = g.reshape(g.matmul(g.reshape(x, (-1, 8)), g.constant("w", (8, 8))), x.shape)
    assert rows_of(g.partition(y=g.slice(y, 1, -1, None))) == [BATCH]
