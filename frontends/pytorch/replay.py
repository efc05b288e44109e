"""`mode="reduce-overhead"`: a traced model as one CUDA graph, PyTorch's operations included."""

import threading
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from tilewright.frontends.pytorch.options import tf32_layers
from tilewright.frontends.pytorch.support import Forward, Tensors, is_dense
from tilewright.frontends.pytorch.translate import Node, aten
from tilewright.frontends.pytorch.unfused import UNFUSED
from tilewright.runtime.cuda_graph import GraphCache

_NEEDS_THE_HOST = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def replayed(forward: Forward, nodes: Sequence[Node], weights: Collection[int]) -> Forward:
    """`forward` itself, unless a graph can hold its nodes. `weights` are positions of arguments."""
    used = (node for node in nodes if node.users)  # Attention has unused results on the host.
    values = (node.meta.get("val") for node in used)
    devices = {x.device for x in values if isinstance(x, torch.Tensor)}
    arguments = [node for node in nodes if node.op == "placeholder"]
    others = [i for i in range(len(arguments)) if i not in weights]
    results = list(filter(None, tree_leaves(nodes[-1].args)))
    if (
        [device.type for device in devices] != ["cuda"]
        or not all(_stays_on_device(node) for node in nodes if node.op == "call_function")
        or not all(_can_be_copied(node) for node in (*results, *(arguments[i] for i in others)))
        or _aliases(results, arguments)
    ):
        return forward
    graphs, device = GraphCache[_Replay](), devices.pop()

    def run(*given: torch.Tensor) -> Tensors:
        if torch.cuda.is_current_stream_capturing():
            return forward(*given)
        inputs = (given[i] for i in others)
        key = (
            *[given[i].data_ptr() for i in weights],
            *[(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs],
            tf32_layers(device),
            torch._C._cuda_getCurrentRawStream(device.index),
            threading.get_ident(),
        )
        replay = graphs.get(key, partial(_Replay, forward, given, others, device))
        return replay(given) if replay else forward(*given)

    return run


class _Replay:
    """Weights are read where they lie. Other inputs are copied in, and outputs are copied out."""

    def __init__(
        self, forward: Forward, given: Tensors, others: Sequence[int], device: torch.device
    ) -> None:
        self._graph, self._device = torch.cuda.CUDAGraph(), device
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device):
            self._inputs = {i: given[i].clone() for i in others if torch.is_tensor(given[i])}
            stream = torch.cuda.Stream(device)
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = forward(*(self._inputs.get(i, x) for i, x in enumerate(given)))

    def __call__(self, given: Tensors) -> list[torch.Tensor]:
        for i, tensor in self._inputs.items():
            tensor.copy_(given[i])
        self._graph.replay()
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in self._outputs]


def _stays_on_device(node: Node) -> bool:
    """A replay runs no code of the host's, so a user's operator or a library's solver may fail."""
    if not isinstance(node.target, torch._ops.OperatorBase) or node.target == UNFUSED:
        return True
    return (
        isinstance(node.target, torch._ops.OpOverload)
        and node.target.namespace == "aten"
        and (node.target == aten.index.Tensor or _NEEDS_THE_HOST.isdisjoint(node.target.tags))
        and not any(word in node.target.name() for word in ("linalg", "index_put", "assert"))
        and not any(map(has_free_unbacked_symbols, tree_leaves(node.meta.get("val"))))
    )


def _can_be_copied(node: Node) -> bool:
    """Whether a copy has the same strides."""
    value = node.meta.get("val")
    return not isinstance(value, torch.Tensor) or (
        value.layout == torch.strided and is_dense(value)
    )


def _aliases(results: Sequence[Node], arguments: Sequence[Node]) -> bool:
    """Whether a result shares memory with another, or with an argument."""
    ours, theirs = (
        [torch._C._storage_id(x) for node in each if torch.is_tensor(x := node.meta.get("val"))]
        for each in (results, arguments)
    )
    return len(set(ours) - set(theirs)) < len(ours)
