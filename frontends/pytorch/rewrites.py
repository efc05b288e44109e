"""Changes to a traced model that keep its meaning, and let more of it into fewer kernels."""

import operator
from collections.abc import Callable
from contextlib import suppress

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import LocalSource
from torch._dynamo.symbolic_convert import TensorifyState

from tilewright.frontends.pytorch.symbols import converted, holders, symbols_in
from tilewright.frontends.pytorch.translate import Node, aten
from tilewright.problems.errors import UnsupportedError

_Call = tuple[Callable[..., object], tuple[object, ...]]


def is_dynamic() -> bool:
    """Whether the model that is being traced was compiled with `dynamic=True`."""
    return not torch._dynamo.config.assume_static_by_default


def fix_floats(module: torch.fx.GraphModule) -> None:
    """Under `dynamic=True`, Dynamo makes a tensor of every float that a model reads, such as a
    norm's epsilon. Have it trace again with those as constants, save for the call's arguments."""
    given = (node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder"))
    numbers = (
        each.fake_tensor.item_memo
        for each in given
        if each and each.pass_arg_as_tensor and not isinstance(each.source, LocalSource)
    )
    names = [str(x.node._expr) for x in numbers if isinstance(x, torch.SymFloat)]
    if is_dynamic() and not all(map(TensorifyState.should_specialize, names)):
        for name in names:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


def simplify(graph: torch.fx.Graph) -> None:
    """In a graph of ATen's operations."""
    for node in graph.nodes:
        if call := _slice(node) or _size(node):
            with graph.inserting_before(node):
                simpler = graph.call_function(*call)
            node.replace_all_uses_with(simpler, propagate_meta=True)
            _erase_unused(node)


def _slice(node: Node) -> _Call | None:
    """A piece of a split."""
    splits = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
    if node.target is not operator.getitem or node.args[0].target not in splits:
        return None
    split, position = node.args
    if split.target == aten.unbind.int:
        return aten.select.int, (*(*split.args, 0)[:2], position)
    x, _, dim = (*split.args, 0)[:3]
    lengths = [piece.shape[dim] for piece in split.meta["val"][: position + 1]]
    if not all(isinstance(length, int) for length in lengths):
        return None
    return aten.slice.Tensor, (x, dim, sum(lengths[:-1]), sum(lengths))


def _size(node: Node) -> _Call | None:
    """A dimension from the model's arguments, so that no region must end to show its tensor."""
    if node.target != aten.sym_size.int:
        return None
    traced, symbols, given = node.meta["val"], symbols_in([node]), holders(node.graph)

    def size(*values: int) -> int:
        return converted(traced, dict(zip(symbols, values, strict=True)))

    with suppress(KeyError, UnsupportedError):
        size(*(given[symbol].meta["val"].node.hint for symbol in symbols))
        return size, tuple(given[symbol] for symbol in symbols)
    return None


def _erase_unused(node: Node) -> None:
    if not (node.users or node.is_impure() or node._erased):
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_unused(source)
