"""A kernel for a device, launched from Python."""

from dataclasses import replace
from typing import cast

from tilewright.problems import Problem, parse, ranges
from tilewright.problems.errors import InputError
from tilewright.runtime.config import Config
from tilewright.runtime.cuda import CudaKernel
from tilewright.runtime.module import CompiledModule
from tilewright.runtime.portable import misses
from tilewright.runtime.portable.kernel import Kernel
from tilewright.runtime.portable.manifest import JsonObject
from tilewright.schedules.registry import for_target
from tilewright.targets import host
from tilewright.targets.machine import Machine


def load_cuda(module: CompiledModule, machine: Machine, match: str) -> CudaKernel:
    return CudaKernel(module, match)


def _exported_for(problem: Problem, manifest: JsonObject) -> Problem:
    """The problem, or if the bundle lacks it, a range that takes its sizes."""
    if not ranges.is_whole(problem) and all(
        entry["key"] != problem.key for entry in manifest["kernels"]
    ):
        call = ranges.whole_of(problem).at(problem.sample_point)
        texts = (entry["problem"] for entry in manifest["kernels"] if "sizes" in entry)
        for each in (parse(text) for text in texts if not text.startswith("graph ")):
            if ranges.point_in(each, parse(call.key)):
                return each
    return problem


def gpu_kernel(problem: Problem, manifest: JsonObject, library: bytes, strict: bool) -> Kernel:
    problem = for_target(problem, manifest["targets"][0])
    problem = _exported_for(problem, manifest)
    entries = [entry for entry in manifest["kernels"] if entry["key"] == problem.key]
    if not entries:
        misses.note(problem.text)
        raise InputError(f"the bundle has no kernel for {problem}; manifest.json lists them")
    entries.sort(key=lambda entry: entry["problem"] != problem.text)
    for entry in entries:
        exported = problem
        if entry["problem"] != problem.text:
            exported = replace(parse(entry["problem"]), attributes=problem.attributes)
        pairs = ((exported.inputs[name], problem.inputs[name]) for name in problem.constants)
        if all(has.layout.blocks == asks.layout.blocks for has, asks in pairs):
            break
    else:
        raise InputError(f"the bundle has {problem} only in another layout: {exported}")
    machine = host.resolve(entry["variants"][0]["target"])
    variant = min(entry["variants"], key=lambda variant: variant["machine"] != machine.model)
    part = variant.get("whole") or variant["parts"][0]
    match = "nearest" if variant["machine"] not in (None, machine.model) else part["match"]
    if match != "exact":
        misses.note(problem.text)
        if strict:
            raise InputError(f"the match for {problem} on {machine.model} is {match}, not exact")
    config = Config(part["config"])
    module = CompiledModule.restore(exported, machine.target, config, library, part["outline"])
    return cast(Kernel, machine.target.backend.load(module, machine, match))
