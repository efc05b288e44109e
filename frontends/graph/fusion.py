"""Which operations share a kernel: each primitive takes the pointwise ones that follow it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tilewright.frontends.graph.tensor import VIEWS, Tensor, ancestry

_LAYERS = ("conv", "matmul")
_HOSTS = (*_LAYERS, "pool", "softmax", "reduction", "lnorm", "binary", "eltwise")
_COMMUTATIVE = ("add", "mul", "min", "max", "eq", "ne")
_MOST_FUSED = 16


@dataclass(frozen=True)
class Group:
    """A `head` and its `tail`, of which each reads the one before. A view is a group by itself."""

    head: Tensor
    tail: Sequence[Tensor]

    @property
    def result(self) -> Tensor:
        return self.tail[-1] if self.tail else self.head

    @property
    def post_ops(self) -> list[Tensor]:
        """The store rounds for a cast that comes last."""
        return [
            tensor
            for tensor in self.tail
            if tensor.op in ("eltwise", "binary") or (_rounds(tensor) and tensor is not self.result)
        ]

    def operands(self) -> dict[str, Tensor]:
        """What the kernel reads, by the names of its arguments."""
        operands = dict(self.head.sources)
        # Integer activations need integer weights, but not the other way round.
        for name in ("wei", "src") if self.head.op in _LAYERS else ():
            if operands[name].op != "dequantize":
                break
            codes = operands[name].sources.items()
            operands |= {key.replace("src", name): source for key, source in codes}
        for before, tensor in zip([self.head, *self.tail], self.tail, strict=False):
            others = {key: t for key, t in tensor.sources.items() if t is not before}
            if tensor.op == "binary":
                (operands[f"post_op{self.post_ops.index(tensor)}"],) = others.values()
            else:
                operands |= others
        return operands


def groups(results: Collection[Tensor]) -> list[Group]:
    """All that the results need, each group after those that it reads."""
    tensors = ancestry(results)
    uses = Counter([*results, *(s for tensor in tensors for s in tensor.sources.values())])
    needed, found = set(results), []
    for tensor in reversed(tensors):
        if tensor in needed:
            *tail, head = _run_back_from(tensor, uses)
            while tail and not _hosts(head, tail):
                head = tail.pop()
            found.append(Group(head, tail[::-1]))
            needed.update(found[-1].operands().values())
    return found[::-1]


def _run_back_from(tensor: Tensor, uses: Counter[Tensor]) -> Iterator[Tensor]:
    """It, then while that is pointwise, the source that nothing else needs."""
    yield tensor
    for position in range(_MOST_FUSED):
        sources = list(tensor.sources.values())
        ends = tensor.op == "quantize" and position == 0
        if tensor.op not in ("eltwise", "binary", "cast") and not ends:
            return
        commutes = tensor.op == "binary" and tensor.options["alg"] in _COMMUTATIVE
        inner = [
            source
            for source in sources[: 1 + commutes]
            if uses[source] == 1
            and source.op not in (*VIEWS, "input")
            and (source.shape, source.constant) == (tensor.shape, tensor.constant)
        ]
        if not inner:
            return
        yield (tensor := max(inner, key=lambda source: source.number))


def _rounds(tensor: Tensor) -> bool:
    return bool(tensor.options.get("rounds"))


def _hosts(head: Tensor, tail: Sequence[Tensor]) -> bool:
    """Whether the head's kernel can compute the tail, which is given from its end."""
    roundings = (tensor.type for tensor in (head, *tail[1:]) if _rounds(tensor))
    if any(head.op not in _HOSTS or type.bits != 16 for type in roundings):
        return False
    if tail[0].op == "quantize":
        return head.op in _LAYERS
    if head.op == "eltwise":
        return tail[0].type == head.src.type
    return head.op in _HOSTS or all(tensor.op == "cast" for tensor in (head, *tail))
