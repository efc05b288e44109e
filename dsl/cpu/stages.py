"""Stages over tile space: a declaration, rewritten for one config, before it is scheduled."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, s_tir, tirx

from tilewright.dsl.cpu.dims import Axis, Dim, check
from tilewright.dsl.cpu.memory import Buffer, Memory, buffer
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Load,
    Mutator,
    Stmt,
    Store,
    Tree,
    Var,
    constant_of,
    expect,
    find,
    index,
    lanes_of,
    simplify,
    substitute,
    type_of,
)
from tilewright.dsl.expr.reductions import Reducer, identity_of


@dataclass(frozen=True, eq=False)
class Stage:
    """One statement over `axes`. A stage that holds values has them in the order of `held`."""

    name: str
    axes: tuple[Axis, ...]
    held: tuple[Axis, ...] = ()
    storage: Buffer | None = None

    @property
    def buffer(self) -> Buffer:
        check(self.storage is not None, f"{self.name} is stored in memory, and holds no values")
        return expect(self.storage, Buffer)

    def __call__(self, moved: Mapping[Axis, Expr] | None = None) -> Load:
        """Its value at the reader's own position, but along the axes that are `moved`."""
        return tirx.BufferLoad(self.buffer, [(moved or {}).get(a, a.var) for a in self.held])

    def faults(self, loops: Mapping[Axis, str | None], in_registers: bool) -> Iterable[str]:
        """Why it cannot be tensorized in these loops, given outermost first with their marks."""
        return ()


@dataclass(frozen=True, eq=False)
class InferredStage(Stage):
    """A stage over `dims` of its own, whose buffer has a tensor's shape and may be read anywhere.

    Lowering narrows both to the box that is read (`bounds.py`, `windows.py`).
    """

    dims: tuple[Dim, ...] = ()

    def __call__(self, moved: Mapping[Axis, Expr] | None = None) -> Load:
        return tirx.BufferLoad(self.buffer, [dim.position(self.held) for dim in self.dims])


class Stages:
    """The stages of one parallel region, in order. Each starts out in a loop nest of its own.

    A stage's expression may use its axes' variables, the `index` of their dimensions, earlier
    stages, buffers reserved in `memory`, and the declaration's arguments.
    """

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.in_order: list[Stage] = []
        self.axis_of: dict[Var, Axis] = {}
        self.reads: list[tuple[Stage, InferredStage, Sequence[Expr]]] = []
        self._loops: list[Stmt] = []

    def stage(
        self, name: str, axes: Sequence[Axis], value: Expr, also: Sequence[Stmt] = ()
    ) -> Stage:
        """`name[axes] = value`, with any stores that are `also` to be made wherever it goes."""
        stage = Stage(name, tuple(axes), tuple(axes), self.buffer_for(name, axes, value))
        store = tirx.BufferStore(stage.buffer, value, list(stage().indices))
        return self._add(stage, tirx.stmt_seq(*also, store))

    def reduction(
        self,
        name: str,
        axes: Sequence[Axis],
        over: Iterable[Axis],
        term: Expr,
        reducer: Reducer = tirx.Add,
        first: Expr | None = None,
    ) -> Stage:
        """The terms combined along `over`, which are among `axes`, onto any `first` value."""
        if not (summed := set(over)):
            return self.stage(name, axes, term if first is None else reducer(first, term))
        held = tuple(axis for axis in axes if axis not in summed)
        stage = Stage(name, tuple(axes), held, self.buffer_for(name, held, term))
        return self.reduce_into(stage, term, reducer, first)

    def window(
        self,
        name: str,
        axes: Sequence[Axis],
        dims: Sequence[Dim],
        value: Expr,
        reducer: Reducer | None,
    ) -> Stage:
        """`name[dims] = value`, combined by the `reducer` along the axes of other dimensions."""
        held = tuple(axis for axis in axes if axis.dim in dims)
        whole = buffer([dim.bound for dim in dims], type_of(value), name)
        stage = InferredStage(name, tuple(axes), held, whole, tuple(dims))
        if reducer:
            return self.reduce_into(stage, value, reducer)
        return self._add(stage, tirx.BufferStore(whole, value, list(stage().indices)))

    def reduce_into(
        self, stage: Stage, term: Expr, reducer: Reducer = tirx.Add, first: Expr | None = None
    ) -> Stage:
        """Not public. Define a stage as the terms, combined along the axes it does not hold."""
        at = list(stage().indices)
        first = identity_of(reducer, type_of(term)) if first is None else first
        start = tirx.BufferStore(stage.buffer, first, at)
        return self._add(stage, tirx.BufferStore(stage.buffer, reducer(stage(), term), at), start)

    def output(
        self,
        name: str,
        axes: Sequence[Axis],
        store: Store,
        where: Expr | None = None,
        also: Sequence[Stmt] = (),
    ) -> Stage:
        """A stage that stores to an argument or to reserved memory, `where` a condition holds."""
        statement = tirx.stmt_seq(store, *also)
        statement = statement if where is None else tirx.IfThenElse(where, statement, None)
        return self._add(Stage(name, tuple(axes)), statement, target=store.buffer)

    def is_private(self, stage: Stage) -> bool:
        """Not public. Whether each thread has its own copy of the stage, for this region only."""
        return stage.storage is not None and stage.storage not in self.memory.places

    def buffer_for(self, name: str, axes: Sequence[Axis], value: Expr) -> Buffer:
        return buffer([axis.extent for axis in axes], type_of(value), name)

    def located(self, node: Tree, axes: Sequence[Axis]) -> Tree:
        """Not public. An expression in terms of loads and of the variables of `axes` alone."""
        dims = {axis.dim for axis in axes}
        node = substitute(self.memory.resolve(node), {d.index: d.position(axes) for d in dims})
        extents = {axis.var: axis.extent for axis in axes}

        def tidy(division: Expr, _: Mutator) -> Expr:
            return simplify(division, extents) if type_of(division) == INDEX else division

        return tvm_ffi.structural_mutate(node, ((tirx.FloorDiv, tirx.FloorMod), tidy))

    def function(self) -> tirx.PrimFunc:
        """Not public. All the stages as one schedulable function."""
        held = [
            s.buffer
            for s in self.in_order
            if s.storage is not None and not isinstance(s, InferredStage)
        ]
        body = tirx.stmt_seq(*self._loops)
        root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=held)
        defined = {*self.axis_of, *held, *(loop.loop_var for loop in find(body, tirx.For))}
        defined |= {name.var for name in find(body, tirx.Let)}
        free = [var for var in dict.fromkeys(find(body, tirx.Var)) if var not in defined]
        parameters = list(dict.fromkeys([*self.memory.places, *free]))
        function = tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, root))
        return function.with_attr("s_tir", True)

    def _add(
        self, stage: Stage, statement: Stmt, start: Stmt | None = None, target: Buffer | None = None
    ) -> Stage:
        own = {axis.var: tirx.Var(f"v{axis.name}", INDEX) for axis in stage.axes}
        self.axis_of |= {own[axis.var]: axis for axis in stage.axes}
        if windows := {s.buffer: s for s in self.in_order if isinstance(s, InferredStage)}:
            loads = (load for load in find(statement, ir.TensorLoad) if load.source in windows)
            self.reads += [(stage, windows[load.source], list(load.indices)) for load in loads]
        statement = substitute(self.located(statement, stage.axes), own)
        earlier = {other.storage for other in self.in_order}
        reads = regions(
            load
            for load in find(statement, ir.TensorLoad)
            if load.source in earlier
            or (load.source in self.memory.places and load.source.shape[1:])
        )
        if target is None:
            writes = region(stage.buffer, substitute(list(stage().indices), own))
        else:
            writes = tirx.BufferRegion(target, [ir.Range(index(0), size) for size in target.shape])
        reduced = set(stage.axes) - set(stage.held) if start is not None else set()
        axes = [(own[axis.var], axis.extent, axis in reduced) for axis in stage.axes]
        start = start and substitute(start, own)
        self._loops.append(block(stage.name, axes, reads, writes, statement, start))
        self.in_order.append(stage)
        return stage


