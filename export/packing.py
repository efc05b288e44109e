"""Where everything lies in a bundle's packed weights, and the identifier of that layout."""

import hashlib
from dataclasses import dataclass

from tilewright.exporter.plan import Exported, ExportedKernel, Variant
from tilewright.problems.network import Network
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.registry import space_of

_LINE = 64
_HEADER = 64  # As in runtime/c/tables.h.


@dataclass(frozen=True)
class Packing:
    """A header, the output of the pack routine at `offset`, then the constants that are read as is.

    `copies` gives the offsets of those.
    """

    offset: int
    copies: dict[str, int]
    size: int
    layout: int


def packing(plan: ExportedKernel, variant: Variant, module: CompiledModule) -> Packing:
    on_host = not plan.on_device  # On a device: no copies, and the header last.
    end, copies = _HEADER * on_host + _whole_lines(module.packed_bytes), {}
    for name in plan.packed:
        if name in module.run.arguments and on_host:
            copies[name] = end
            end += _whole_lines(plan.problem.inputs[name].nbytes)
    end += _HEADER * (not on_host)
    formats = [_format(variant.choices[-1], module)] if module.pack else []
    digest = hashlib.sha256(repr((plan.problem.text, formats, copies if on_host else end)).encode())
    size = end if plan.packed else 0
    return Packing(_HEADER * on_host, copies, size, int.from_bytes(digest.digest()[:8]))


def _format(choice: Exported, module: CompiledModule) -> str:
    """All that decides what a pack routine writes. The parts of a range agree on it."""
    assert module.pack
    space = space_of(choice.problem, choice.machine, choice.config)
    knobs = {name: choice.config[name] for name, k in space.knobs.items() if k.changes_packing}
    if isinstance(choice.problem, Network):
        knobs = {"kernels": repr((choice.problem.identity, choice.machine, choice.config))}
    code = space.name, space.version, module.target.name, module.instructions
    return repr((code, knobs, module.pack.arguments, module.packed_bytes))


def _whole_lines(size: int) -> int:
    return -(-size // _LINE) * _LINE
