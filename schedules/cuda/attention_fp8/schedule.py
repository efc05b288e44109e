"""The schedule `attention`, with the scores multiplied in fp8.

A launch first widens the values to f16, which is exact, so that the probabilities keep 11 bits
and not 4. Scales multiply the scores and the result.
"""

from dataclasses import replace
from functools import reduce
from operator import mul

from tilewright.dsl import lang
from tilewright.dsl.lang import cuda
from tilewright.problems.dtypes import DType
from tilewright.schedules.cuda.attention.schedule import attend
from tilewright.schedules.cuda.attention_fp8.space import AttentionFp8Space


def plan(space: AttentionFp8Space, loops: cuda.Loops, c: lang.Config) -> None:
    heads = loops.attention(space.inner.packed)
    output = replace(heads.output, b=widened(loops, heads.output.b, DType.F16))
    scores = heads.scores
    if scales := lang.multipliers(scores.epilogue, scores.total):  # One product then does for all.
        scores = replace(scores, epilogue=scores.total * reduce(mul, scales))
    heads = replace(heads, scores=scores, output=output)
    attend(space.inner, loops, c, heads, loops.place("query").spec.type)


def widened(loops: cuda.Loops, factor: lang.Factor, type: DType) -> lang.Factor:
    """The factor, read from a copy of its argument that has the same layout and a wider type."""
    if factor.type in (type, None):  # What is computed is copied as it is loaded.
        return factor
    tensor, at = factor.source()
    copy = lang.compute(lang.shape(tensor), tensor, f"wide_{tensor.name}")
    place = loops.allocate(replace(loops.place(tensor).spec, type=type))
    loops.store_elements(copy, place, vectors=4)
    loops.places[copy] = place
    return replace(factor, quantized=copy(*at), type=type)
