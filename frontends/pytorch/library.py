"""A user's operator as a `torch.library` operator, with its derived gradient."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.frontends.custom.nodes import Call
from tilewright.frontends.custom.operator import Operator
from tilewright.frontends.custom.widening import widened
from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import stored_type
from tilewright.frontends.pytorch.eager import Eager
from tilewright.frontends.pytorch.options import BackendOptions
from tilewright.frontends.pytorch.rules import LAYERS, SEVERAL
from tilewright.frontends.pytorch.support import Tensors
from tilewright.frontends.pytorch.symbols import hint
from tilewright.problems import sizes
from tilewright.problems.errors import InputError

_TRACED_SIZES = 1 << 30
_SYMBOLIC = {**sizes.OPERATIONS, "max": torch.sym_max, "min": torch.sym_min}


def registered(operator: Operator, options: Mapping[str, object]) -> Callable[..., Any]:
    if not isinstance(operator, Operator):
        raise InputError(f"register takes what @lang.operator gives, not {type(operator).__name__}")
    name, count, defaults = operator.name, len(operator.tensors), dict(operator.keywords)
    eager = Eager(operator, BackendOptions.of(options))
    numbers = "".join(f", {type(usual).__name__} {key}" for key, usual in defaults.items())
    tensors = ", ".join(f"Tensor {each}" for each in operator.tensors)

    def called(values: Sequence[float]) -> Call:
        return Call(operator, tuple(zip(defaults, values, strict=True)))

    def run(*given: Any) -> Tensors:
        return eager.run(called(given[count:]), given[:count])

    def run_backward(
        inputs: Tensors, diffs: Tensors, wanted: list[bool], *values: float
    ) -> Tensors:
        names = tuple(each for each, wants in zip(operator.tensors, wanted, strict=True) if wants)
        return eager.run(called(values), [*inputs, *(x.contiguous() for x in diffs)], names)

    define = partial(torch.library.custom_op, mutates_args=())
    forward = define(f"tilewright::{name}", run, schema=f"({tensors}{numbers}) -> Tensor[]")
    schema = f"(Tensor[] _inputs, Tensor[] _diffs, bool[] _wanted{numbers}) -> Tensor[]"
    # No operator's own name has a capital.
    backward = define(f"tilewright::{name}Backward", run_backward, schema=schema)

    def save(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.values = inputs[count:]

    def differentiate(ctx: Any, diffs: Tensors) -> tuple[torch.Tensor | None, ...]:
        floats = [diff for diff in diffs if diff is not None and diff.is_floating_point()]
        wanted = ctx.needs_input_grad
        found = iter(backward(list(ctx.saved_tensors), floats, wanted[:count], *ctx.values))
        return tuple(next(found) if wants else None for wants in wanted)

    def translate(graph: Graph, *given: Any) -> Any:
        results = graph.apply(operator, *given[:count], **dict(called(given[count:]).options))
        return next(iter(results.values())) if isinstance(results, dict) else results

    forward.register_fake(lambda *given: _outputs(called(given[count:]), given[:count]))
    backward.register_fake(_gradients)
    forward.register_autograd(differentiate, setup_context=save)
    LAYERS[target := getattr(torch.ops.tilewright, name).default] = translate
    SEVERAL.add(target)

    def function(*tensors: torch.Tensor, **keywords: float) -> Any:
        if len(tensors) != count or any(key not in defaults for key in keywords):
            raise InputError(usage)
        results = forward(*tensors, *(keywords.get(key, usual) for key, usual in defaults.items()))
        return results[0] if len(results) == 1 else tuple(results)

    usage = f"call it as {name}({', '.join([*operator.tensors, *(f'{k}=...' for k in defaults)])})"
    function.__name__, function.__doc__ = name, operator.function.__doc__
    return function


def _gradients(inputs: Tensors, _: Tensors, wanted: list[bool], *values: float) -> Tensors:
    return [x.new_empty(x.shape) for x, wants in zip(inputs, wanted, strict=True) if wants]


def _outputs(call: Call, inputs: Tensors) -> Tensors:
    """Their shapes and types. Each symbol that the expression cannot leave open gets a guard."""
    dims = [[_key(n) for n in x.shape] for x in inputs]
    fixed = {n for keys in dims for n, is_symbol in keys if not is_symbol}
    symbols = [(_key(n), n) for x in inputs for n in x.shape if _key(n)[1]]
    values: dict[Hashable, int] = {key: key[0] for keys in dims for key in keys}
    types = [stored_type(x.dtype) for x in inputs]
    # A symbol that has the value of a fixed size is likely to have to match it.
    varying = sorted((key for key, _ in symbols), key=lambda key: key[0] in fixed)
    problem, known = widened(call, dims, types, values, varying, _TRACED_SIZES)
    named: dict[str, Any] = {}
    for key, symbol in symbols:
        if not isinstance(size := known[key], sizes.Size):
            int(symbol)
            continue
        ((name, declared),) = size.ranges.items()
        bool(symbol == named.setdefault(name, symbol) and symbol >= declared.low)

    def traced(size: int) -> Any:
        return sizes.fold(size, lambda r: named[r.name], lambda op, a, b: _SYMBOLIC[op](a, b))

    specs = problem.outputs.values()
    return [
        inputs[0].new_empty([*map(traced, s.shape)], dtype=getattr(torch, s.dtype.name))
        for s in specs
    ]


def _key(size: int | torch.SymInt) -> tuple[int, bool]:
    """Its value now, and whether it is a symbol. Symbols of one value are taken to be equal."""
    if (value := hint(size)) is None:
        raise InputError("an operator's shapes cannot depend on the values of a tensor")
    return value, isinstance(size, torch.SymInt) and not size.node.expr.is_number
