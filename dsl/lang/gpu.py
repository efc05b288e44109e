"""The steps of a schedule for any GPU."""

from tilewright.dsl.gpu.evaluate import Evaluator, is_contiguous
from tilewright.dsl.gpu.grid import Grid
from tilewright.dsl.gpu.groups import GroupedTileScheduler
from tilewright.dsl.gpu.head_gradients import HeadGradients
from tilewright.dsl.gpu.heads import Heads, SequenceHeads
from tilewright.dsl.gpu.loops import Loops, is_constant
from tilewright.dsl.gpu.partial_sums import PartialSums
from tilewright.dsl.gpu.reductions import ThreadReduction, first_step, scaled
from tilewright.dsl.gpu.statements import Registers, bind, greatest, least, loop, select, when, word
from tilewright.dsl.gpu.tiles import TileOrigin, TileScheduler
from tilewright.dsl.patterns.columns import Columns
from tilewright.dsl.patterns.weight_gradient import gradient_slide
from tilewright.dsl.patterns.window import Stencil
from tilewright.targets.sizes import ceil_div

__all__ = [
    "Columns",
    "Evaluator",
    "Grid",
    "GroupedTileScheduler",
    "HeadGradients",
    "Heads",
    "Loops",
    "PartialSums",
    "Registers",
    "SequenceHeads",
    "Stencil",
    "ThreadReduction",
    "TileOrigin",
    "TileScheduler",
    "bind",
    "ceil_div",
    "first_step",
    "gradient_slide",
    "greatest",
    "is_constant",
    "is_contiguous",
    "least",
    "loop",
    "scaled",
    "select",
    "when",
    "word",
]
