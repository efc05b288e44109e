"""Winograd's declaration as stages. A row of the matmuls is a tile of the image.

pixels, src_half    one tile's pixels for a vector of channels, in registers
src_transformed     the points of a task's tiles
src, wei, part      the contraction's own stages, with the points as its batch
total               the points of a task's sums
dst_half, dst_transformed, result
"""

from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.gemm.frame import IterationSpace
from tilewright.dsl.cpu.gemm.tiles import Blocking, Tiles
from tilewright.dsl.cpu.gemm.weights import PackedWeights
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.cpu.stream.walk import variables_for
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    all_of,
    element,
    guarded,
    index,
    inline,
    is_reduction,
    map_reads,
    shape_of,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor


def point_products(declaration: Declaration) -> Contraction:
    """The sum in the middle. Its right factor is the transformed weights, ready to be packed."""
    (products,) = filter(is_reduction, declaration.tensors())
    extents = variables_for(shape_of(products))
    axes, summed = list(extents.items()), element(products, list(extents))
    left, right = summed.source[0].a, inline(summed.source[0].b)
    depth = Axes({axis.var: int(axis.dom.extent) for axis in summed.axis})
    roles = (Axes(dict(role)) for role in (axes[4:], axes[:3], axes[3:4]))
    batch, rows, columns = roles
    factors = Factor(left, None), Factor(right, None)
    return Contraction(
        declaration.problem, "dst", list(extents), batch, rows, columns, depth, *factors, None, None
    )


class WinogradTiles(Tiles):
    """`before` and `after` are the stages of the two transforms; each ends in a square's axes."""

    def __init__(
        self,
        declaration: Declaration,
        frame: IterationSpace,
        sizes: Blocking,
        packed: PackedWeights,
    ) -> None:
        self._tensors = {tensor.name: tensor for tensor in declaration.tensors()}
        self._output = declaration.outputs["dst"]
        self.before: list[Stage] = []
        self.after: list[Stage] = []
        super().__init__(frame, sizes, packed, False, False, False)

    def _src(self, copy: bool) -> Expr:
        frame, k = self.frame, self.frame.k.index
        (self.kv,) = frame.k.split("kv", kv=frame.lanes)
        lane, outer = self.kv.lanes("channel"), [self.mt, self.r, self.kv]
        y, x = self._square("pixels")
        value = inline(self._element("pixels", k, y.var, x.var))
        pixels = self.nest.stage(
            "pixels", [self.mo, *outer, x, y, lane], guarded(lane.inside(), value)
        )
        i, j = self._square("src_half")
        value = _reading(self._element("src_half", k, i.var, j.var), pixels, y, x)
        half = self.nest.stage("src_half", [self.mo, *outer, j, i, lane], value)
        y, x = self._square("src_transformed")
        value = _reading(self._element("src_transformed", k, y.var, x.var), half, i, j)
        points = self.nest.stage("src_transformed", [self.mo, y, x, *outer, lane], value)
        self.before = [pixels, half, points]

        point = {y: self.b.var // x.extent, x: self.b.var % x.extent}
        word = points(point | {self.kv: k // frame.lanes, lane: k % frame.lanes})
        axes = [self.b, self.mo, self.ko, self.mt, *self.steps, self.r]
        self.src = self.nest.stage("src", axes, word)
        return self.src()

    def _finish(self, part: Stage) -> tuple[Stage, Stage]:
        frame, o = self.frame, self.frame.n.index
        total = self.nest.stage("total", part.held, part())
        outer, width = [self.mo, self.no, self.mt, self.r, self.nt, self.v], self._side("products")

        def point(_: Tensor, at: list[Expr]) -> Expr:
            return total({self.b: at[-2] * width + at[-1], self.ko: index(0), self.g: index(0)})

        i, j = self._square("dst_half")
        value = map_reads(self._element("dst_half", o, i.var, j.var), point)
        half = self.nest.stage("dst_half", [*outer, j, i, self.lane], value)
        y, x = self._square("dst_transformed")
        value = _reading(self._element("dst_transformed", o, y.var, x.var), half, i, j)
        sums = self.nest.stage("dst_transformed", [*outer, y, x, self.lane], value)
        self.after = [half, sums]

        i, j = self._square("dst_transformed")
        n, *tile = self._tile()
        at = [n, o, *(t * axis.extent + axis.var for t, axis in zip(tile, (i, j), strict=True))]
        ends = zip(at[2:], shape_of(self._output)[2:], strict=True)
        inside = all_of([self.lane.inside(), *(p < end for p, end in ends if end % i.extent)])
        last = self._tensors["dst_transformed"]
        value = map_reads(
            inline(self._output(*at), keep=last.same_as),
            lambda tensor, _: sums({y: i.var, x: j.var}) if tensor.same_as(last) else None,
        )
        store = frame.memory.store("dst", at, value)
        return total, self.nest.output("result", [*outer, i, j, self.lane], store, inside)

    def _side(self, name: str) -> int:
        return shape_of(self._tensors[name])[-1]

    def _square(self, name: str) -> list[Axis]:
        sides = zip("yx", shape_of(self._tensors[name])[-2:], strict=True)
        return [Dim(axis, side).whole() for axis, side in sides]

    def _tile(self) -> list[Expr]:
        return [self.frame.at[var] for var in self.frame.pattern.m.extents]

    def _element(self, name: str, *at: Expr) -> Expr:
        """The definition of a declared tensor, for the current tile."""
        return element(self._tensors[name], [*self._tile(), *at])


def _reading(value: Expr, stage: Stage, y: Axis, x: Axis) -> Expr:
    """The value, with a stage in place of the square that it reads."""
    return map_reads(value, lambda _, at: stage({y: at[-2], x: at[-1]}))
