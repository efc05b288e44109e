"""The two transforms as stages, each along one side of a square and then along the other."""

from tilewright.dsl import lang
from tilewright.dsl.lang import Axis, Expr, Plan, Stage, Tensor, index, inline, map_reads


class _Squares:
    """The declared tensors, by name, as squares of the current tile of the image."""

    def __init__(self, op: lang.IterationSpace, declaration: lang.Declaration) -> None:
        self.tensors = {tensor.name: tensor for tensor in declaration.tensors()}
        self.tile = [op.at[var] for var in op.pattern.m.extents]

    def axes(self, name: str) -> list[Axis]:
        sides = zip("yx", lang.shape(self.tensors[name])[-2:], strict=True)
        return [lang.Dim(axis, side).whole() for axis, side in sides]

    def element(self, name: str, channel: Expr, y: Axis, x: Axis) -> Expr:
        return lang.element(self.tensors[name], [*self.tile, channel, y.var, x.var])


class InputTransform(lang.ReadA):
    """A tile's pixels are transformed in registers, and a task's points wait in L2."""

    def __init__(self, op: lang.IterationSpace, declaration: lang.Declaration) -> None:
        super().__init__(op)
        self._squares = _Squares(op, declaration)

    def load(self, t: lang.Tile) -> Expr:
        op, loops, squares, k = self.op, self.op.loops, self._squares, self.op.k.index
        (vector,) = op.k.split("kv", kv=op.mma.n)
        lane, outer = vector.lanes("channel"), [t.mt, t.mi, vector]
        y, x = squares.axes("pixels")
        value = lang.guarded(lane.inside(), inline(squares.element("pixels", k, y, x)))
        pixels = loops.stage("pixels", [t.mo, *outer, x, y, lane], value)
        i, j = squares.axes("src_half")
        value = _reading(squares.element("src_half", k, i, j), pixels, y, x)
        half = loops.stage("src_half", [t.mo, *outer, j, i, lane], value)
        y, x = squares.axes("src_transformed")
        value = _reading(squares.element("src_transformed", k, y, x), half, i, j)
        points = loops.stage("src_transformed", [t.mo, y, x, *outer, lane], value)
        self._stages = pixels, half, points

        point = {y: op.batch.var // x.extent, x: op.batch.var % x.extent}
        return self.in_register(t, points(point | {vector: k // op.mma.n, lane: k % op.mma.n}))

    def place(self, p: Plan, t: lang.Tile, acc: Stage) -> None:
        super().place(p, t, acc)
        pixels, half, points = self._stages
        _, y, x, *_, vector, lane = points.axes
        p.compute_at(points, acc, t.no)
        p.reorder(points, t.mt, t.mi, vector, y, x)
        p.compute_at(half, points, vector)
        p.compute_at(pixels, half, half.axes[-3])
        p.keep_in_registers(pixels, half)
        p.storage_align(points, x, lang.LINE // 4)
        p.unroll(points, y, x)
        p.vectorize(points, lane, lane.extent)
        _unroll_squares(p, pixels, half)


class OutputTransform:
    """From the points of a task's sums to the `result`."""

    def __init__(self, acc: lang.Accumulator, declaration: lang.Declaration) -> None:
        op, t, loops, output = acc.op, acc.tile, acc.op.loops, declaration.outputs["dst"]
        squares, n = _Squares(op, declaration), op.n.index
        outer, width = [t.mo, t.no, t.mt, t.mi, t.nt, t.ni], squares.axes("products")[1].extent

        def point(_: Tensor, at: list[Expr]) -> Expr:
            return acc.total({op.batch: at[-2] * width + at[-1], t.ko: index(0), t.g: index(0)})

        i, j = squares.axes("dst_half")
        value = map_reads(squares.element("dst_half", n, i, j), point)
        half = loops.stage("dst_half", [*outer, j, i, t.lane], value)
        y, x = squares.axes("dst_transformed")
        value = _reading(squares.element("dst_transformed", n, y, x), half, i, j)
        sums = loops.stage("dst_transformed", [*outer, y, x, t.lane], value)

        i, j = squares.axes("dst_transformed")
        sample, *tile = squares.tile
        at = [
            sample,
            n,
            *(t * axis.extent + axis.var for t, axis in zip(tile, (i, j), strict=True)),
        ]
        ends = zip(at[2:], lang.shape(output)[2:], strict=True)
        inside = lang.all_of([t.lane.inside(), *(p < end for p, end in ends if end % i.extent)])
        last = squares.tensors["dst_transformed"]
        value = map_reads(
            inline(output(*at), keep=last.same_as),
            lambda tensor, _: sums({y: i.var, x: j.var}) if tensor.same_as(last) else None,
        )
        store = op.memory.store("dst", at, value)
        self.result = result = loops.output("result", [*outer, i, j, t.lane], store, inside)

        def place(p: Plan) -> None:
            for stage in (sums, half):
                p.compute_at(stage, result, t.ni)
            _unroll_squares(p, sums, half)
            p.keep_in_registers(half)
            p.vectorize(result, t.lane, t.lane.extent)
            acc.compute_at(p, result, t.no)

        loops.place(place)


def _reading(value: Expr, stage: Stage, y: Axis, x: Axis) -> Expr:
    """The value, with a stage in place of the square that it reads."""
    return map_reads(value, lambda _, at: stage({y: at[-2], x: at[-1]}))


def _unroll_squares(p: Plan, *stages: Stage) -> None:
    for stage in stages:
        *_, y, x, lane = stage.axes
        p.unroll(stage, y, x)
        p.vectorize(stage, lane, lane.extent)
