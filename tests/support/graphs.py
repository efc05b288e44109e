"""Small graphs, with their arguments and what NumPy makes of them."""

import numpy as np

import tilewright as tw


def gated_mlp():
    """The problem, its constants, its input and the expected output."""
    g = tw.Graph("mlp")
    x = g.input("x", (2, 9, 24))
    shapes = {"norm": (24,), "gate": (40, 24), "up": (40, 24), "down": (24, 40)}
    norm, gate, up, down = (g.constant(name, shape) for name, shape in shapes.items())
    h = g.rms_norm(x, norm)
    h = g.binary("mul", g.eltwise("swish", g.linear(h, gate), 1), g.linear(h, up))
    problem = g.partition(y=g.binary("add", g.linear(h, down), x))

    rng = np.random.default_rng(0)
    w = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    x = rng.standard_normal((2, 9, 24), np.float32)
    h = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6) * w["norm"]
    a = h @ w["gate"].T
    return problem, w, x, (a / (1 + np.exp(-a)) * (h @ w["up"].T)) @ w["down"].T + x
