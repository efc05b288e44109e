"""A bundle's model: its entry in the manifest, and the C tables of its ports and weights."""

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from tilewright.exporter import c_text as c
from tilewright.exporter.plan import ExportedKernel
from tilewright.exporter.weights import Weights
from tilewright.problems import sizes
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.model import Model
from tilewright.problems.ports import Cache, Port
from tilewright.runtime.portable.manifest import JsonObject
from tilewright.runtime.signature import specs_of

NO_MODEL = """#define MODEL_KERNEL 0
#define MODEL_INPUTS 0
#define MODEL_OUTPUTS 0
static const tw_named all_ports[1];
static const tw_network exported;
"""


def check_names(model: Model) -> None:
    for name in (*model.inputs, *model.outputs):
        if "\0" in name:
            raise UnsupportedError(f"the name {name!r} has a NUL character, which ends a text in C")


def entry(model: Model, kernel: ExportedKernel, weights: Weights) -> JsonObject:
    def described(port: Port) -> JsonObject:
        shape = [str(n) if isinstance(n, sizes.Size) else n for n in port.shape]
        return port._asdict() | {"shape": shape, "c_type": _type(port, kernel)}

    return {
        "kernel": kernel.problem.text,
        "inputs": [{"name": name, **described(port)} for name, port in model.inputs.items()],
        "outputs": [{"name": name, **described(port)} for name, port in model.outputs.items()],
        "state": list(model.state),
        "weights": {name: asdict(weights)[name] for name in ("file", "size", "stamp")},
    }


def tables(model: Model, kernel: ExportedKernel, position: int, weights: Weights) -> str:
    """`position` is that of its kernel among the bundle's."""
    specs = specs_of(kernel.problem)
    names = list(specs)
    ports = [_port(*each, kernel) for each in (*model.inputs.items(), *model.outputs.items())]
    states = [(names.index(n), max(1, sizes.greatest(specs[n].nbytes))) for n in model.state]
    stored = zip(weights.packed, (module.packed_bytes for module in kernel.modules), strict=True)
    fields = c.struct(
        file=c.text(weights.file),
        file_bytes=weights.size,
        stamp=f"{weights.stamp}u",
        plain=c.array("size_t", [weights.plain.get(name, 0) for name in names]),
        stored=c.array("tw_stored", list(map(c.braces, stored))),
        states=c.array("tw_state", list(map(c.braces, [*states, (0, 0)]))),
        sources=c.array("tw_source", list(map(c.braces, _sources(model)))),
        cache=_cache(model.cache, list(kernel.problem.ranges)),
    )
    return (
        f"#define MODEL_KERNEL {position}\n"
        f"#define MODEL_INPUTS {len(model.inputs)}\n#define MODEL_OUTPUTS {len(model.outputs)}\n"
        f"static const tw_named all_ports[] = {c.braces(ports)};\n"
        f"static const tw_network exported = {fields};\n"
    )


def _cache(cache: Cache | None, names: list[str]) -> str:
    if not cache:
        return "{0}"
    program = c.program([cache.tokens, cache.batch], names)
    return c.braces((cache.capacity, names.index(cache.past), program))


def _type(port: Port, kernel: ExportedKernel) -> str:
    return "bool" if port.type == "bool" else str(specs_of(kernel.problem)[port.argument].type)


def _port(name: str, port: Port, kernel: ExportedKernel) -> str:
    specs = specs_of(kernel.problem)
    spec = specs[port.argument]
    if not np.can_cast(spec.dtype, port.type, "same_kind") and port.type != "bool":
        raise UnsupportedError(f"{name} has type {port.type}, which a bundle cannot take")
    low, high = port.limits or ((0, 1) if port.type == "bool" else (0, -1))
    ranges = (f"{r.name} from {r.low} to {r.high}" for r in sizes.ranges_in(port.shape).values())
    expected = ", ".join([f"[{', '.join(map(sizes.spelled, port.shape))}]", *ranges])
    about = c.text(name), c.text(_type(port, kernel)), len(port.shape), c.shape(port.shape)
    return c.struct(
        port=c.braces((*about, low, high)),
        argument=list(specs).index(port.argument),
        element_bytes=spec.dtype.itemsize,
        program=c.program(port.shape, kernel.problem.ranges),
        least=c.array("int64_t", [max(0, sizes.least(n)) for n in port.shape]),
        most=c.array("int64_t", [min(sizes.greatest(n), c.MOST) for n in port.shape]),
        expected=c.text(expected),
    )


def _sources(model: Model) -> Iterator[tuple[int, int, int]]:
    """Each size in turn, with an input and a dimension that settle it; -1 if there is none."""
    names = list(model.network.ranges)
    dims = [
        (len(str(size)), position, dim, size.ranges.keys())
        for position, port in enumerate(model.inputs.values())
        for dim, size in enumerate(port.shape)
        if isinstance(size, sizes.Size)
    ]
    unknown = set(names)
    while unknown:
        settling = (each for each in dims if len(each[3] & unknown) == 1)
        _, position, dim, own = min(settling, key=lambda e: e[:3], default=(0, -1, 0, unknown))
        unknown.remove(name := min(own & unknown))
        yield names.index(name), position, dim
