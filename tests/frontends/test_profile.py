import numpy as np
import pytest

import tilewright as tw


@pytest.fixture(scope="module")
def network():
    g = tw.Graph("twice")
    x, wei = g.input("x", (tw.Size("n", 1, 8), 16)), g.constant("wei", (16, 16))
    return g.partition(y=g.matmul(g.softmax(g.matmul(x, wei)), wei))


def test_each_request_has_each_kernel_with_its_count_and_work(network):
    wei, y = np.eye(16, dtype="f4"), np.zeros((8, 16), "f4")
    requests = [{"x": np.ones((n, 16), "f4"), "wei": wei, "y": y[:n]} for n in (2, 8)]
    for rows, found in zip((2, 8), tw.profile(network, *requests, rounds=1), strict=True):
        assert {k.problem: k.count for k in found} == network.kernels
        assert sum(k.operations for k in found) == 2 * 2 * rows * 16 * 16
        assert found[0].seconds >= found[-1].seconds > 0
        assert "2 x matmul" in str(found)
    np.testing.assert_allclose(y, 1 / 16)


def test_bad_arguments_are_refused(network):
    with pytest.raises(tw.InputError, match="a model or a graph"):
        tw.profile("matmul 2x2:2x2", {})
    with pytest.raises(tw.InputError, match="dicts of inputs"):
        tw.profile(network)
