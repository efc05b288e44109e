"""Writing a composite kernel over views: matrix products, and the elementwise ops between them."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from tilewright.dsl.lang import (
    Call,
    CompositeKernel,
    Config,
    Declaration,
    Program,
    Tensor,
    View,
    compute,
    constant,
)
from tilewright.kernels.fragment import Define, ElementwiseOp
from tilewright.problems.attributes import Attributes, Quantizer, SumOp
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.dtypes import DType
from tilewright.problems.places import SHARED, At
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.runtime import module_cache
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.registry import default_config, for_target, steps_version
from tilewright.targets.machine import Machine

Views = Mapping[str, View]
Scheduler = Callable[[Problem, Machine, Config, Declaration | None], Program]


class Composer(CompositeKernel):
    """What a composite schedule is given. It has a view of each of its `arguments`.

    Its methods return calls for the schedule to place. One that is made `alone` takes one thread.
    """

    def __init__(self, problem: Problem, machine: Machine, schedule: Scheduler) -> None:
        super().__init__(problem, machine)
        self._schedule = schedule
        specs = {**problem.inputs, **problem.outputs}
        self.arguments = {name: View(At(name), spec) for name, spec in specs.items()}
        self._built: dict[tuple[Problem, bool], CompiledModule] = {}

    def allocate(self, shape: Shape, type: DType, scope: str = SHARED) -> View:
        spec = TensorSpec.plain(shape, type)
        return View(self.reserve(spec.nbytes, scope), spec)

    def build(
        self,
        problem: Problem,
        config: Config | None = None,
        declared: Declaration | None = None,
        alone: bool = False,
    ) -> CompiledModule:
        """A kernel to call, by default untuned, with symbols that no other has.

        It computes what is `declared`, by default the problem's own declaration.
        """
        machine = replace(self.machine, threads=1) if alone else self.machine
        chosen = config or default_config(problem, machine)
        script = (
            declared.script() if declared else str(steps_version(problem, machine, chosen) or "")
        )
        identity = module_cache.identity(problem, machine, chosen) + script
        prefix = f"_part{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

        def compile() -> CompiledModule:
            return self._schedule(problem, machine, chosen, declared).compile(chosen, prefix)

        return module_cache.remembered(f"object{script}", problem, machine, chosen, compile)

    def call(self, problem: Problem, views: Views, alone: bool = False) -> Call:
        if (problem, alone) not in self._built:
            self._built[problem, alone] = self.build(
                for_target(problem, self.machine.target), alone=alone
            )
        return Call(self._built[problem, alone], {name: view.at for name, view in views.items()})

    def elementwise(
        self, label: str, outputs: Views, inputs: Views, define: Define, alone: bool = False
    ) -> Call:
        """The outputs that `define` declares. In one kernel, a label stands for one definition."""
        read, written = (tuple((n, v.spec) for n, v in each.items()) for each in (inputs, outputs))
        return self.call(
            ElementwiseOp(label, read, written, (), define), {**inputs, **outputs}, alone
        )

    def copy(self, dst: View, src: View, alone: bool = False) -> Call:
        def define(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {"dst": compute(dst.shape, inputs["src"], "result")}

        return self.elementwise("copy", {"dst": dst}, {"src": src}, define, alone)

    def clear(self, dst: View, alone: bool = False) -> Call:
        zeros = compute(dst.shape, lambda *_: constant(0, "float32"), "zeros")
        return self.elementwise("clear", {"dst": dst}, {}, lambda _: {"dst": zeros}, alone)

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
        """`dst = src @ wei`, or `+=`. If `packed`, the module may have a routine to pack wei."""
        views = {"src": src, "wei": wei, "dst": dst}
        views |= {"src_zero_points": zero_point} if zero_point else {}
        attributes = Attributes(
            zero_points=(Quantizer("src", DType.S32, value=0),) * bool(zero_point),
            post_ops=(SumOp(),) * add,
            fpmath=self.problem.attributes.fpmath,
        )
        problem = Matmul(src.spec, dst.spec, wei.spec, None, not packed, attributes=attributes)
        return self.call(problem, views, alone)
