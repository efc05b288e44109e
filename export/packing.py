"""Where everything lies in a bundle's packed weights, and the identifier of that layout."""

import hashlib
from dataclasses import dataclass

from tilewright.deploy import ranges
from tilewright.exporter.plan import ExportedKernel, KernelPart, Variant
from tilewright.problems.network import Network
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.registry import space_of

_LINE = 64
_HEADER = 64  # As in runtime/c/tables.h.


@dataclass(frozen=True)
class Packing:
    """A header, the output of each distinct pack routine, then the constants that are read as is.

    `sections` has a module and an offset for each such routine, and `section_of` an index into
    them, or None, for each part. `copies` gives the constants' offsets.
    """

    sections: list[tuple[CompiledModule, int]]
    section_of: list[int | None]
    copies: dict[str, int]
    size: int
    layout: int


def packing(plan: ExportedKernel, variant: Variant) -> Packing:
    formats = [_format(part) for part in variant]
    modules = {form: part.module for form, part in zip(formats, variant, strict=True) if form}
    read = {name for part in variant for name in part.module.run.arguments}
    on_host = not plan.on_device  # On a device: no copies, and the header last.
    end, sections, copies = _HEADER * on_host, [], {}
    for module in modules.values():
        sections.append((module, end))
        end += _whole_lines(module.packed_bytes)
    for name in plan.packed:
        if name in read and on_host:
            copies[name] = end
            end += _whole_lines(plan.problem.inputs[name].nbytes)
    end += _HEADER * (not on_host)
    problem = ranges.family(plan.problem) if plan.has_rows else plan.problem.text
    described = problem, list(modules), copies if on_host else end
    digest = hashlib.sha256(repr(described).encode()).digest()
    return Packing(
        sections,
        [list(modules).index(form) if form else None for form in formats],
        copies,
        end if plan.packed else 0,
        int.from_bytes(digest[:8]),
    )


def _format(part: KernelPart) -> str:
    """All that decides what a part's pack routine writes; empty if it has none."""
    choice, module = part.choice, part.module
    if not module.pack:
        return ""
    space = space_of(choice.problem, choice.machine, choice.config)
    knobs = {name: choice.config[name] for name, k in space.knobs.items() if k.changes_packing}
    if isinstance(choice.problem, Network):
        knobs = {"kernels": repr((choice.problem.identity, choice.machine, choice.config))}
    code = space.name, space.version, module.target.name, module.instructions
    return repr((code, knobs, module.pack.arguments, module.packed_bytes))


def _whole_lines(size: int) -> int:
    return -(-size // _LINE) * _LINE
