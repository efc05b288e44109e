"""One step of a recurrent cell as calls: a parallel region for each product and its equations.

for each block of columns, shared among threads:
    z[gate] = state @ weights[gate][:, block]
    the equations up to the next product, on that block, while it is in the cache

An equation whose result has no memory is inlined into those that read it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tilewright.dsl.lang import (
    Call,
    Each,
    Expr,
    Slice,
    Switch,
    Tensor,
    View,
    broadcast,
    compute,
    real,
)
from tilewright.kernels.rnn_cells import Cell, Equations, GateProduct
from tilewright.problems.dtypes import DType
from tilewright.problems.places import PACKED, Count, Formula
from tilewright.schedules.composite.composer import Composer, Views

Operands = Callable[[GateProduct], tuple[View, View, View]]
"""A product's result [n, batch, width], its A [batch, K] and its weights [n, K, width]."""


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
        return real(value) * (self.src_scales * self.__getattr__(scales))


class Steps:
    """Their kernels each take one thread if there are several `blocks`, or if they run `alone`."""

    def __init__(self, kernel: Composer, blocks: int, alone: bool = False) -> None:
        self.kernel, self.blocks, self._alone = kernel, blocks, alone or blocks > 1
        self._block: Count = Formula("block") if blocks > 1 else 0
        self._packed: dict[tuple[View, int], Call] = {}
        names = ("src_scales", "src_zero_points", "projection_scales", "alpha")
        self._scales = {name: kernel.arguments[name] for name in names if name in kernel.arguments}

    def run(self, cell: Cell, views: Views, operands: Operands) -> None:
        known: Equations = {}
        region: list[Call] = []
        for entry in cell:
            if isinstance(entry, GateProduct):
                self._share(self.kernel.run, region)
                region = [self._product(*operands(entry))]
                continue
            known = {**known, **entry}
            if stored := [name for name in entry if name in views]:
                cut = {
                    name: self._columns(view) for name, view in {**self._scales, **views}.items()
                }
                region.append(self._equations(known, stored, cut, alone=self._alone))
        self._share(self.kernel.run, region)

    @contextmanager
    def repeated(self, counter: Formula, count: int) -> Iterator[None]:
        """The steps that are `run` inside it become the body of a loop."""
        start = len(self.kernel.run)
        yield
        body = [step for step in self.kernel.run[start:] if not isinstance(step, Switch)]
        self.kernel.run[start:] = [Each(counter, count, body)]

    def convert(self, dst: View, *terms: View) -> None:
        """`dst` = the sum of the terms, any of which may be quantized."""
        views = {f"term{i}": term for i, term in enumerate(terms)}
        total = {"dst": lambda v: sum((getattr(v, name) for name in list(views)[1:]), v.term0)}
        lead = [None] * (len(dst.shape) - 2)
        scales = {
            n: v.transposed(*lead, 0, 1) for n, v in self._scales.items() if n.startswith("src")
        }
        self.kernel.run.append(self._equations(total, ["dst"], {**views, **scales, "dst": dst}))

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
        return self.kernel.elementwise(", ".join(names), outputs, inputs, define, alone)

    def _product(self, result: View, a: View, weights: View) -> Call:
        """Weights are packed for the first step that reads them."""
        call = self.kernel.product(
            self._columns(result),
            a.transposed(None, 0, 1),
            self._columns(weights),
            zero_point=self._scales.get("src_zero_points"),
            packed=True,
            alone=self._alone,
        )
        if call.module.pack is None:
            return call
        if (key := (weights, id(call.module))) not in self._packed:
            packing, self._packed[key] = self.kernel.packed(call, PACKED, self._block, self.blocks)
            self._share(self.kernel.pack, packing)
        return replace(call, where={**call.where, PACKED: self._packed[key].where[PACKED]})

    def _columns(self, view: View) -> View:
        *outer, width = view.shape
        if width == 1:
            return view
        size = width // self.blocks
        return view[(*(slice(None) for _ in outer), Slice(self._block * size, size))]

    def _share(self, steps: list[Call | Each | Switch], calls: Sequence[Call]) -> None:
        if isinstance(self._block, Formula) and calls:
            threads = min(self.blocks, self.kernel.machine.threads)
            steps.append(Each(self._block, self.blocks, calls, threads))
        else:
            steps += calls


def numbered(name: str, matrices: View) -> dict[str, View]:
    """The matrices of a stack, as `name0`, `name1` and so on. A row becomes a matrix."""
    stack = matrices.transposed(0, None, 1) if len(matrices.shape) == 2 else matrices
    return {f"{name}{k}": stack[k] for k in range(stack.shape[0])}


def sums_of(type: DType) -> DType:
    return DType.S32 if type.is_integer else DType.F32
