"""Exporting problems as a bundle: a library that needs neither TVM nor Python."""

import contextlib
import json
import keyword
import platform
import re
import sys
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.deploy.database.records import FilePath, Objective
from tilewright.exporter import files, install, model
from tilewright.exporter.packing import packing
from tilewright.exporter.plan import Exported, ExportedKernel, Source, bases, plan
from tilewright.exporter.tables import tables
from tilewright.exporter.weights import write_weights
from tilewright.problems import Problem, parse, sizes
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model, problem_in
from tilewright.problems.parser import tokens
from tilewright.runtime.module_cache import COMPILER
from tilewright.runtime.portable.bundle import Bundle
from tilewright.runtime.portable.manifest import (
    FIXED_FORMAT,
    FORMAT,
    FORMAT_FIELD,
    MANIFEST,
    JsonObject,
    identity,
)
from tilewright.schedules.registry import for_target


def export(
    problems: Iterable[Problem | str | Model] | Problem | str | Model,
    directory: FilePath,
    *,
    db: FilePath | None = None,
    targets: Sequence[str] | str = (),
    machines: Sequence[str] | str = (),
    threads: int | None = None,
    name: str = "bundle",
    objective: str | None = None,
) -> list[Exported]:
    """Write a bundle with each problem's winners for the targets, or else its default config.

    `machines` names the processor models whose records to take; by default, all. `objective` is as
    in `deploy.query`. Whatever this host can run is checked against the reference before the bundle
    replaces an older one. One of the problems may be a model, whose weights the bundle then holds.
    """
    _check_name(name)
    objective = None if objective is None else str(Objective.named(objective))
    given = _listed(problems)
    if not (parsed := [problem_in(problem) for problem in given]):
        raise InputError("there are no problems to export")
    if len(whole := [each for each in given if isinstance(each, Model)]) > 1:
        raise InputError("a bundle holds one model; export each to a folder, under its own name")
    if whole:
        model.check_names(whole[0])
    spellings: dict[str, list[str]] = {}
    for text, problem in zip(given, parsed, strict=True):
        if isinstance(text, str):
            words = " ".join(word for _, word in tokens(text.splitlines()))
            spellings.setdefault(problem.text, []).append(words.lstrip("-"))

    models = _listed(machines)
    defaults = bases(db, _listed(targets), models, threads)
    target = defaults[0].target
    spellings = {for_target(parse(text), target).text: each for text, each in spellings.items()}
    parsed = [for_target(problem, target) for problem in parsed]
    on_device = target.backend.on_device
    architecture = platform.machine() if on_device else target.architecture
    install.check_folder(Path(directory), name, _weights_file(name) * bool(whole))
    plans = plan(parsed, defaults, Source(db, models, threads, objective), name)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        version = FORMAT if whole or any(each.ranges for each in parsed) else FIXED_FORMAT
        manifest: JsonObject = {
            FORMAT_FIELD: version,
            "name": name,
            "compiler": COMPILER,
            "architecture": architecture,
            "targets": [machine.target.name for machine in defaults],
            "kernels": [_entry(each) for each in plans],
            "package": files.write_packages(folder, name, version),
        }
        of_model = model.NO_MODEL
        for each in whole:
            position = [kernel.problem.text for kernel in plans].index(each.network.text)
            plans[position] = kernel = replace(plans[position], model=each)
            weights = write_weights(folder / _weights_file(name), each, kernel)
            manifest["model"] = model.entry(each, kernel, weights)
            of_model = model.tables(each, kernel, position, weights)
        checksum = identity(manifest)
        objects = list(dict.fromkeys(module.code for each in plans for module in each.modules))
        source = tables(plans, spellings, name, checksum, architecture) + of_model
        files.write_libraries(folder, name, architecture, source, objects, on_device)
        code = (folder / (file := f"lib{name}.so")).read_bytes()
        library = {"file": file, "bytes": len(code), "crc32": zlib.crc32(code)}
        manifest["library"] = library | {"identity": checksum}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        if not on_device:
            with contextlib.suppress(UnsupportedError):  # What cannot run here goes unchecked.
                Bundle(folder).self_check()
        install.install(folder, Path(directory))
    return [choice for each in plans for variant, _ in each.variants for choice in variant.choices]


def _weights_file(name: str) -> str:
    return f"{name}.weights"


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | Problem | Model) else list(values)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(f"{name!r} cannot name a bundle; use a letter, then letters, digits or _")
    if keyword.iskeyword(name) or name in (*sys.stdlib_module_names, "numpy", "c", "m", "gomp"):
        raise InputError(f"{name!r} cannot name a bundle: Python or C already uses that name")


def _is_called_as_key(problem: Problem) -> bool:
    return problem.text == problem.key or _from_python(problem) == _from_python(parse(problem.key))


def _from_python(problem: Problem) -> list[object]:
    """What a Python caller must know of the arguments. Strides are converted as need be."""
    return [(spec.layout.blocks, spec.default) for spec in problem.inputs.values()]


def _described(choice: Exported) -> JsonObject:
    return {
        "problem": choice.problem.text,
        "match": choice.match,
        "seconds": choice.seconds,
        "objective": choice.objective and str(choice.objective),
        "config": dict(choice.config),
    }


def _entry(kernel: ExportedKernel) -> JsonObject:
    """A variant's `parts` are those of a range, beside its `whole`, or else just the one."""
    variants = []
    for variant, module in kernel.variants:
        machine, packed = variant.whole.machine, packing(kernel, variant, module)
        about = {"instructions": module.instructions}
        whole = _described(variant.whole) | about
        whole |= {"outline": module.outline()} if kernel.on_device else {}
        parts = [_described(c) | about | {"limits": part.limits} for part, c in variant.parts]
        variants.append(
            {
                "target": machine.target.name,
                "machine": machine.model if variant.is_tuned else None,
                "threads": machine.threads,
                "packed_bytes": packed.size,
                "layout": f"{packed.layout:016x}",
                **({"parts": parts, "whole": whole} if parts else {"parts": [whole]}),
            }
        )
    problem = kernel.problem
    return {
        "problem": problem.text,
        "key": problem.key,
        "called_as_key": _is_called_as_key(problem),
        **({"sizes": sizes.declaration(problem.ranges)} if problem.ranges else {"rows": None}),
        "arguments": kernel.arguments,
        "packed": kernel.packed,
        "variants": variants,
    }
