"""Declarations: what a kernel computes, as tensor expressions that know nothing of configs.

An argument appears as a placeholder of its logical shape and of its *value* type: float32 for
every float up to 32 bits, float64, int32, or uint64 for a seed. Layouts, decoding and the final
rounding are not part of the expression; lowering takes them from the argument's spec.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tvm import te, tirx

from tilewright.dsl.expr import Expr, Tensor, compute, index, is_argument, reduce_axis, type_of
from tilewright.dsl.expr.ragged import Scatter
from tilewright.problems.dtypes import DType
from tilewright.problems.problem import Problem


def value_type(type: DType) -> str:
    if type.is_integer:
        return "uint64" if type is DType.S64 else "int32"
    return "float64" if type is DType.F64 else "float32"


def placeholders(problem: Problem) -> dict[str, Tensor]:
    """A placeholder for each input, under the input's name."""
    return {
        name: te.placeholder([index(size) for size in spec.shape], value_type(spec.type), name)
        for name, spec in problem.inputs.items()
    }


def summed(
    shape: Sequence[int],
    over: Sequence[int],
    term: Callable[[Sequence[Expr], Sequence[Expr]], Expr],
    name: str = "sum",
) -> Tensor:
    """The tensor of `term(at, k)` summed over every `k` within the extents `over`."""
    axes = [reduce_axis(extent, f"k{i}") for i, extent in enumerate(over)]

    def total(*at: Expr) -> Expr:
        value = term(at, [axis.var for axis in axes])
        return tirx.const(0, type_of(value)) if 0 in over else te.sum(value, axis=axes)

    return compute(shape, total, name)


def ordered(results: Iterable[Tensor]) -> list[Tensor]:
    """They and the computed tensors that they need, each after those that it reads."""
    found: list[Tensor] = []

    def visit(tensor: Tensor) -> None:
        if not is_argument(tensor) and tensor not in found:
            for source in tensor.op.input_tensors:
                visit(source)
            found.append(tensor)

    for result in results:
        visit(result)
    return found


@dataclass(frozen=True)
class Declaration:
    """A tensor expression over `placeholders(problem)` for each of the problem's outputs.

    An argument that is updated in place has `scatters` instead, which are made before it is read.
    """

    problem: Problem
    outputs: Mapping[str, Tensor]
    scatters: Sequence[Scatter] = field(default=(), kw_only=True)

    def only(self, *names: str) -> "Declaration":
        """The declaration of just these outputs."""
        return Declaration(self.problem, {name: self.outputs[name] for name in names})

    def tensors(self) -> list[Tensor]:
        """Every computed tensor, each after those that it reads."""
        return ordered(self.outputs.values())

    def script(self) -> str:
        """The expression as plain loops."""
        computed = self.tensors()
        read = (t for tensor in computed for t in tensor.op.input_tensors if is_argument(t))
        loops = te.create_prim_func([*dict.fromkeys(read), *self.outputs.values()]).script()
        first = (f"# if {s.where}: {s.name}{list(s.at)} = {s.value}\n" for s in self.scatters)
        return "".join([*first, loops])
