"""The rules for ATen's operations that make, view or pick elements."""

import operator
from collections.abc import Sequence
from functools import partial
from math import floor

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor, axis_of, output_of
from tilewright.frontends.pytorch.rules import FREE, OTHERS, POINTWISE, aten, require, rule
from tilewright.problems import sizes

# ---- Views ----

FREE[aten.view.default] = FREE[aten._unsafe_view.default] = Graph.reshape
FREE[aten.permute.default] = Graph.permute
FREE[aten.slice.Tensor] = Graph.slice
FREE[aten.expand.default] = lambda g, x, shape, **_: g.expand(x, shape)
FREE |= dict.fromkeys(
    (aten.clone.default, aten.detach.default, aten.alias.default), lambda g, x, **_: x
)


@rule(FREE, operator.getitem)
def _first(g: Graph, first: Tensor, position: int) -> Tensor:
    if first.op == "operator":
        return output_of(first, position)
    require(position == 0, "a result beyond the first")
    return first


@rule(FREE, aten.transpose.int, aten.t.default)
def _transpose(g: Graph, x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    order = list(range(len(x.shape)))
    order[a], order[b] = order[b], order[a]
    return g.permute(x, order)


@rule(FREE, aten.unsqueeze.default)
def _unsqueeze(g: Graph, x: Tensor, dim: int) -> Tensor:
    axis = dim % (len(x.shape) + 1)
    return g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@rule(FREE, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(g: Graph, x: Tensor, dims: int | Sequence[int]) -> Tensor:
    axes = {axis_of(x, dim) for dim in ([dims] if isinstance(dims, int) else dims)}
    return g.reshape(x, [size for d, size in enumerate(x.shape) if d not in axes or size != 1])


@rule(FREE, aten.select.int)
def _select(g: Graph, x: Tensor, dim: int, position: int) -> Tensor:
    return _squeeze(g, g.slice(x, dim, position, position + 1 or None), dim)


def _pad(mode: str, g: Graph, x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    last_first = [*widths, *[0] * (2 * len(x.shape) - len(widths))]
    return g.pad(x, list(zip(last_first[-2::-2], last_first[::-2], strict=True)), value, mode)


FREE[aten.constant_pad_nd.default] = partial(_pad, "constant")
for _rank in (1, 2, 3):
    OTHERS[getattr(aten, f"reflection_pad{_rank}d").default] = partial(_pad, "reflect")
    OTHERS[getattr(aten, f"replication_pad{_rank}d").default] = partial(_pad, "replicate")

# ---- Making ----


@rule(POINTWISE, aten.cat.default)
def _cat(g: Graph, tensors: Sequence[Tensor | None], dim: int) -> Tensor:
    """An empty tensor comes as None."""
    return g.concat([tensor for tensor in tensors if tensor], dim)


@rule(FREE, aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(g: Graph, *ends: int, **_: object) -> Tensor:
    return g.arange(*ends)


def _full(
    g: Graph, shape: Sequence[int], value: float, dtype: object = None, **_: object
) -> Tensor:
    return g.full(shape, value, dtype)


FREE |= {
    aten.full.default: _full,
    aten.scalar_tensor.default: lambda g, value, **more: _full(g, (), value, **more),
    aten.ones.default: lambda g, shape, **more: _full(g, shape, 1, **more),
    aten.zeros.default: lambda g, shape, **more: _full(g, shape, 0, **more),
}
POINTWISE |= {
    aten.full_like.default: lambda g, x, value, dtype, **_: g.full(x.shape, value, dtype or x.type),
    aten.new_ones.default: lambda g, x, shape, **more: _full(g, shape, 1, **more),
    aten.tril.default: Graph.triangle,
    aten.triu.default: partial(Graph.triangle, upper=True),
}

# ---- Picking ----

POINTWISE[aten.embedding.default] = lambda g, table, ids, *_: g.embedding(table, ids)

OTHERS |= {
    aten.index.Tensor: Graph.index,
    aten.index_select.default: lambda g, x, dim, ids: g.index(
        x, [*[None] * axis_of(x, dim), g.reshape(ids, (-1,))], from_end=False
    ),
    aten.gather.default: lambda g, x, dim, ids, **_: g.gather(x, dim, ids),
    aten.repeat.default: Graph.repeat,
    aten.cumsum.default: lambda g, x, dim, dtype: g.cumsum(g.cast(x, dtype or x.type), dim),
    aten.lift_fresh_copy.default: lambda g, x: x,
    aten.copy.default: lambda g, x, src, _: g.expand(g.cast(src, x.type), x.shape),
}


@rule(OTHERS, aten.flip.default)
def _flip(g: Graph, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = g.slice(x, dim, None, None, -1)
    return x


@rule(OTHERS, aten.slice_scatter.default)
def _scatter(
    g: Graph, x: Tensor, src: Tensor, dim: int, start: int | None, _: object, step: int
) -> Tensor:
    require(step == 1, "a slice with a step")
    size = x.shape[dim]
    first = sizes.larger(start + size, 0) if start and start < 0 else start or 0
    before = [g.slice(x, dim, 0, first)] if first != 0 else []
    after = [g.slice(x, dim, end, None)] if (end := first + src.shape[dim]) != size else []
    return g.concat([*before, g.cast(src, x.type), *after], dim)


@rule(OTHERS, aten.select_scatter.default)
def _select_scatter(g: Graph, x: Tensor, src: Tensor, dim: int, position: int) -> Tensor:
    return _scatter(g, x, _unsqueeze(g, src, dim), dim, position, None, 1)


def _resized(mode: str, g: Graph, x: Tensor, size: Sequence[int] | None, *rest: object) -> Tensor:
    *aligned, factors = rest
    if not size:
        assert isinstance(factors, Sequence)
        pairs = list(zip(x.shape[2:], factors, strict=True))
        size = [n * int(f) if f % 1 == 0 else floor(int(n) * f) for n, f in pairs]
        is_exact = all(f % 1 == 0 or int(n) * f % 1 == 0 for n, f in pairs)
        require(is_exact or any(aligned), "a scale factor that gives no whole size")
    return g.resize(x, size, mode, any(aligned))


for _mode, _names in {
    "nearest": ("nearest1d", "nearest2d", "nearest3d"),
    "linear": ("linear1d", "bilinear2d", "trilinear3d"),
    "cubic": ("bicubic2d",),
}.items():
    OTHERS |= {getattr(aten, f"upsample_{name}").vec: partial(_resized, _mode) for name in _names}
