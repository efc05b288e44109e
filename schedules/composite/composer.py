"""Writing a chain in terms of views: matrix products, and fragments for what lies between them."""

from collections.abc import Mapping
from dataclasses import replace

from tvm import tirx

from tilewright.dsl.compose.composite import Call, CompositeKernel
from tilewright.dsl.compose.views import View
from tilewright.dsl.expr import Tensor, compute
from tilewright.kernels.fragment import Define, ElementwiseOp
from tilewright.problems.attributes import Attributes, Quantizer, SumOp
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.dtypes import DType
from tilewright.problems.places import SHARED, At
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.composite.parts import part
from tilewright.schedules.registry import for_target
from tilewright.targets.machine import Machine

Views = Mapping[str, View]


class Composer(CompositeKernel):
    """Its methods return calls for the schedule to place. One made `alone` takes one thread."""

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        specs = {**problem.inputs, **problem.outputs}
        self.given = {name: View(At(name), spec) for name, spec in specs.items()}
        self._built: dict[tuple[Problem, bool], CompiledModule] = {}

    def room(self, shape: Shape, type: DType, base: str = SHARED) -> View:
        spec = TensorSpec.plain(shape, type)
        return View(self.reserve(spec.nbytes, base), spec)

    def call(self, problem: Problem, views: Views, alone: bool = False) -> Call:
        if (problem, alone) not in self._built:
            machine = replace(self.machine, threads=1) if alone else self.machine
            self._built[problem, alone] = part(for_target(problem, machine.target), machine)
        return Call(self._built[problem, alone], {name: view.at for name, view in views.items()})

    def fragment(
        self, label: str, outputs: Views, inputs: Views, define: Define, alone: bool = False
    ) -> Call:
        """Within one chain, a label must always stand for the same definition."""
        read, written = (tuple((n, v.spec) for n, v in each.items()) for each in (inputs, outputs))
        return self.call(
            ElementwiseOp(label, read, written, (), define), {**inputs, **outputs}, alone
        )

    def copy(self, dst: View, src: View, alone: bool = False) -> Call:
        def define(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {"dst": compute(dst.shape, inputs["src"], "result")}

        return self.fragment("copy", {"dst": dst}, {"src": src}, define, alone)

    def clear(self, dst: View, alone: bool = False) -> Call:
        zeros = compute(dst.shape, lambda *_: tirx.const(0, "float32"), "zeros")
        return self.fragment("clear", {"dst": dst}, {}, lambda _: {"dst": zeros}, alone)

    def product(
        self,
        dst: View,
        src: View,
        wei: View,
        *,
        add: bool = False,
        zero_point: View | None = None,
        packed: bool = False,
        alone: bool = False,
    ) -> Call:
        """`dst = src @ wei`, or `+=`. If `packed`, the image may have a routine to pack wei."""
        views = {"src": src, "wei": wei, "dst": dst}
        views |= {"src_zero_points": zero_point} if zero_point else {}
        attributes = Attributes(
            zero_points=(Quantizer("src", DType.S32, value=0),) * bool(zero_point),
            post_ops=(SumOp(),) * add,
            fpmath=self.problem.attributes.fpmath,
        )
        problem = Matmul(src.spec, dst.spec, wei.spec, None, not packed, attributes=attributes)
        return self.call(problem, views, alone)
