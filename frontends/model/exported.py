"""From a program that `torch.export` made to a model, by the rules of the PyTorch back end."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from tilewright.frontends.graph.tensor import Tensor
from tilewright.frontends.model import archive
from tilewright.frontends.model.assembly import Array, Assembly
from tilewright.frontends.model.dimensions import GivenSizes, require_all
from tilewright.frontends.pytorch.rewrites import simplify
from tilewright.frontends.pytorch.symbols import Binding, converted
from tilewright.frontends.pytorch.translate import Node, rule_for, translated
from tilewright.problems import sizes, values
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model
from tilewright.runtime.portable.tensors import numpy_type, to_numpy

_LOST = object()
"""The value of a node that comes after one that could not be imported."""


def imported(source: Path | ExportedProgram, given: GivenSizes, assembly: Assembly) -> Model:
    program: ExportedProgram = archive.read(source) if isinstance(source, Path) else source
    names = list(_output_names(program))
    ranges = _ranges(program, given, assembly)
    program = _decomposed(program)
    binding = _binding(program, ranges)
    found: dict[Node, Any] = dict(_arguments(program, assembly, binding))
    *_, last = program.graph.nodes
    results = []
    for spec, node in zip(program.graph_signature.output_specs, last.args[0], strict=True):
        if spec.kind != OutputKind.USER_OUTPUT:
            assembly.lacks("a write to an input or a buffer", spec.target)
        else:
            results.append(node)
    outputs = {name: node for name, node in zip(names, results, strict=True) if node is not None}
    for node in _needed(
        program.graph, [n for n in outputs.values() if isinstance(n, torch.fx.Node)]
    ):
        if node not in found:
            found[node] = _value(node, found, assembly, binding)
    assembly.check()
    if odd := [name for name, node in outputs.items() if not isinstance(found.get(node), Tensor)]:
        raise UnsupportedError(f"the output {odd[0]!r} is empty, or no tensor")
    return assembly.model({name: (found[n], _type(n.meta["val"])) for name, n in outputs.items()})


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """A copy without writes in place, in the operations that have rules, where there is a way."""
    table = {
        op: way for op, way in torch.export.default_decompositions().items() if not rule_for(op)
    }
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = program.run_decompositions(table)
    simplify(program.graph)
    return program


def _output_names(program: ExportedProgram) -> Iterator[str]:
    """The keys and positions that lead to each, as in `logits`, `output.0` or `states.2`."""
    nest = program.call_spec.out_spec
    paths, _ = pytree.tree_flatten_with_path(nest.unflatten(range(nest.num_leaves)))
    for path, _ in paths:
        keys = [astuple(key)[0] for key in path]
        is_named = keys and isinstance(keys[0], str)
        yield ".".join(map(str, keys if is_named else ["output", *keys]))


def _inputs(program: ExportedProgram) -> dict[str, torch.Tensor]:
    given = program.graph_signature.user_inputs
    traced = {n.name: n.meta.get("val") for n in program.graph.find_nodes(op="placeholder")}
    return {name: x for name, x in traced.items() if name in given and isinstance(x, torch.Tensor)}


def _symbols(program: ExportedProgram) -> Iterator[tuple[str, Any, torch.SymInt]]:
    """Each place of a symbol in the inputs, such as `input_ids.1`, with the size that holds it."""
    for name, x in _inputs(program).items():
        for dim, size in enumerate(x.shape):
            for symbol in sorted(free_symbols(size), key=str):
                yield f"{name}.{dim}", symbol, size


def _ranges(program: ExportedProgram, given: GivenSizes, assembly: Assembly) -> dict[str, int]:
    """The size for the symbol at each place. One that is not given has the program's own range."""
    places: dict[Any, list[str]] = {}
    names: dict[Any, str] = {}
    for place, symbol, size in _symbols(program):
        places.setdefault(symbol, []).append(place)
        shapes = size.node.shape_env
        sources = (each.name for each in shapes.var_to_sources.get(symbol, ()))
        own = next(filter(None, map(shapes.source_name_to_debug_name.get, sources)), None)
        names.setdefault(symbol, own if own and own.isidentifier() else place)
    # A file does not keep the names of its dimensions.
    batch = [symbol for symbol, at in places.items() if at[0].endswith(".0")]
    length = [symbol for symbol in places if symbol not in batch]
    length = [s for s in length if "input_ids.1" in places[s]] or length
    for usual, alike in (("batch", batch), ("length", length)):
        if len(alike) == 1 and "." in names[alike[0]] and usual not in names.values():
            names[alike[0]] = usual
    dimensions = {names[symbol]: [*at, str(symbol)] for symbol, at in places.items()}
    found = assembly.matched(dimensions, given)
    for symbol, name in names.items():
        allowed = program.range_constraints[symbol]
        # PyTorch's ranges begin at 2 only because it traces 0 and 1 apart.
        low = int(allowed.lower) if allowed.lower > 2 else 0
        high = int(min(allowed.upper, sizes.MOST))
        if name not in found and high < sizes.MOST:
            found[name] = sizes.Size(assembly.identifier(name), max(low, 1), high)
        if (
            not low
            <= sizes.least(found.get(name, low))
            <= sizes.greatest(found.get(name, low))
            <= high
        ):
            raise InputError(f"{name!r} was exported for {low} to {high}; stay within that range")
    require_all(dimensions, found)
    shared = Counter(place for at in places.values() for place in at)
    return {min(places[s], key=shared.__getitem__): found[name] for s, name in names.items()}


