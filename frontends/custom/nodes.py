"""An operator as a node of a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.frontends.custom.derived import with_constants
from tilewright.frontends.custom.operator import Operator
from tilewright.frontends.graph.tensor import Tensor, made, output_of
from tilewright.problems import tags
from tilewright.problems.custom import Custom
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.tensor import TensorSpec


@dataclass(frozen=True)
class Call:
    """An operator with values for its options, and any `types` that its outputs must have."""

    operator: Operator
    options: tuple[tuple[str, float], ...] = ()
    types: tuple[DType, ...] = ()

    def problem(self, operands: Mapping[str, TensorSpec]) -> Custom:
        """For operands that lie in this order, without any gaps."""
        specs = [operands[name] for name in self.operator.tensors]
        flags = f"--dt={':'.join(s.type for s in specs)} --ddt={':'.join(self.types)}"
        flags += f" --tag={':'.join(tags.write(s.order) for s in specs)}"
        return self.operator.parsed([s.shape for s in specs], flags, dict(self.options))

    def nodes(self, sources: Sequence[Tensor], packed: Sequence[str]) -> dict[str, Tensor]:
        """Its outputs. It packs those of the inputs named in `packed` that are constant."""
        named = dict(zip(self.operator.tensors, sources, strict=True))
        operator = with_constants(self.operator, [n for n in packed if named[n].constant])
        call = Call(operator, self.options, self.types)
        traced = call.problem({n: TensorSpec.plain(x.shape, x.type) for n, x in named.items()})
        spec = next(iter(traced.outputs.values()))
        first = made("operator", spec.shape, spec.type, named, call=call, traced=traced)
        return {name: output_of(first, i) for i, name in enumerate(traced.outputs)}


def applied(
    operator: Operator, inputs: Sequence[Tensor], options: Mapping[str, float]
) -> dict[str, Tensor]:
    if not isinstance(operator, Operator):
        raise InputError(f"apply takes what @lang.operator gives, not {type(operator).__name__}")
    if len(inputs) != len(operator.tensors):
        raise InputError(
            f"{operator.name} takes a tensor for each of {', '.join(operator.tensors)}"
        )
    return Call(operator, tuple(options.items())).nodes(inputs, operator.constants)
