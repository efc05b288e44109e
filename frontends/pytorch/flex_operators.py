"""The operators that stand for one call of `flex_attention`.

As in Inductor's kernels, a query sees all of the blocks that its `BlockMask` lists as full, and in
the others that it lists, those keys that `mask_mod` lets it see.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from tvm import tirx

from tilewright.dsl import lang
from tilewright.dsl.expr import Expr, expect
from tilewright.frontends.custom.derived import derived
from tilewright.frontends.custom.nodes import Call
from tilewright.frontends.custom.operator import operator
from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor
from tilewright.frontends.pytorch.modifiers import Modifier
from tilewright.problems import sizes
from tilewright.targets.sizes import ceil_div


@operator()
def flex_attention(query: lang.Tensor, key: lang.Tensor, value: lang.Tensor) -> lang.Tensor:
    """The others are derived from it."""
    return lang.attention(query, key, value)


@dataclass(frozen=True)
class _States:
    """For each block, of so many `keys`: 2 if it is full, 1 if it is mixed, or else 0."""

    keys: int

    def __call__(self, **given: lang.Tensor) -> lang.Tensor:
        key, *lists = given.values()
        counts, indices = lists[::2], lists[1::2]

        def state(*at: Expr) -> Expr:
            *rows, block, n = at
            found = (
                (n < lang.take(count, *rows)) & (lang.take(listed, *rows, n) == block)
                for count, listed in zip(counts, indices, strict=True)
            )
            each = (lang.cast(is_it, "int32") * (i + 1) for i, is_it in enumerate(found))
            return reduce(tirx.Max, each)

        shape = *lang.shape(counts[0]), ceil_div(lang.shape(key)[2], self.keys)
        longest = reduce(sizes.larger, (lang.shape(listed)[3] for listed in indices))
        return lang.reduce(shape, longest, state, "max")


@dataclass(frozen=True)
class _Variant:
    """Of query, key and value, what each modifier captures, and with `blocks` their `_States`."""

    score: Modifier
    mask: Modifier
    scale: float
    blocks: tuple[int, ...] | None
    order: tuple[int, ...]

    @property
    def __wrapped__(self) -> object:
        """What an error names as its source."""
        return flex_attention.function

    def __call__(self, **given: lang.Tensor) -> lang.Tensor:
        q, k, v, *others = given.values()
        (samples, *rows), keys = lang.shape(q)[:3], lang.shape(k)[2]
        first, second = len(self.score.parameters) - 5, len(self.mask.parameters) - 4

        def extents(at: Sequence[Expr]) -> dict[lang.Var, int]:
            return dict(zip((expect(i, lang.Var) for i in at), (samples, *rows, keys), strict=True))

        def score(x: Expr, *at: Expr) -> Expr:
            return self.score([x, *at, *others[:first]], extents(at))

        def mask(*at: Expr) -> Expr:
            seen = self.mask([*at, *others[first : first + second]], extents(at))
            if self.blocks is None:
                return seen
            states, places = others[-1], (*at[:2], at[2] // self.blocks[0], at[3] // self.blocks[1])
            own = (0 if n == 1 else i for i, n in zip(places, lang.shape(states), strict=True))
            state = lang.take(states, *own)
            return tirx.Or(state > 1, tirx.all(state > 0, lang.cast(seen, "bool")))

        def for_each_sample(x: lang.Tensor) -> lang.Tensor:
            count, *rest = lang.shape(x)
            return lang.compute((samples, *rest), lambda _, *at: x[0, *at]) if count == 1 else x

        y = lang.attention(q, for_each_sample(k), for_each_sample(v), score, mask, self.scale)
        shape = [lang.shape(y)[d] for d in self.order]
        return lang.compute(shape, lambda *at: y(*(at[self.order.index(d)] for d in range(4))))


def block_states(key: Tensor, lists: Sequence[Tensor], keys: int) -> Tensor:
    return _applied(_States(keys), "blocks", [key, *lists], "elementwise")


def attended(
    g: Graph,
    tensors: Sequence[Tensor],
    score: torch.fx.GraphModule,
    mask: torch.fx.GraphModule,
    scale: float,
    blocks: tuple[int, ...] | None,
    order: tuple[int, ...],
) -> Tensor:
    variant = _Variant(Modifier.of(score), Modifier.of(mask), scale, blocks, order)
    result = _applied(variant, "variant", tensors, "attention")
    return g.permute(result, [order.index(d) for d in range(4)])


def _applied(
    function: _States | _Variant, kind: str, tensors: Sequence[Tensor], form: str
) -> Tensor:
    names = [f"operand{i}" for i in range(len(tensors))]
    made = derived(flex_attention, f"{kind}{len(names)}", function, names, form)
    return Call(made).nodes(tensors, ())["dst"]
