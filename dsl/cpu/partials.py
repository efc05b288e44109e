"""The results of each run of a sum that threads share, kept until a last phase adds them up."""

import operator
from functools import reduce

from tvm import te

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.expr import Expr, index, read
from tilewright.dsl.expr.declaration import value_type
from tilewright.problems.dtypes import DType
from tilewright.problems.places import SHARED
from tilewright.problems.tensor import Shape, TensorSpec


class Partials:
    """A tensor in scratch memory, whose first dimension counts the runs.

    It holds integers if they are `exact`, and otherwise floats as wide as `total`.
    """

    name = "partials"

    def __init__(self, memory: Memory, shape: Shape, total: Expr, exact: bool = False) -> None:
        self.type = DType.S32 if exact else DType.F64 if total.ty.dtype == "float64" else DType.F32
        self._runs = shape[0]
        memory.keep(self.name, TensorSpec.plain(shape, self.type), SHARED)
        self._tensor = te.placeholder(list(map(index, shape)), value_type(self.type), self.name)

    def added(self, *at: Expr) -> Expr:
        """One result: its runs, added in order."""
        return reduce(operator.add, (read(self._tensor, run, *at) for run in range(self._runs)))
