"""A GPU program: the grids that pack its constants, and those of each call."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import tvm
from tvm import tirx

from tilewright.dsl.cuda import launcher, nvcc
from tilewright.dsl.cuda.grid import Grid
from tilewright.problems.places import PACKED
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.targets.cuda.hardware import architecture
from tilewright.targets.machine import Machine


@dataclass(frozen=True)
class CudaProgram:
    """`sizes` has the bytes of packed weights and of scratch memory."""

    problem: Problem
    machine: Machine
    instructions: str
    pack: list[Grid]
    run: list[Grid]
    sizes: Mapping[str, int]

    def script(self) -> str:
        return "\n".join(str(grid.function.script()) for grid in self.pack + self.run)

    def source(self) -> str:
        """The CUDA C++ that TVM generates."""
        target = tvm.target.Target({"kind": "cuda", "arch": architecture(self.machine)})
        functions = {
            grid.name: grid.function.with_attr("target", target) for grid in self.pack + self.run
        }
        module = tirx.transform.LowerIntrin()(tvm.IRModule(functions))
        with _source_only():
            return str(tvm.get_global_func("target.build.cuda")(module, target).inspect_source())

    def assembly(self) -> str:
        return nvcc.ptx(self.source(), architecture(self.machine))

    def compile(self, config: Config, prefix: str) -> CompiledModule:
        routines = {"run": self.run, **({"pack": self.pack} if self.pack[1:] else {})}
        source, entries = launcher.host_source(self.problem, routines, self.sizes, prefix)
        cubin, _ = nvcc.cubin(self.source(), architecture(self.machine))
        return CompiledModule(
            self.problem,
            self.machine.target,
            config,
            self.instructions,
            nvcc.host_object(source, cubin),
            entries["run"],
            entries.get("pack"),
            self.sizes[PACKED],
        )


@contextmanager
def _source_only() -> Iterator[None]:
    """Where it finds a driver, TVM would also compile its source; only this variable stops it."""
    name = "TVM_COMPILE_FORCE_FALLBACK"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})
