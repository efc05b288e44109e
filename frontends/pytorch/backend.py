"""`torch.compile(model, backend="tilewright")`."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from functorch.compile import make_boxed_func, nop
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from tilewright.frontends.pytorch.flex import restate_flex_attention
from tilewright.frontends.pytorch.masks import drop_idle_masks, share_masks
from tilewright.frontends.pytorch.options import BackendOptions
from tilewright.frontends.pytorch.regions import Region, rewritten
from tilewright.frontends.pytorch.replay import replayed
from tilewright.frontends.pytorch.rewrites import fix_floats, simplify
from tilewright.frontends.pytorch.runner import RegionRunner
from tilewright.frontends.pytorch.support import Forward, Support, Tensors
from tilewright.frontends.pytorch.unfused import keep_attention_whole


def backend(
    module: torch.fx.GraphModule,
    examples: Tensors,
    options: Mapping[str, object] | None = None,
    mode: str = "default",
) -> object:
    chosen = BackendOptions.of(options, mode)
    return traced(module, examples, chosen, partial(RegionRunner, options=chosen))


def traced(
    module: torch.fx.GraphModule,
    examples: Tensors,
    options: BackendOptions,
    runner: Callable[[Region], Forward],
    inspect: Callable[[Support], None] = lambda _: None,
) -> object:
    """The model in ATen's operations, with a runner for each region. Gradients stay PyTorch's."""

    def forward(aten_module: torch.fx.GraphModule, _: object) -> object:
        share_masks(aten_module.graph)
        restate_flex_attention(aten_module)
        simplify(aten_module.graph)
        nodes = list(aten_module.graph.nodes)
        about = torch._guards.TracingContext.get().fw_metadata
        static = set(about.static_input_indices) - set(about.mutated_inp_runtime_indices)
        arguments = [node for node in nodes if node.op == "placeholder"]
        inspect(support := Support(nodes, options))
        constants = {arguments[i] for i in static if not has_free_symbols(arguments[i].meta["val"])}
        run = rewritten(aten_module, support, constants, runner).forward
        weights = {i for i in static if arguments[i] in constants}
        # A graph could outlive the packed weights that `freeze` keeps.
        replays = options.replay and not options.freeze
        return make_boxed_func(replayed(run, nodes, weights) if replays else run)

    fix_floats(module)
    drop_idle_masks(module)
    keep_attention_whole(module)
    return aot_autograd(fw_compiler=forward, bw_compiler=nop)(module, examples)
