"""From scheduled parallel regions to object code that needs nothing of TVM at run time."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tilewright.dsl.cpu.lowering import LoweredRegion
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.regions import Code, Loop, plans_in
from tilewright.problems import sizes
from tilewright.problems.places import PACKED, PER_THREAD, SHARED
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule, ParallelRegion, Routine
from tilewright.targets.target import Target

_LLVM = {
    "x86_64": {"mtriple": "x86_64-unknown-linux-gnu", "mcpu": "x86-64-v3"},
    "aarch64": {"mtriple": "aarch64-unknown-linux-gnu", "mcpu": "generic"},
}


@dataclass(frozen=True)
class CpuProgram:
    """The parallel regions that run on each call, and those that pack constants beforehand."""

    target: Target
    memory: Memory
    instructions: str
    run: Sequence[Plan | Loop]
    pack: Sequence[Plan | Loop] = ()

    @property
    def plans(self) -> list[Plan]:
        return [plan for region in (*self.pack, *self.run) for plan in plans_in(region)]

    def script(self) -> str:
        inner = (step for each in self.run if isinstance(each, Loop) for step in each.body)
        code = [str(step.body) for step in inner if isinstance(step, Code)]
        return "\n\n".join([*(plan.module["main"].script() for plan in self.plans), *code])

    def assembly(self) -> str:
        return str(self._build("kernel")[0].inspect_source("asm"))

    def compile(self, config: Config, prefix: str) -> CompiledModule:
        module, run, pack = self._build(prefix)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.o")
            module.write_to_file(str(path))
            code = path.read_bytes()
        problem, packed = self.memory.problem, self.memory.used[PACKED]
        return CompiledModule(
            problem, self.target, config, self.instructions, code, run, pack, packed
        )

    def _build(self, prefix: str) -> tuple[Any, Routine, Routine | None]:
        functions: dict[str, tirx.PrimFunc] = {}
        run = self._routine(self.run, f"{prefix}_run", functions)
        pack = self._routine(self.pack, f"{prefix}_pack", functions) if self.pack else None
        features = [f"+{feature}" for feature in sorted(self.target.features)]
        options = {"kind": "llvm", **_LLVM[self.target.architecture], "mattr": features}
        target = tvm.target.Target(options | {"opt-level": 2})
        module = tirx.transform.BindTarget(target)(tvm.IRModule(functions))
        module = tirx.transform.UnrollLoop()(module)
        module = tirx.transform.ConvertSSA()(module)
        module = tirx.transform.LowerIntrin()(module)
        return tvm.get_global_func("target.build.llvm")(module, target), run, pack

    def _routine(
        self, plans: Sequence[Plan | Loop], prefix: str, functions: dict[str, tirx.PrimFunc]
    ) -> Routine:
        steps: Sequence[Plan | Loop | None] = plans or (None,)
        lowered = [LoweredRegion(step, self.memory, self.target) for step in steps]
        bases = dict.fromkeys(base for region in lowered for base in region.bases)
        arguments = tuple(base for base in bases if base not in (SHARED, PER_THREAD))
        regions = []
        for position, region in enumerate(lowered):
            symbol = f"{prefix}{position}"
            functions[symbol] = region.function(symbol, arguments)
            regions.append(ParallelRegion(symbol, region.threads))
        shared = self.memory.used[SHARED] if SHARED in bases else 0
        own = reduce(sizes.larger, (region.storage.own_bytes for region in lowered))
        arguments += tuple(name for name in sizes.ranges_in([shared, own]) if name not in bases)
        return Routine(arguments, tuple(regions), shared, own)
