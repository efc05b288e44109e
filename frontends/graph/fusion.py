"""Which operations share a kernel.

A layer takes the pointwise operations that follow it as post-ops. Any other connected run of
pointwise operations and views becomes one program.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from tilewright.frontends.graph.programs import (
    Program,
    is_costly,
    is_pointwise,
    is_trivial,
    uniform,
)
from tilewright.frontends.graph.rewriting import uses_in
from tilewright.frontends.graph.tensor import VIEWS, Tensor, ancestry, base_of
from tilewright.problems import terms
from tilewright.problems.sizes import typical
from tilewright.problems.terms import Term

_LAYERS = ("conv", "deconv", "matmul")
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
        names = ("wei", "src") if self.head.op in _LAYERS else ()
        for name in ("query", "key") if self.head.options.get("integer_scores") else names:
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


@dataclass
class Fused:
    """Pointwise operations and views as one program. `plain` is the same work, if it is a group."""

    result: Tensor
    program: Program
    plain: Group | None

    @cached_property
    def _numbered(self) -> tuple[Term, list[Tensor]]:
        return self.program.numbered()

    @property
    def term(self) -> Term:
        return self._numbered[0]

    @property
    def is_long(self) -> bool:
        return self.program.length > terms.MOST_TERMS // 2

    def operands(self) -> dict[str, Tensor]:
        return {f"src{i}": tensor for i, tensor in enumerate(self._numbered[1])}


def groups(results: Collection[Tensor]) -> list[Group | Fused]:
    """All that the results need, each after those that it reads."""
    found = _kernels(results)
    needed, waiting = dict[Tensor, Group | Fused](), list(results)
    while waiting:
        if (tensor := waiting.pop()) not in needed:
            group = needed[tensor] = found.get(tensor) or Group(tensor, [])
            waiting += (read := {*group.operands().values()})
            if isinstance(group, Fused) and group.plain:
                group.plain = group.plain if read == {*group.plain.operands().values()} else None
    return [needed[tensor] for tensor in sorted(needed, key=lambda tensor: tensor.number)]


def _kernels(results: Collection[Tensor]) -> dict[Tensor, Group | Fused]:
    """From the results back, a tensor joins the programs that read it, or else gets a kernel."""
    tensors = ancestry(results)
    uses = uses_in(results)
    stored, found = set(map(base_of, results)), dict[Tensor, Group | Fused]()
    readers: dict[Tensor, list[Fused]] = defaultdict(list)

    def note(fused: Fused) -> None:
        for base in map(base_of, fused.program.sources):
            readers[base] += [fused] * all(each is not fused for each in readers[base])

    for tensor in reversed(tensors):
        if tensor not in stored and not readers[tensor]:
            continue
        *tail, head = _run_back_from(tensor, uses)
        while tail and not _hosts(head, tail):
            head = tail.pop()
        group = Group(head, tail[::-1])
        if not is_pointwise(head) or not is_pointwise(tensor):
            found[tensor] = group
            stored.update(map(base_of, group.operands().values()))
            continue
        is_private = tensor not in stored and len(readers[tensor]) == 1
        for reader in list(readers[tensor]):
            if _joins(tensor, reader.result, is_private) and (
                grown := reader.program.inlined(tensor)
            ):
                reader.program = grown
                note(reader)
            else:
                stored.add(tensor)
        if tensor in stored:
            plain = None if head.op == "pointwise" else group
            found[tensor] = fused = Fused(tensor, Program.of(tensor), plain)
            note(fused)
    return found


def _joins(tensor: Tensor, root: Tensor, is_private: bool) -> bool:
    """Whether the kernel of `root` should compute it. Only a trifle is computed more than once."""
    if is_trivial(tensor) or uniform(tensor) is not None:
        return True
    if not is_private or tensor.constant != root.constant:
        return False
    repeats = typical(prod(root.shape)) > typical(prod(tensor.shape))
    return not (repeats and is_costly(tensor))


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
