"""A plan's loop nest as text, for people to read."""

from collections.abc import Iterator

from tvm import s_tir, tirx

from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.regions import Code, Loop
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.expr import Stmt, expect, variables

_KINDS = {
    tirx.ForKind.PARALLEL: "parallel ",
    tirx.ForKind.UNROLLED: "unrolled ",
    tirx.ForKind.VECTORIZED: "vectorized ",
}


def loop_nest(program: object) -> str:
    """Each parallel region in turn. Ranges are in elements, and loops of one step are left out."""
    program = getattr(program, "program", program)
    if not isinstance(program, CpuProgram):
        return "# Only a single CPU kernel has a loop nest."
    lines = []
    for when, regions in (
        ("when constants are bound", program.pack),
        ("on each call", program.run),
    ):
        for region in regions:
            threads = f", {region.threads} threads" * (region.threads > 1)
            lines += [f"# {when}{threads}", *_region(region)]
    return "\n".join(lines)


def _region(region: Plan | Loop | Code) -> Iterator[str]:
    if isinstance(region, Code):
        yield from region.outline
    elif isinstance(region, Plan):
        yield from _Printer(region).lines()
    else:
        kind = "parallel " * (region.threads > 1)
        yield f"{kind}for {region.var.name} in range({region.extent}):"
        yield from (f"  {line}" for inner in region.body for line in _region(inner))


class _Printer:
    def __init__(self, plan: Plan) -> None:
        self.plan, body = plan, expect(plan.module["main"].body, s_tir.SBlockRealize).block.body
        self.nests = list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]

    def lines(self) -> Iterator[str]:
        moved = {placement.window.dims[0].origin for placement in self.plan.placements}
        for nest in self.nests:
            if not moved & variables(nest):
                yield from self.visit(nest, ())

    def visit(self, node: Stmt, outer: tuple[Axis | None, ...]) -> Iterator[str]:
        if isinstance(node, tirx.SeqStmt):
            for each in node.seq:
                yield from self.visit(each, outer)
        elif isinstance(node, s_tir.SBlockRealize):
            yield self.statement(node.block)
        else:
            assert isinstance(node, tirx.For)
            axis = self.plan.axis_of.get(node.loop_var)
            inside = [*self.head(node), *self.visit(node.body, (*outer, axis))]
            if axis is None or axis in outer or axis.steps == 1:
                yield from inside
            else:
                yield self.header(node, axis)
                yield from (f"  {line}" for line in inside)

    def header(self, loop: tirx.For, axis: Axis) -> str:
        is_vector = loop.loop_var in self.plan.vector_loops
        kind = "vectorized " if is_vector else _KINDS.get(tirx.ForKind(loop.kind), "")
        end = axis.dim.size if axis.parent is None else axis.steps * axis.unit
        steps = f"0, {end}, {axis.unit}" if axis.unit > 1 else end
        note = "  # specialized tail" * bool(axis.is_specialized and axis.dim.remainders(axis.unit))
        return f"{kind}for {axis.name} in range({steps}):{note}"

    def head(self, loop: tirx.For) -> Iterator[str]:
        for placement in reversed(self.plan.placements):
            if placement.site[-1][0].same_as(loop.loop_var):
                window, shape = placement.window, " x ".join(map(str, placement.shape))
                yield f"# {window.name} holds {shape}{', and slides' * bool(placement.slide)}"
                for nest in self.nests:
                    if window.dims[0].origin in variables(nest):
                        yield from self.visit(nest, ())
        if loop.loop_var in self.plan.prologues:
            yield "prefetch(...)"

    def statement(self, block: s_tir.SBlock) -> str:
        """TVM adds suffixes to a block's name when it splits off a first value or tensorizes."""
        name = str(block.name_hint)
        named = (stage for stage in self.plan.stages.in_order if name.startswith(stage.name))
        stage: Stage = max(named, key=lambda stage: len(stage.name))
        suffix, intrinsic = name.removeprefix(stage.name), self.plan.tensorized.get(stage)
        if suffix.startswith("_init"):
            return f"{stage.name} = first value"
        sign = "+=" if suffix.startswith("_update") else "="
        value = f"{intrinsic.name.partition('#')[0]}(...)" if intrinsic else "..."
        return f"{stage.name} {sign} {value}"
