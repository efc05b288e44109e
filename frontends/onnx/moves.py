"""The rules for ONNX's operators that make, view or pick elements."""

from functools import partial
from itertools import accumulate, pairwise
from math import floor, prod

import numpy as np

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.moves import cropped
from tilewright.frontends.graph.tensor import Tensor, axis_of, broadcast_shape, stored_type
from tilewright.frontends.model.assembly import Array
from tilewright.frontends.onnx.folding import integers
from tilewright.frontends.onnx.nodes import RULES, Node, Value, require, rule
from tilewright.problems import sizes
from tilewright.problems.errors import InputError

_PADDINGS = {"edge": "replicate", "wrap": "circular"}


def _given(n: Node) -> Value:
    if not n.inputs or n.inputs[0] is None:
        raise InputError("its input is missing")
    return n.inputs[0]


RULES |= {
    "Identity": lambda g, n: _given(n),
    "Shape": lambda g, n: integers(_given(n).shape[n.get("start", 0) : n.get("end", sizes.MOST)]),
    "Size": lambda g, n: integers(prod(_given(n).shape)),
    "Concat": lambda g, n: g.concat(n.tensors, n.get("axis")),
    "Transpose": lambda g, n: g.permute(n[0], n.get("perm", range(len(n[0].shape))[::-1])),
    "GatherElements": lambda g, n: g.gather(n[0], n.get("axis", 0), n[1], from_end=True),
}


@rule("Constant")
def _constant(g: Graph, n: Node) -> Array:
    types = {"value": None, "value_float": np.float32, "value_int": np.int64}
    value = n.get(name := next(iter(n.attributes), "value"))
    require(name.removesuffix("s") in types, f"a constant given as {name!r}")
    return np.asarray(value, types[name.removesuffix("s")])


@rule("ConstantOfShape")
def _constant_of_shape(g: Graph, n: Node) -> Tensor:
    value = n.get("value", np.zeros(1, np.float32))
    type = stored_type(value.dtype)
    return g.full(n.known(0), (int if type.is_integer else float)(value.item()), type)


@rule("Range")
def _range(g: Graph, n: Node) -> Tensor:
    return g.cast(g.arange(*(n.known(i)[0] for i in range(3))), n[2].type)


@rule("Reshape")
def _reshape(g: Graph, n: Node) -> Tensor:
    copies = not n.get("allowzero", 0)
    own = dict(enumerate(n[0].shape))
    wanted = (own.get(d, 0) if size == 0 and copies else size for d, size in enumerate(n.known(1)))
    return g.reshape(n[0], list(wanted))


@rule("Flatten")
def _flatten(g: Graph, n: Node) -> Tensor:
    shape, axis = n[0].shape, n.get("axis", 1)
    return g.reshape(n[0], (prod(shape[:axis]), prod(shape[axis:])))


@rule("Squeeze")
def _squeeze(g: Graph, n: Node) -> Tensor:
    shape, axes = n[0].shape, {axis_of(n[0], dim) for dim in n.known(1, "axes")}
    require(axes or not any(sizes.least(s) <= 1 != s for s in shape), "dropping a size if it is 1")
    return g.reshape(n[0], [s for d, s in enumerate(shape) if (d not in axes if axes else s != 1)])


@rule("Unsqueeze")
def _unsqueeze(g: Graph, n: Node) -> Tensor:
    shape, given = list(n[0].shape), n.known(1, "axes")
    for axis in sorted(dim % (len(shape) + len(given)) for dim in given):
        shape.insert(axis, 1)
    return g.reshape(n[0], shape)


@rule("Slice")
def _slice(g: Graph, n: Node) -> Tensor:
    x, starts = n[0], n.known(1)
    axes, steps = n.known(3) or range(len(starts)), n.known(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, n.known(2), steps, strict=False):
        x = g.slice(x, axis, start, end, step)
    return x


