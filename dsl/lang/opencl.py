"""The steps for the matrix units of Intel's GPUs. Those of `lang.gpu` serve there too."""

from tilewright.dsl.opencl.dpas import Dpas, Sums
from tilewright.dsl.opencl.loops import Loops
from tilewright.dsl.opencl.operands import Operand

__all__ = ["Dpas", "Loops", "Operand", "Sums"]