def _binding(program: ExportedProgram, ranges: Mapping[str, int]) -> Binding:
    return {symbol: ranges[place] for place, symbol, _ in _symbols(program) if place in ranges}


def _arguments(
    program: ExportedProgram, assembly: Assembly, binding: Binding
) -> Iterator[tuple[Node, object]]:
    weights, nodes = {**program.state_dict, **program.constants}, program.graph.nodes
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=False):
        traced = node.meta.get("val")
        with values.context(spec.target or node.name):
            if isinstance(traced, torch.SymInt):
                raise UnsupportedError("a number that changes is no input; pass a tensor")
            if not isinstance(traced, torch.Tensor):
                yield node, traced
            elif spec.kind == InputKind.USER_INPUT:
                shape = [converted(size, binding) for size in traced.shape]
                yield node, assembly.input(node.name, shape, _type(traced))
            elif node.users and 0 not in traced.shape:
                yield node, assembly.constant(spec.target, _array(weights[spec.target]))


def _array(weight: torch.Tensor) -> Array:
    if type(weight) not in (torch.Tensor, torch.nn.Parameter) or weight.is_meta:
        raise UnsupportedError(f"it is a {type(weight).__name__} on {weight.device}")
    return to_numpy("it", weight.detach().cpu())[0].view(numpy_type(_type(weight)))


def _type(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _needed(graph: torch.fx.Graph, results: list[Node]) -> list[Node]:
    """What they are made from, in order. A size follows from the inputs' alone."""
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed and not isinstance(node.meta.get("val"), torch.SymInt):
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


def _value(
    node: Node, found: Mapping[Node, object], assembly: Assembly, binding: Binding
) -> object:
    """An empty tensor is None."""
    traced, name = node.meta.get("val"), getattr(node.target, "__name__", str(node.target))
    try:
        if isinstance(traced, torch.SymInt):
            return converted(traced, binding)
        if isinstance(traced, torch.Tensor) and 0 in [n for n in traced.shape if type(n) is int]:
            return None
        if not rule_for(node.target):
            raise UnsupportedError
        if all(found[source] is not _LOST for source in node.all_input_nodes):
            return translated(assembly.graph, node, found.__getitem__)
    except InputError as error:
        if name == "getitem":
            name = node.args[0].target.__name__
        assembly.lacks(f"{name}, as {error}" if str(error) else name, node.name)
    return _LOST
