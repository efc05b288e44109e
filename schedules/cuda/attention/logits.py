"""The function of the scores, as far as it is more than the softmax's own scale."""

from collections.abc import Sequence

from tilewright.dsl.lang import Expr, cuda


class Logits:
    def __init__(self, grid: cuda.Grid, heads: cuda.Heads) -> None:
        self._heads, with_scalars = heads, grid.evaluate.with_scalars
        self._inner = None if heads.before_tanh is None else with_scalars(heads.before_tanh)
        self._outer = with_scalars(heads.scores.epilogue)

    def bias(self, fragments: cuda.Fragments, at: cuda.TileOrigin) -> list[cuda.Registers]:
        """If it is linear: its value at a thread's first score of each row, and its slopes."""
        parts = self._heads.bias or ()
        return [cuda.Registers.of([fragments.value(x, at, i) for i in (0, 2)]) for x in parts]

    def apply(
        self,
        fragments: cuda.Fragments,
        scores: cuda.Registers,
        at: cuda.TileOrigin,
        bias: Sequence[cuda.Registers],
        is_inside: bool = False,
    ) -> list[Expr]:
        """Of a linear bias, the part that a thread's scores of a row share is left out, and given
        back for the softmax. The rest takes one instruction for each. A block that `is_inside`
        the keys starts at a multiple of 8."""
        heads, total = self._heads, self._heads.scores.total
        if self._inner is not None:  # The instruction is within 1.2e-5 of tanh, relatively.
            for i, x in enumerate(fragments.at_each(self._inner, total, scores, at, is_inside)):
                scores[i] = cuda.asm_value("float32", "tanh.approx.f32 %0, %1", x)
        if heads.scale is None:
            for i, logit in enumerate(fragments.at_each(self._outer, total, scores, at, is_inside)):
                scores[i] = logit
        if not bias:
            return []
        offsets, slopes = bias
        for i in range(len(scores)):
            scores[i] += slopes[i // 2 % 2] * float(cuda.fragment_position(i)[1])
        return [*offsets]