def block(
    name: str,
    axes: Sequence[tuple[Var, int, bool]],
    reads: Sequence["tirx.Region"],
    writes: "tirx.Region",
    statement: Stmt,
    start: Stmt | None = None,
) -> Stmt:
    """A block in its loops. Each axis is (variable, extent, whether it is reduced)."""
    kinds = {False: tirx.IterVar.DataPar, True: tirx.IterVar.CommReduce}
    iterators = [
        tirx.IterVar(ir.Range(index(0), index(extent)), var, kinds[reduced])
        for var, extent, reduced in axes
    ]
    loops = [tirx.Var(var.name.removeprefix("v"), INDEX) for var, _, _ in axes]
    inner = s_tir.SBlock(iterators, list(reads), [writes], name, statement, start)
    nest: Stmt = s_tir.SBlockRealize(loops, True, inner)
    for var, (_, extent, _) in zip(reversed(loops), reversed(axes), strict=True):
        nest = tirx.For(var, index(0), index(extent), tirx.ForKind.SERIAL, nest)
    return nest


def region(source: Buffer, at: Sequence[Expr], length: int = 1) -> "tirx.Region":
    """`length` elements of a buffer, from `at` along the last dimension."""
    lengths = [*[1] * (len(at) - 1), length]
    spans = (ir.Range.from_min_extent(i, index(n)) for i, n in zip(at, lengths, strict=True))
    return tirx.BufferRegion(source, list(spans))


def regions(loads: Iterable[Load]) -> list["tirx.Region"]:
    """What the loads read. Those that repeat or continue the one before make one region."""
    runs: list[tuple[Buffer, list[Expr], int]] = []
    for load in loads:
        *outer, last = load.indices
        at, length = [*outer, last.base if isinstance(last, tirx.Ramp) else last], lanes_of(load)
        for position, (source, start, known) in enumerate(runs):
            if source.same_as(load.source) and all(map(ir.prim.expr_deep_equal, outer, start)):
                gap = constant_of(simplify(at[-1] - start[-1]))
                if gap is not None and 0 <= gap <= known:
                    runs[position] = source, start, max(known, gap + length)
                    break
        else:
            runs.append((load.source, at, length))
    return [region(*run) for run in runs]
