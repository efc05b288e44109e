"""The language: all that a schedule may take from the compiler, be it built in or a user's.

`tilewright.lang` is this, and the three names by which users register what they write.
"""

from tilewright.dsl.cpu.contraction.accumulator import Accumulator
from tilewright.dsl.cpu.contraction.convolution import TiledConvolution
from tilewright.dsl.cpu.contraction.iteration import IterationSpace, Tile
from tilewright.dsl.cpu.contraction.operand import Operand
from tilewright.dsl.cpu.contraction.prefetch import (
    prefetch_next_panel,
    prefetch_panel,
    prefetch_result,
    prefetch_rows,
)
from tilewright.dsl.cpu.contraction.reads import Read, ReadA, ReadB
from tilewright.dsl.cpu.contraction.steps import Source, TiledContraction
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.intrinsics.vector import lanewise_dot
from tilewright.dsl.cpu.intrinsics.words import word_at, word_of
from tilewright.dsl.cpu.loops import Loops
from tilewright.dsl.cpu.memory import LINE
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.cpu.stream.walk import variables_for
from tilewright.dsl.cpu.transpose import Transpose
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    all_of,
    element,
    guarded,
    index,
    inline,
    is_reduction,
    map_reads,
    substitute,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.operators import (
    Intrinsic,
    absolute,
    compute,
    constant,
    erf,
    exp,
    llvm,
    log,
    maximum,
    minimum,
    real,
    reduce,
    shape,
    sqrt,
    tanh,
    where,
)
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.window import Slide, Span
from tilewright.runtime.config import Config

__all__ = [
    "LINE",
    "Accumulator",
    "Axes",
    "Axis",
    "Config",
    "Contraction",
    "Declaration",
    "Dim",
    "Expr",
    "Factor",
    "Intrinsic",
    "IterationSpace",
    "Loops",
    "Operand",
    "Plan",
    "Read",
    "ReadA",
    "ReadB",
    "Slide",
    "Source",
    "Span",
    "Stage",
    "Tensor",
    "Tile",
    "TiledContraction",
    "TiledConvolution",
    "Transpose",
    "Var",
    "absolute",
    "all_of",
    "compute",
    "constant",
    "element",
    "erf",
    "exp",
    "extents_of",
    "guarded",
    "index",
    "inline",
    "is_reduction",
    "lanewise_dot",
    "llvm",
    "log",
    "map_reads",
    "maximum",
    "minimum",
    "prefetch_next_panel",
    "prefetch_panel",
    "prefetch_result",
    "prefetch_rows",
    "real",
    "reduce",
    "shape",
    "sqrt",
    "substitute",
    "tanh",
    "variables",
    "variables_for",
    "where",
    "word_at",
    "word_of",
]
