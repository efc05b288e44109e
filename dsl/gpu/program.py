"""A GPU program: the grids that pack its constants, and those of each call."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic

import tvm

from tilewright.dsl.gpu.builder import G
from tilewright.dsl.gpu.launcher import Tables
from tilewright.problems.places import PACKED
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.targets.machine import Machine


@dataclass(frozen=True)
class GpuProgram(ABC, Generic[G]):
    """`sizes` has the bytes of packed weights and of scratch memory."""

    problem: Problem
    machine: Machine
    instructions: str
    pack: list[G]
    run: list[G]
    sizes: Mapping[str, int]

    def script(self) -> str:
        return "\n".join(str(grid.function.script()) for grid in self.pack + self.run)

    def compile(self, config: Config, prefix: str) -> CompiledModule:
        routines = {"run": self.run, **({"pack": self.pack} if self._packs else {})}
        source, entries = self._tables().source(self.problem, routines, self.sizes, prefix)
        about = self.problem, self.machine.target, config, self.instructions
        run, pack = entries["run"], entries.get("pack")
        return CompiledModule(*about, self._object(source), run, pack, self.sizes[PACKED])

    @property
    def _packs(self) -> bool:
        return bool(self.pack)

    @abstractmethod
    def _tables(self) -> Tables[G]: ...

    @abstractmethod
    def _object(self, source: str) -> bytes:
        """The host's object code, from the C of the tables."""


def lowered(functions: Mapping[str, tvm.tirx.PrimFunc], target: tvm.target.Target) -> tvm.IRModule:
    functions = {name: each.with_attr("target", target) for name, each in functions.items()}
    return tvm.tirx.transform.LowerIntrin()(tvm.IRModule(functions))


def printed(module: tvm.IRModule, target: tvm.target.Target) -> str:
    """The source that TVM's code generator for the target writes."""
    with _source_only():
        build = tvm.get_global_func(f"target.build.{target.kind.name}")
        return str(build(module, target).inspect_source())


@contextmanager
def _source_only() -> Iterator[None]:
    """Where it finds a driver, TVM would also compile its source; only this variable stops it."""
    name = "TVM_COMPILE_FORCE_FALLBACK"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})