@rule("Split")
def _split(g: Graph, n: Node) -> list[Tensor]:
    axis, count = axis_of(n[0], n.get("axis", 0)), n.get("num_outputs", len(n.outputs))
    lengths = n.known(1, "split") or [-(-n[0].shape[axis] // count)] * count
    return [g.slice(n[0], axis, *ends) for ends in pairwise(accumulate(lengths, initial=0))]


@rule("Expand")
def _expand(g: Graph, n: Node) -> Tensor:
    return g.expand(n[0], broadcast_shape(n[0], g.full(n.known(1), 0)))


@rule("Tile")
def _tile(g: Graph, n: Node) -> Tensor:
    return g.repeat(n[0], n.known(1))


@rule("Pad")
def _pad(g: Graph, n: Node) -> Tensor:
    x, widths, mode = n[0], n.known(1), n.get("mode", "constant")
    axes = [axis_of(x, dim) for dim in n.known(3) or range(len(x.shape))]
    pairs = dict(zip(axes, zip(widths, widths[len(axes) :], strict=False), strict=False))
    padding = [pairs.get(dim, (0, 0)) for dim in range(len(x.shape))]
    x, padding = cropped(g, x, padding)
    return g.pad(x, padding, next(iter(n.known(2)), 0), _PADDINGS.get(mode, mode))


@rule("Gather")
def _gather(g: Graph, n: Node) -> Tensor:
    x, axis, picked = n[0], axis_of(n[0], n.get("axis", 0)), n.inputs[1]
    if isinstance(picked, np.ndarray) and picked.size == 1:
        [start] = n.known(1)
        one = g.slice(x, axis, start, start + 1 or None)
        return g.reshape(one, (*x.shape[:axis], *picked.shape, *x.shape[axis + 1 :]))
    # A token's id is never meant to count from the end, so a caller is told of a negative one.
    ids = n[1].src if n[1].op == "reshape" else n[1]
    is_embedding = x.constant and axis == 0 and len(x.shape) == 2 and not ids.constant
    return g.index(x, [*[None] * axis, n[1]], from_end=not (is_embedding and ids.op == "input"))


@rule("GatherND")
def _gather_nd(g: Graph, n: Node) -> Tensor:
    *shape, depth = n[1].shape
    parts = [g.reshape(g.slice(n[1], -1, i, i + 1), shape) for i in range(depth)]
    batch = [g.positions(parts[0], dim) for dim in range(n.get("batch_dims", 0))]
    return g.index(n[0], [*batch, *parts])


@rule("Trilu")
def _triangle(g: Graph, n: Node) -> Tensor:
    return g.triangle(n[0], n.optional(1) or 0, upper=bool(n.get("upper", 1)))


@rule("CumSum")
def _cumsum(g: Graph, n: Node) -> Tensor:
    [axis], step = n.known(1), -1 if n.get("reverse", 0) else 1
    x = g.slice(n[0], axis, None, None, step)
    if n.get("exclusive", 0):
        x = g.pad(x, [(1, -1) if d == axis_of(x, axis) else (0, 0) for d in range(len(x.shape))])
    return g.slice(g.cast(g.cumsum(x, axis), x.type), axis, None, None, step)


@rule("DepthToSpace")
def _depth_to_space(g: Graph, n: Node) -> Tensor:
    (batch, depth, height, width), side = n[0].shape, n.get("blocksize")
    channels, channels_first = depth // side**2, n.get("mode", "DCR") == "CRD"
    parts = (channels, side, side) if channels_first else (side, side, channels)
    x = g.reshape(n[0], (batch, *parts, height, width))
    x = g.permute(x, (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2))
    return g.reshape(x, (batch, channels, height * side, width * side))


@rule("SpaceToDepth")
def _space_to_depth(g: Graph, n: Node) -> Tensor:
    (batch, channels, height, width), side = n[0].shape, n.get("blocksize")
    x = g.reshape(n[0], (batch, channels, height // side, side, width // side, side))
    order = (0, 1, 3, 5, 2, 4) if n.get("mode", "DCR") == "CRD" else (0, 3, 5, 1, 2, 4)
    return g.reshape(g.permute(x, order), (batch, -1, height // side, width // side))


@rule("Resize")
def _resize(g: Graph, n: Node) -> Tensor:
    require(not n.get("antialias", 0), "antialiasing")
    require(not n.get("exclude_outside", 0), "exclude_outside")
    require(n.get("keep_aspect_ratio_policy", "stretch") == "stretch", "keeping the aspect ratio")
    x, mode, wanted = n[0], n.get("mode", "nearest"), n.known(3)
    for i, dim in enumerate(n.get("axes", range(len(x.shape)))):
        old, factor = x.shape[axis_of(x, dim)], None if wanted else n.known(2)[i]
        new = (
            wanted[i]
            if factor is None
            else old * int(factor)
            if factor % 1 == 0
            else floor(int(old) * factor)
        )
        if new == old and factor in (None, 1):
            continue
        at = _coordinates(g, n, old, new, factor or g.binary("div", new, old))
        if mode == "nearest":
            how = n.get("nearest_mode", "round_prefer_floor")
            shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(how, 0)
            at = g.binary("add", at, shift)
            at = g.eltwise("ceil", at) if how in ("ceil", "round_prefer_floor") else at
        x = g.interpolate(x, dim, at, mode, n.get("cubic_coeff_a", -0.75))
    return x


def _coordinates(g: Graph, n: Node, old: int, new: int, factor: Tensor | float) -> Tensor:
    """Where each element of the result lies in the source."""
    mode, i = n.get("coordinate_transformation_mode", "half_pixel"), g.cast(g.arange(new), "f32")
    plus, times, over = (partial(g.binary, alg) for alg in ("add", "mul", "div"))
    if mode == "align_corners":
        return over(times(i, old - 1), sizes.larger(new - 1, 1))
    if mode == "asymmetric":
        return over(i, factor)
    require(mode in ("half_pixel", "pytorch_half_pixel"), f"the transformation {mode}")
    at = plus(over(plus(i, 0.5), factor), -0.5)
    return at if mode == "half_pixel" else g.where(g.compare("gt", new, 1), at, 0.0)
