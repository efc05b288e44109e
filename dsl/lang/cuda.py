"""The steps of a schedule for an NVIDIA GPU: those of `lang.gpu`, and more."""

from tilewright.dsl.cuda.async_copy import AsyncOperand, AsyncPipeline
from tilewright.dsl.cuda.cluster import cluster_reduce
from tilewright.dsl.cuda.epilogue import Epilogue
from tilewright.dsl.cuda.fragment_mask import FragmentMask
from tilewright.dsl.cuda.fragments import Fragments
from tilewright.dsl.cuda.grid import WARPGROUP, Grid
from tilewright.dsl.cuda.loops import Loops
from tilewright.dsl.cuda.operand_pair import OperandPair
from tilewright.dsl.cuda.operands import Operand
from tilewright.dsl.cuda.pipeline import (
    OrderedBarrier,
    Pipeline,
    PipelineState,
    TmaPipeline,
    WarpSpecialization,
    init_pipelines,
)
from tilewright.dsl.cuda.ptx import run as asm
from tilewright.dsl.cuda.ptx import value as asm_value
from tilewright.dsl.cuda.stream_k import StreamKScheduler
from tilewright.dsl.cuda.tile_queue import TileQueue
from tilewright.dsl.cuda.tma import bulk_copy
from tilewright.dsl.cuda.tokens import TokenOperand, clear_lines
from tilewright.dsl.cuda.warp_mma import WarpMma, WarpTile
from tilewright.dsl.cuda.wgmma import Descriptor, Wgmma, fragment_origin, fragment_position
from tilewright.dsl.gpu.evaluate import Evaluator, is_contiguous
from tilewright.dsl.gpu.groups import GroupedTileScheduler
from tilewright.dsl.gpu.head_gradients import HeadGradients
from tilewright.dsl.gpu.heads import Heads, SequenceHeads
from tilewright.dsl.gpu.loops import is_constant
from tilewright.dsl.gpu.partial_sums import PartialSums
from tilewright.dsl.gpu.reductions import ThreadReduction, first_step, scaled
from tilewright.dsl.gpu.statements import Registers, bind, greatest, least, loop, select, when, word
from tilewright.dsl.gpu.tiles import TileOrigin, TileScheduler
from tilewright.dsl.patterns.columns import Columns
from tilewright.dsl.patterns.weight_gradient import gradient_slide
from tilewright.dsl.patterns.window import Stencil
from tilewright.targets.sizes import ceil_div

__all__ = [
    "WARPGROUP",
    "AsyncOperand",
    "AsyncPipeline",
    "Columns",
    "Descriptor",
    "Epilogue",
    "Evaluator",
    "FragmentMask",
    "Fragments",
    "Grid",
    "GroupedTileScheduler",
    "HeadGradients",
    "Heads",
    "Loops",
    "Operand",
    "OperandPair",
    "OrderedBarrier",
    "PartialSums",
    "Pipeline",
    "PipelineState",
    "Registers",
    "SequenceHeads",
    "Stencil",
    "StreamKScheduler",
    "ThreadReduction",
    "TileOrigin",
    "TileQueue",
    "TileScheduler",
    "TmaPipeline",
    "TokenOperand",
    "WarpMma",
    "WarpSpecialization",
    "WarpTile",
    "Wgmma",
    "asm",
    "asm_value",
    "bind",
    "bulk_copy",
    "ceil_div",
    "clear_lines",
    "cluster_reduce",
    "first_step",
    "fragment_origin",
    "fragment_position",
    "gradient_slide",
    "greatest",
    "init_pipelines",
    "is_constant",
    "is_contiguous",
    "least",
    "loop",
    "scaled",
    "select",
    "when",
    "word",
]
