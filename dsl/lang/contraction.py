"""Sums of products: their pattern, and the steps that put them on MMA instructions."""

from tilewright.dsl.cpu.contraction.accumulator import Accumulator
from tilewright.dsl.cpu.contraction.convolution import TiledConvolution
from tilewright.dsl.cpu.contraction.iteration import IterationSpace, Tile
from tilewright.dsl.cpu.contraction.operand import Operand
from tilewright.dsl.cpu.contraction.prefetch import (
    prefetch_next_panel,
    prefetch_next_strip,
    prefetch_pages,
    prefetch_panel,
    prefetch_result,
    prefetch_rows,
)
from tilewright.dsl.cpu.contraction.reads import Read, ReadA, ReadB
from tilewright.dsl.cpu.contraction.steps import Source, TiledContraction
from tilewright.dsl.cpu.intrinsics.vector import lanewise_mma
from tilewright.dsl.cpu.intrinsics.words import word_at, word_of
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.partials import PartialSums, rfactor
from tilewright.dsl.patterns.attention import Attention
from tilewright.dsl.patterns.block_mask import BlockMask, Extreme
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.sparse import SparseProduct
from tilewright.dsl.patterns.window import Slide, Span, conjuncts, slides_of
from tilewright.problems.places import PACKED, PER_THREAD, SHARED

__all__ = [
    "PACKED",
    "PER_THREAD",
    "SHARED",
    "Accumulator",
    "Attention",
    "Axes",
    "BlockMask",
    "Contraction",
    "Extreme",
    "Factor",
    "IterationSpace",
    "Memory",
    "Operand",
    "PartialSums",
    "Read",
    "ReadA",
    "ReadB",
    "Slide",
    "Source",
    "Span",
    "SparseProduct",
    "Tile",
    "TiledContraction",
    "TiledConvolution",
    "conjuncts",
    "lanewise_mma",
    "prefetch_next_panel",
    "prefetch_next_strip",
    "prefetch_pages",
    "prefetch_panel",
    "prefetch_result",
    "prefetch_rows",
    "rfactor",
    "slides_of",
    "word_at",
    "word_of",
]
