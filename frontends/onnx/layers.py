"""The rules for ONNX's products, windows, reductions and norms."""

from collections.abc import Sequence
from functools import partial
from math import prod

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor, axis_of, stored_as
from tilewright.frontends.onnx.nodes import RULES, Node, require, rule
from tilewright.problems.drivers.window import extent

RULES["MatMul"] = lambda g, n: product(g, n[0], n[1])


def product(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    """As NumPy's, in which a vector loses its dimension."""
    result = g.matmul(a, g.reshape(b, (-1, 1)) if len(b.shape) == 1 else b)
    *batch, rows, columns = result.shape
    return g.reshape(result, batch + [rows] * (len(a.shape) > 1) + [columns] * (len(b.shape) > 1))


@rule("Gemm", "com.microsoft.FusedMatMul")
def _gemm(g: Graph, n: Node) -> Tensor:
    require(not n.get("transBatchA", 0) and not n.get("transBatchB", 0), "a transposed batch")
    a, b = (
        g.permute(x, (*range(len(x.shape) - 2), -1, -2)) if n.get(name, 0) else x
        for x, name in ((n[0], "transA"), (n[1], "transB"))
    )
    result = g.binary("mul", product(g, a, b), n.get("alpha", 1.0))
    return (
        g.binary("add", result, g.binary("mul", n[2], n.get("beta", 1.0))) if n.has(2) else result
    )


@rule("Einsum")
def _einsum(g: Graph, n: Node) -> Tensor:
    given, arrow, result = n.get("equation").replace(" ", "").partition("->")
    require(arrow and "." not in given and len(n.inputs) == 2, "this equation")
    a, b = given.split(",")
    require(all(len(set(each)) == len(each) for each in (a, b, result)), "a repeated letter")
    require(set(a) ^ set(b) <= set(result), "a sum within one operand")
    size = dict(zip(a + b, n[0].shape + n[1].shape, strict=True))
    batch, summed = ([c for c in a if c in b and (c in result) == kept] for kept in (True, False))
    rows, columns = [c for c in a if c not in b], [c for c in b if c not in a]

    def matrices(x: Tensor, letters: str, first: list[str], second: list[str]) -> Tensor:
        x = g.permute(x, [letters.index(c) for c in batch + first + second])
        sides = (prod(size[c] for c in side) for side in (first, second))
        return g.reshape(x, (*x.shape[: len(batch)], *sides))

    whole = g.matmul(matrices(n[0], a, rows, summed), matrices(n[1], b, summed, columns))
    order = batch + rows + columns
    return g.permute(g.reshape(whole, [size[c] for c in order]), [order.index(c) for c in result])


# ---- Windows ----


def window_of(n: Node, kernel: Sequence[int]) -> tuple[list[int], list[tuple[int, int]], list[int]]:
    """The strides, the padding and the dilations."""
    rank, auto = len(kernel), n.get("auto_pad", "NOTSET")
    strides, gaps = (n.get(name, [1] * rank) for name in ("strides", "dilations"))
    widths = n.get("pads", [0] * 2 * rank)
    pairs = list(zip(widths[:rank], widths[rank:], strict=False))
    if auto.startswith("SAME"):
        axes = zip(n[0].shape[2:], strides, map(extent, kernel, gaps), strict=False)
        totals = (max(0, int((-(-size // s) - 1) * s + k - size)) for size, s, k in axes)
        pairs = [(t // 2, t - t // 2)[:: 1 if auto == "SAME_UPPER" else -1] for t in totals]
    return strides, pairs, gaps


@rule("Conv")
def _convolution(g: Graph, n: Node) -> Tensor:
    stride, padding, gaps = window_of(n, n[1].shape[2:])
    tensors, groups = (n[0], n[1], n.optional(2)), n.get("group", 1)
    return g.conv(*tensors, stride=stride, padding=padding, dilation=gaps, groups=groups)


@rule("ConvTranspose")
def _deconvolution(g: Graph, n: Node) -> Tensor:
    is_plain = n.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and not n.get("output_shape", [])
    require(is_plain, "padding that follows from the output's shape")
    stride, padding, gaps = window_of(n, n[1].shape[2:])
    how = {"output_padding": n.get("output_padding", 0), "groups": n.get("group", 1)}
    return g.deconv(n[0], n[1], n.optional(2), stride=stride, padding=padding, dilation=gaps, **how)


def _pool(alg: str, g: Graph, n: Node) -> Tensor:
    stride, padding, gaps = window_of(n, kernel := n.get("kernel_shape"))
    alg = "avg_p" if n.get("count_include_pad", 0) else alg
    rounds_up = bool(n.get("ceil_mode", 0))
    return g.pool(
        alg, n[0], kernel, stride=stride, padding=padding, dilation=gaps, ceil_mode=rounds_up
    )


RULES |= {
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg_np"),
    "GlobalAveragePool": lambda g, n: g.reduce("mean", n[0], range(2, len(n[0].shape))),
    "GlobalMaxPool": lambda g, n: g.reduce("max", n[0], range(2, len(n[0].shape))),
}

# ---- Reductions ----


def _reduction(alg: str, g: Graph, n: Node) -> Tensor:
    x, axes = n[0], n.known(1, "axes")
    axes = axes if axes or n.get("noop_with_empty_axes", 0) else list(range(len(x.shape)))
    x = g.absolute(x) if alg == "l1" else g.binary("mul", x, x) if alg in ("l2", "square") else x
    x = g.reduce("sum" if alg in ("l1", "l2", "square") else alg, x, axes) if axes else x
    return _kept(g, n, stored_as(g.eltwise("sqrt", x) if alg == "l2" else x, n[0].type), axes)


def _kept(g: Graph, n: Node, x: Tensor, dims: Sequence[int]) -> Tensor:
    gone = () if n.get("keepdims", 1) else [axis_of(x, dim) for dim in dims]
    return g.reshape(x, [size for d, size in enumerate(x.shape) if d not in gone])


for _name in ("Sum", "Mean", "Max", "Min", "L1", "L2"):
    RULES[f"Reduce{_name}"] = partial(_reduction, _name.lower())
RULES |= {
    "ReduceProd": partial(_reduction, "mul"),
    "ReduceSumSquare": partial(_reduction, "square"),
}


def _arg_extreme(sign: int, g: Graph, n: Node) -> Tensor:
    axis, is_last = axis_of(n[0], n.get("axis", 0)), n.get("select_last_index", 0)
    x = n[0] if sign > 0 else g.binary("sub", -n[0].type.is_integer, n[0])  # -1 - x cannot overflow
    found = g.argmax(g.slice(x, axis, None, None, -1) if is_last else x, axis)
    return _kept(g, n, g.binary("sub", x.shape[axis] - 1, found) if is_last else found, [axis])


def _softmax(log: bool, g: Graph, n: Node) -> Tensor:
    if n.opset >= 13:
        return g.softmax(n[0], n.get("axis", -1), log=log)
    return g.reshape(g.softmax(_rows(g, n[0], n.get("axis", 1)), log=log), n[0].shape)


RULES |= {
    "ArgMax": partial(_arg_extreme, 1),
    "ArgMin": partial(_arg_extreme, -1),
    "Softmax": partial(_softmax, False),
    "LogSoftmax": partial(_softmax, True),
}

# ---- Norms ----


def _rows(g: Graph, x: Tensor, dim: int) -> Tensor:
    """With the dimensions from that one on as one."""
    return g.reshape(x, (*x.shape[: axis_of(x, dim)], prod(x.shape[dim:])))


def _norm(is_centred: bool, g: Graph, n: Node) -> Tensor:
    rows, eps = _rows(g, n[0], n.get("axis", -1)), n.get("epsilon", 1e-5)
    normalized = g.layer_norm(rows, eps=eps) if is_centred else g.rms_norm(rows, eps=eps)
    scaled = g.binary("mul", g.reshape(normalized, n[0].shape), n[1])
    return g.binary("add", scaled, n[2]) if n.has(2) else scaled


RULES["LayerNormalization"] = partial(_norm, True)
RULES["RMSNormalization"] = RULES["SimplifiedLayerNormalization"] = partial(_norm, False)


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(g: Graph, n: Node) -> Tensor:
    groups = n.get("num_groups", n[0].shape[1])
    return g.group_norm(n[0], groups, n[1], n[2], eps=n.get("epsilon", 1e-5))


@rule("BatchNormalization")
def _batch_norm(g: Graph, n: Node) -> Tensor:
    require(not n.get("training_mode", 0), "training")
    return g.batch_norm(n[0], n[3], n[4], n[1], n[2], eps=n.get("epsilon", 1e-5))
