"""A user's operator around one sum of products.

passes for the other reductions that the sum or its epilogue reads
the GEMM schedule, with the epilogue fused if each result reads only its own sum
otherwise, passes from the stored sums to the outputs
"""

from tilewright.dsl import lang
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.stock import StockContractionSpace


def plan(space: StockContractionSpace, loops: lang.Loops, c: lang.Config) -> lang.Plan:
    return gemm.plan(space.inner, loops, c)
