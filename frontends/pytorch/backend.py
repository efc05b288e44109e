"""`torch.compile(model, backend="tilewright")`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from functorch.compile import make_boxed_func, nop
from torch._dynamo.backends.common import aot_autograd

from tilewright.compiler import compile
from tilewright.deploy.records import FilePath
from tilewright.frontends.pytorch import weights
from tilewright.frontends.pytorch.regions import Region, rewritten
from tilewright.frontends.pytorch.support import Support
from tilewright.problems.errors import InputError

_MOST_SHAPES = 4
"""How many compiled forms of a region are kept. Each has its own packed weights."""


def _usual_database() -> Path | None:
    return path.resolve() if (path := Path("tuning.db")).exists() else None


@dataclass(frozen=True)
class Options:
    """What `torch.compile(options=...)` may hold. `tune` is seconds for each region and shape."""

    db: FilePath | None = field(default_factory=_usual_database)
    tune: float = 0
    threads: int | None = None
    target: str = "host"
    winograd: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> "Options":
        known = [each.name for each in fields(cls)]
        if unknown := set(given or ()) - set(known):
            raise InputError(f"tilewright has no option {min(unknown)!r}; use {', '.join(known)}")
        return cls(**given or {})


def backend(module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Any:
    return traced(module, examples, partial(Runner, options=Options.of(options)))


def traced(
    module: Any,
    examples: Sequence[Any],
    runner: Callable[[Region], Callable[..., Sequence[Any]]],
    inspect: Callable[[Support], None] = lambda _: None,
) -> Any:
    """The model in ATen's operations, with a runner for each region. Gradients stay PyTorch's."""

    def forward(aten_module: Any, _: Any) -> Any:
        nodes = list(aten_module.graph.nodes)
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        arguments = [node for node in nodes if node.op == "placeholder"]
        inspect(support := Support(nodes))
        constants = {arguments[position] for position in static}
        return make_boxed_func(rewritten(aten_module, support, constants, runner).forward)

    return aot_autograd(fw_compiler=forward, bw_compiler=nop)(module, examples)


@dataclass
class _Bound:
    """A region's kernels for one set of weights, by the sizes and strides of the other inputs."""

    state: tuple[int, ...] | None
    calls: dict[object, Callable[[Sequence[Any]], Sequence[Any]]] = field(default_factory=dict)


class Runner:
    """Modules that differ only in their weights share one."""

    def __init__(self, region: Region, options: Options) -> None:
        self._region, self._options = region, options
        self._bound: dict[tuple[int, ...], _Bound] = {}

    def __call__(self, constants: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        where = weights.places(constants)
        form = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs)
        bound = self._bound.get(where)
        if bound and bound.state == weights.state(constants, where) and form in bound.calls:
            return bound.calls[form](inputs)
        with weights.reading(constants):
            where = weights.places(constants)
            state = weights.state(constants, where)
            if where not in self._bound:
                for tensor in constants:
                    weakref.finalize(tensor.untyped_storage(), self._bound.pop, where, None)
            bound = self._bound.setdefault(where, _Bound(state))
            if bound.state != state:
                bound.state, bound.calls = state, {}
            if len(bound.calls) >= _MOST_SHAPES:
                del bound.calls[next(iter(bound.calls))]
            bound.calls[form] = call = self._compiled(constants, inputs)
        return call(inputs)

    def _compiled(
        self, constants: Sequence[Any], inputs: Sequence[Any]
    ) -> Callable[[Sequence[Any]], Sequence[Any]]:
        options = self._options
        problem = self._region.problem(constants, inputs, options.winograd)
        device = self._region.outputs[0].meta["val"].device
        how: dict[str, Any] = {"target": "cuda"}
        if device.type == "cpu":
            how = {"target": options.target, "threads": options.threads or torch.get_num_threads()}
        db = options.db
        if options.tune:
            from tilewright.tuner.tune import tune

            tune(problem, db := db or "tuning.db", time=options.tune, **how)
        given = {f"c{i}": tensor.detach() for i, tensor in enumerate(constants)}
        kernel = compile(problem, db, **how).bind(**{n: given[n] for n in problem.constants})
        read = {f"x{i}": i for i in range(len(inputs)) if f"x{i}" in problem.inputs}
        results = {
            name: partial(
                torch.empty_strided,
                spec.shape,
                spec.layout.strides,
                dtype=node.meta["val"].dtype,
                device=device,
            )
            for (name, spec), node in zip(
                problem.outputs.items(), self._region.outputs, strict=True
            )
        }

        def call(inputs: Sequence[Any]) -> Sequence[Any]:
            outputs = {name: new() for name, new in results.items()}
            kernel(**{name: inputs[i] for name, i in read.items()}, **outputs)
            return list(outputs.values())

        return call
