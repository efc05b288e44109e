"""One step of a recurrent cell as calls: a phase for each product, with its equations behind it.

for each block of columns, shared among threads:
    z[gate] = state @ weights[gate][:, block]
    the equations up to the next product, on that block, while it is in the cache

An equation whose result has no memory is inlined into those that read it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilewright.dsl.compose.composite import Call, Each
from tilewright.dsl.compose.views import Slice, View
from tilewright.dsl.expr import Expr, Tensor, broadcast, compute
from tilewright.dsl.expr.quantization import real
from tilewright.kernels.rnn_cells import Cell, Equations, GateProduct
from tilewright.problems.dtypes import DType
from tilewright.problems.places import PACKED, Count, Formula
from tilewright.schedules.composite.composer import Composer, Views

Operands = Callable[[GateProduct], tuple[View, View, View]]
"""A product's result [n, batch, width], left side [batch, depth] and weights [n, depth, width]."""


@dataclass(frozen=True)
class _Values:
    """One element of each matrix, as a real number. Integer sums `x`, `z` and `p` have scales."""

    inputs: Mapping[str, Tensor]
    equations: Equations
    shape: Sequence[int]
    at: Sequence[Expr]

    def __getattr__(self, name: str) -> Expr:
        if name not in self.inputs:
            return self.equations[name](self)
        value = broadcast(self.inputs[name], self.shape, self.at)
        if self.inputs[name].dtype != "int32" or name == "src_zero_points":
            return real(value)
        if name[0] not in "xzp":
            return (real(value) - self.src_zero_points) * self.src_scales
        scales = "projection_scales" if name[0] == "p" else f"scales{name[1:]}"
        return real(value) * (self.src_scales * getattr(self, scales))


class Steps:
    def __init__(self, chain: Composer, blocks: int) -> None:
        self.chain, self.blocks = chain, blocks
        self._block: Count = Formula("block") if blocks > 1 else 0
        self._packed: dict[tuple[View, int], Call] = {}
        names = ("src_scales", "src_zero_points", "projection_scales", "alpha")
        self._scales = {name: chain.given[name] for name in names if name in chain.given}

    def run(self, cell: Cell, views: Views, operands: Operands) -> None:
        known: dict[str, Callable[[_Values], Expr]] = {}
        phase: list[Call] = []
        for entry in cell:
            if isinstance(entry, GateProduct):
                self._share(self.chain.run, phase)
                phase = [self._product(*operands(entry))]
                continue
            known |= entry
            if stored := [name for name in entry if name in views]:
                cut = {
                    name: self._columns(view) for name, view in {**self._scales, **views}.items()
                }
                phase.append(self._equations(known, stored, cut, alone=self.blocks > 1))
        self._share(self.chain.run, phase)

    def convert(self, dst: View, *terms: View) -> None:
        """`dst` = the sum of the terms, any of which may be quantized."""
        views = {f"term{i}": term for i, term in enumerate(terms)}
        total = {"dst": lambda v: sum((getattr(v, name) for name in list(views)[1:]), v.term0)}
        lead = [None] * (len(dst.shape) - 2)
        scales = {n: v.turned(*lead, 0, 1) for n, v in self._scales.items() if n.startswith("src")}
        self.chain.run.append(self._equations(total, ["dst"], {**views, **scales, "dst": dst}))

    def _equations(
        self, known: Equations, names: Sequence[str], views: Views, alone: bool = False
    ) -> Call:
        outputs = {name: views[name] for name in names}

        def element(inputs: Mapping[str, Tensor], name: str, *at: Expr) -> Expr:
            v = _Values(inputs, known, outputs[name].shape, at)
            x = known[name](v)
            return x / v.src_scales + v.src_zero_points if outputs[name].spec.type.is_integer else x

        def define(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {
                name: compute(view.shape, partial(element, inputs, name), name)
                for name, view in outputs.items()
            }

        inputs = {name: view for name, view in views.items() if name not in outputs}
        return self.chain.fragment(", ".join(names), outputs, inputs, define, alone)

    def _product(self, result: View, left: View, weights: View) -> Call:
        """Weights are packed for the first step that reads them."""
        call = self.chain.product(
            self._columns(result),
            left.turned(None, 0, 1),
            self._columns(weights),
            zero_point=self._scales.get("src_zero_points"),
            packed=True,
            alone=self.blocks > 1,
        )
        if call.image.pack is None:
            return call
        if (key := (weights, id(call.image))) not in self._packed:
            packing, self._packed[key] = self.chain.packed(call, PACKED, self._block, self.blocks)
            self._share(self.chain.pack, packing)
        return replace(call, where={**call.where, PACKED: self._packed[key].where[PACKED]})

    def _columns(self, view: View) -> View:
        *outer, width = view.shape
        if width == 1:
            return view
        size = width // self.blocks
        return view[(*(slice(None) for _ in outer), Slice(self._block * size, size))]

    def _share(self, steps: list[Call | Each], calls: Sequence[Call]) -> None:
        if isinstance(self._block, Formula) and calls:
            threads = min(self.blocks, self.chain.machine.threads)
            steps.append(Each(self._block, self.blocks, calls, threads))
        else:
            steps += calls


def numbered(name: str, matrices: View) -> dict[str, View]:
    """The matrices of a stack, as `name0`, `name1` and so on. A row becomes a matrix."""
    stack = matrices.turned(0, None, 1) if len(matrices.shape) == 2 else matrices
    return {f"{name}{k}": stack[k] for k in range(stack.shape[0])}


def sums_of(type: DType) -> DType:
    return DType.S32 if type.is_integer else DType.F32
