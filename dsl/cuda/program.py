"""A GPU program: the grids that pack its constants, and those of each call."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import tvm
from tvm import tirx

from tilewright.dsl.cuda import launcher, nvcc
from tilewright.dsl.cuda.evaluate import Evaluator
from tilewright.dsl.cuda.grid import SCRATCH, GlobalTensor, Grid
from tilewright.dsl.expr import Tensor, is_argument, shape_of
from tilewright.dsl.expr.declaration import Declaration
from tilewright.problems.places import PACKED
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.targets.cuda.hardware import architecture, capability
from tilewright.targets.machine import Machine

_ALIGNMENT = 256
# Below this, an index still fits 32 bits once it is rounded up to whole blocks or made bytes.
_NARROW_LIMIT = 1 << 30


class CudaProgram:
    """`places` has each argument by name, and each computed tensor that a grid stores."""

    def __init__(self, declaration: Declaration, machine: Machine, instructions: str) -> None:
        self.problem, self.machine, self.instructions = declaration.problem, machine, instructions
        specs = {**self.problem.inputs, **self.problem.outputs}
        self.places: dict[Any, GlobalTensor] = {
            name: GlobalTensor(name, spec) for name, spec in specs.items()
        }
        self.pack: list[Grid] = []
        self.run: list[Grid] = []
        self._sizes = {PACKED: 0, SCRATCH: 0}
        self._largest = max(
            *(spec.span for spec in specs.values()),
            *(prod(shape_of(tensor)) for tensor in declaration.tensors()),
        )

    def place(self, tensor: Tensor) -> GlobalTensor:
        return self.places[tensor.name if is_argument(tensor) else tensor]

    def allocate(self, spec: TensorSpec, constant: bool = False) -> GlobalTensor:
        """Memory that lasts for one call or, if `constant`, among the packed weights."""
        base = PACKED if constant else SCRATCH
        place = GlobalTensor(base, spec, self._sizes[base])
        self._sizes[base] += -(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._largest = max(self._largest, spec.span)
        return place

    @contextmanager
    def grid(self, blocks: int, threads: int, packs: bool = False, **more: Any) -> Iterator[Grid]:
        """Add a grid to each call or, if it `packs`, to the packing. See `Grid` for `more`."""
        overlaps = capability(self.machine) >= 90 and not packs
        grid = Grid(f"grid{len(self.pack + self.run)}", blocks, threads, overlaps=overlaps, **more)
        with grid.trace():
            yield grid
        (self.pack if packs else self.run).append(grid)

    def evaluator(self, grid: Grid) -> Evaluator:
        return Evaluator(grid, self.place, "int32" if self._largest < _NARROW_LIMIT else "int64")

    def script(self) -> str:
        return "\n".join(str(grid.function.script()) for grid in self._grids())

    def source(self) -> str:
        """The CUDA C++ that TVM generates."""
        target = tvm.target.Target({"kind": "cuda", "arch": architecture(self.machine)})
        functions = {grid.name: grid.function.with_attr("target", target) for grid in self._grids()}
        module = tirx.transform.LowerIntrin()(tvm.IRModule(functions))
        with _source_only():
            return str(tvm.get_global_func("target.build.cuda")(module, target).inspect_source())

    def assembly(self) -> str:
        return nvcc.ptx(self.source(), architecture(self.machine))

    def compile(self, config: Config, prefix: str) -> CompiledModule:
        routines = {"run": self.run, **({"pack": [*self.pack, _fence()]} if self.pack else {})}
        source, entries = launcher.host_source(self.problem, routines, self._sizes, prefix)
        cubin, _ = nvcc.cubin(self.source(), architecture(self.machine))
        return CompiledModule(
            self.problem,
            self.machine.target,
            config,
            self.instructions,
            nvcc.host_object(source, cubin),
            entries["run"],
            entries.get("pack"),
            self._sizes[PACKED],
        )

    def _grids(self) -> list[Grid]:
        return [*self.pack, _fence(), *self.run] if self.pack or not self.run else self.run


def _fence() -> Grid:
    """An empty grid, which starts once those before it have ended. After it, packed weights are
    safe to read even for a grid that overlaps the one before."""
    with Grid("fence", 1, 32).trace() as grid:
        return grid


@contextmanager
def _source_only() -> Iterator[None]:
    """Where it finds a driver, TVM would also compile its source; only this variable stops it."""
    name = "TVM_COMPILE_FORCE_FALLBACK"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})
