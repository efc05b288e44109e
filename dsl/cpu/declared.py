"""The tensors of a declaration as stages, in loops that a schedule chooses."""

from collections.abc import Sequence
from functools import cached_property

from tilewright.dsl.cpu.builder import Builder
from tilewright.dsl.cpu.dims import Axis, Dim, check
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import InferredStage, Stage
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    as_read,
    element,
    is_argument,
    is_reduction,
    map_reads,
    shape_of,
    size_in,
    substitute,
    term_in,
    variable,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of, reducer_of


class DeclaredStages(Builder):
    """A tensor that is given no stage is inlined into those that read it."""

    declaration: Declaration

    def dims_of(self, name: str) -> list[Dim]:
        """The dimensions of the named output, computed tensor or input.

        Outputs of one shape have the same dimensions, so that they can share loops.
        """
        tensor, is_output = self._tensor(name), self._output_name(name) is not None
        key = shape_of(tensor) if is_output else name
        if key not in self._dims:
            stem = "i" if is_output else f"{name}_i"
            self._dims[key] = [Dim(f"{stem}{d}", n) for d, n in enumerate(shape_of(tensor))]
            for dim in [] if is_output else self._dims[key]:
                dim.origin = variable(f"{dim.index.name}_origin")
        return list(self._dims[key])

    def reduced_of(self, name: str) -> list[Dim]:
        """The dimensions that the named tensor is reduced over. There are none for a `compute`."""
        if name not in self._reduced:
            tensor, stem = self._tensor(name), f"{name}_k" if self._sums[1:] else "k"
            sizes = extents_of(tensor.op.body[0]).values() if is_reduction(tensor) else ()
            self._reduced[name] = [Dim(f"{stem}{d}", size) for d, size in enumerate(sizes)]
        return list(self._reduced[name])

    def compute(self, name: str, *axes: Axis) -> Stage:
        """A stage for the named tensor, in loops over these axes, outermost first.

        Make it before the stages that read it. With no axes, it has a loop for each dimension.
        The stage of an output stores it. Any other takes axes of `reduced_of(name)`, and one of
        two kinds for its own elements:

        - Axes of `dims_of(name)`. It may be read anywhere, and `compute_at` infers the bounds. If
          nothing in its region reads it, it is stored whole for later regions, as by Halide's
          `compute_root`.
        - Its readers' own axes, if they read it only at their own position. It then shares their
          tiles, and can be kept in registers.
        """
        axes = axes or tuple(dim.whole() for dim in (*self.dims_of(name), *self.reduced_of(name)))
        output = self._output_name(name)
        return self._stored(name, [output], axes) if output else self._held(name, name, axes)

    def cache_read(self, name: str, *axes: Axis) -> Stage:
        """A stage that copies the named input, decoded, for later stages to read in its place.

        for ko:                       for ko:
            for ki, j:          ->        for ki, j: copy[ki, j] = b[ko + ki, j]
                ... b[ko + ki, j]         for ki, j: ... copy[ki, j]

        It takes axes of `dims_of(name)`, or none. Place it by `compute_at`, like any other stage.
        """
        check(is_argument(self._tensor(name)), f"{name} is no input; give it a stage by compute")
        return self.compute(name, *axes)

    @property
    def dims(self) -> list[Dim]:
        """The dimensions of the output, or of all outputs if they have one shape."""
        outputs = self.declaration.outputs
        check(
            len(set(map(shape_of, outputs.values()))) == 1,
            f"{', '.join(outputs)} differ in shape; use dims_of(name) and compute(name) for each",
        )
        return self.dims_of(next(iter(outputs)))

    @property
    def reduced(self) -> list[Dim]:
        """`reduced_of` the only reduction."""
        return self.reduced_of(self._only_sum) if self._sums else []

    def total(self, *axes: Axis) -> Stage:
        """`compute` for the only reduction, usually over axes of `dims` and of `reduced`."""
        return self._held("total", self._only_sum, axes)

    def result(self, *axes: Axis) -> Stage:
        """`compute` for the output, over axes of `dims`. Several are stored in the same loops."""
        _require_whole("result", axes, self.dims)
        return self._stored("result", list(self.declaration.outputs), axes)

    def plan(self, packing: bool = False) -> Plan:
        plan = super().plan(packing)
        for name, (stage, _) in list(self._staged.items()):
            if stage.buffer not in self.memory.places:  # It ends with the region.
                del self._staged[name]
                self._dims.pop(name, None)
        return plan

    plan.__doc__ = Builder.plan.__doc__

    def _stored(self, label: str, names: Sequence[str], axes: Sequence[Axis]) -> Stage:
        dims, stores = self.dims_of(names[0]), []
        _require_whole(label, axes, dims)
        for name in names:
            check(name not in self.stored, f"{name} is stored already; call {label}() once")
            at = [dim.index for dim in dims]
            value = self._inlined(label, element(self._tensor(name), at), axes)
            stores.append(self.memory.store(name, at, value))
        self.stored.update(names)
        return self.output(self._unique(label), axes, stores[0], also=stores[1:])

    def _held(self, label: str, name: str, axes: Sequence[Axis]) -> Stage:
        tensor, own, reduced = self._tensor(name), self.dims_of(name), self.reduced_of(name)
        check(name not in self._staged, f"{name} has a stage already; make it once")
        used = {getattr(axis, "dim", None) for axis in axes}
        shared = ([dim for dim in dims if dim in used] for dims in self._dims.values())
        dims = next((d for d in shared if [size_in(x.size) for x in d] == [*shape_of(tensor)]), own)
        _require_whole(label, axes, [*dims, *reduced])
        at, label = [dim.index for dim in dims], self._unique(label)
        value, reducer = tensor(*at) if is_argument(tensor) else element(tensor, at), None
        if reduced:
            over = dict(zip(extents_of(value), (dim.index for dim in reduced), strict=True))
            value, reducer = substitute(term_in(value), over), reducer_of(value)
        value, summed = self._inlined(label, value, axes), [a for a in axes if a.dim in reduced]
        if dims == own:
            check(
                all(isinstance(dim.size, int) for dim in dims),
                f"the bounds of {name} cannot be inferred, since it has a run-time size; "
                "give it its readers' axes, or leave it to be inlined",
            )
            stage = self.window(label, axes, dims, value, reducer)
        elif reducer:
            stage = self.reduction(label, axes, summed, value, reducer)
        else:
            stage = self.stage(label, axes, value)
        self._staged[name] = stage, at
        return stage

    def _inlined(self, reader: str, value: Expr, axes: Sequence[Axis]) -> Expr:
        def read(tensor: Tensor, at: list[Expr]) -> Expr | None:
            name = tensor.name
            if name not in self._staged:
                check(
                    not is_reduction(tensor),
                    f"{reader} reads the reduction {name}, which cannot be inlined; "
                    f'place it first, by total() or compute("{name}")',
                )
                if is_argument(tensor):
                    return None
                return self._inlined(reader, element(tensor, at), axes)
            stage, own = self._staged[name]
            if isinstance(stage, InferredStage):
                return stage.buffer[tuple(at)]
            check(
                set(stage.held) <= set(axes) and all(map(lambda a, b: a.same_as(b), at, own)),
                f"{reader} must read {name} at its own place and over the same axes; "
                f'otherwise give {name} axes of dims_of("{name}")',
            )
            return stage()

        return map_reads(value, read)

    def _unique(self, label: str) -> str:
        """TVM finds a stage by its name, and has one of its own called root."""
        taken = label == "root" or any(stage.name == label for stage in self.in_order)
        return self._unique(f"{label}_") if taken else label

    def _tensor(self, name: str) -> Tensor:
        check(name in self._tensors, f"there is no tensor {name!r}; use {', '.join(self._tensors)}")
        return self._tensors[name]

    def _output_name(self, name: str) -> str | None:
        """An output also goes by the name of the `compute` that is returned as it, and only so."""
        outputs, tensor = self.declaration.outputs, self._tensor(name)
        if name in outputs or is_argument(tensor) or is_reduction(tensor):
            return name if name in outputs else None
        readers = [t for t in self.declaration.tensors() if tensor in t.op.input_tensors]
        returned = readers[0].name in outputs and as_read(readers[0].op.body[0])
        return str(readers[0].name) if returned and not readers[1:] else None

    @property
    def _only_sum(self) -> str:
        check(
            len(self._sums) == 1,
            f"the operator has {len(self._sums)} reductions{': ' * bool(self._sums)}"
            f"{', '.join(self._sums)}; use reduced_of(name) and compute(name) for each",
        )
        return self._sums[0]

    @cached_property
    def _sums(self) -> list[str]:
        return [tensor.name for tensor in self.declaration.tensors() if is_reduction(tensor)]

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        computed = self.declaration.tensors()
        read = {t.name: t for tensor in computed for t in tensor.op.input_tensors}
        return {**read, **self.declaration.outputs}

    @cached_property
    def _dims(self) -> dict[object, list[Dim]]:
        return {}

    @cached_property
    def _reduced(self) -> dict[str, list[Dim]]:
        return {}

    @cached_property
    def _staged(self) -> dict[str, tuple[Stage, list[Var]]]:
        return {}


def _require_whole(stage: str, axes: Sequence[Axis], dims: Sequence[Dim]) -> None:
    """Each element must be visited once: by all the axes of one split, down to single steps."""
    check(
        all(isinstance(axis, Axis) for axis in axes),
        f"{stage} takes axes, one by one, from a dimension's whole() or split()",
    )
    names = ", ".join(dim.index.name for dim in dims)
    for axis in axes:
        check(axis.dim in dims, f"{stage} has no loop over {axis.name}; it takes axes of {names}")
    for dim in dims:
        own = [axis for axis in axes if axis.dim is dim]
        chained = [axis.parent for axis in own] == [None, *own[:-1]]
        check(
            chained and own[-1].unit == 1 and all(axis.grain == 1 for axis in own),
            f"{stage} must have every axis of one split of {dim.index.name}, outermost first and "
            f"down to a unit of 1; it has {', '.join(axis.name for axis in own) or 'none'}",
        )
