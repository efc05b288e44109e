"""Kernels made of other kernels, such as a graph or a recurrence.

A composite kernel's own code only adds offsets to pointers. On a CPU, the parallel regions of the
calls become those of the whole, which one team of threads runs. On a GPU, the calls are queued.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import zip_longest
from pathlib import Path

from tilewright.dsl.cuda import nvcc
from tilewright.problems import sizes
from tilewright.problems.places import (
    PACKED,
    PER_THREAD,
    SHARED,
    At,
    Count,
    Formula,
    aligned,
    c_text,
    substituted,
)
from tilewright.problems.problem import Problem
from tilewright.runtime import toolchain
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule, ParallelRegion, Routine
from tilewright.targets.machine import Machine

_PARAMETERS = "void *const *arguments, char *shared, char *own, int64_t part, int64_t parts"
_HEAD = """#include <stdint.h>
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
"""
_FLOOR = "#define FLOOR(a, b) ((a) / (b) - ((a) % (b) < 0))\n"


@dataclass(frozen=True)
class Call:
    """A call of a compiled module, or of its routine that `packs` constants.

    `where` gives the place of each argument. A count there stands for a pointer to that number.
    """

    module: CompiledModule
    where: Mapping[str, At | Count]
    packs: bool = False

    def at_step(self, counters: Mapping[Formula, int]) -> "Call":
        """This call at one step of the loops that have these counters."""

        def fixed(place: At | Count) -> At | Count:
            if isinstance(place, At):
                return At(place.base, substituted(place.offset, counters))
            return substituted(place, counters)

        return replace(self, where={name: fixed(place) for name, place in self.where.items()})

    @property
    def routine(self) -> Routine:
        """The routine of the module that is called."""
        routine = self.module.pack if self.packs else self.module.run
        assert routine is not None, f"{self.module.problem} packs nothing"
        return routine


@dataclass(frozen=True)
class Each:
    """The body for each value of a counter, as one parallel region.

    `threads` share the steps of an outermost loop, and each runs its bodies alone, with its
    `PER_THREAD` memory.
    """

    counter: Formula
    steps: Count
    body: Sequence["Call | Each"]
    threads: int = 1


@dataclass(frozen=True)
class Switch:
    """The first of the `calls` for which none of the `measures` is over its entry of `limits`.

    A limit of None always holds. The last measure is the work, which decides whether threads wake.
    """

    measures: Sequence[int]
    limits: Sequence[Sequence[int | None]]
    calls: Sequence[Call]

    def code(self, bodies: Iterable[str]) -> str:
        """The C that runs the body for the call that is chosen."""
        branches = []
        for limits, body in zip(self.limits, bodies, strict=True):
            pairs = zip(self.measures, limits, strict=True)
            tests = (f"{c_text(size)} <= {limit}" for size, limit in pairs if limit is not None)
            branches.append(f"if ({' && '.join(tests) or 1}) {{\n{body}}}")
        return " else ".join(branches) + "\n"

    @property
    def shares(self) -> int:
        """Positive unless the chosen call is sure to take one thread."""
        floors, floor = [], 0
        for limits, call in zip(self.limits, self.calls, strict=True):
            floors += [floor] * any(region.threads > 1 for region in call.routine.regions)
            floor = limits[-1] or 0
        return self.measures[-1] - min(floors) if floors else 0


def least(a: Count, b: Count) -> Formula:
    """The smaller of two counts, which may be known only during a call."""
    return Formula(f"LEAST({c_text(a)}, {c_text(b)})")


def most(a: Count, b: Count) -> Formula:
    """The greater of two counts, which may be known only during a call."""
    return Formula(f"MOST({c_text(a)}, {c_text(b)})")


class CompositeKernel:
    """A kernel that calls others: those in `run` at each call, and those in `pack` once, when
    constants are bound. Reserve the memory that lies between the calls, and append them in order.
    """

    def __init__(self, problem: Problem, machine: Machine) -> None:
        self.problem, self.machine = problem, machine
        self.run: list[Call | Each | Switch] = []
        self.pack: list[Call | Each | Switch] = []
        self.used = {SHARED: 0, PER_THREAD: 0, PACKED: 0}
        self.used_to_pack = 0

    def reserve(self, size: int, base: str = SHARED) -> At:
        """The place of so many new bytes, in the scope `SHARED`, `PER_THREAD` or `PACKED`."""
        place = At(base, self.used[base])
        self.used[base] += aligned(size)
        return place

    def reserve_to_pack(self, size: int) -> At:
        """The place of so many new bytes that only `pack` uses. It then has no other `SHARED`."""
        place = At(SHARED, self.used_to_pack)
        self.used_to_pack += aligned(size)
        return place

    def packed(
        self, call: Call, base: str = PACKED, copy: Count = 0, copies: int = 1
    ) -> tuple[list[Call], Call]:
        """The call that packs its constants into new memory, if any, and the call that reads them.

        A call in a loop has memory for several `copies`, and uses one.
        """
        if call.module.pack is None:
            return [], call
        size = aligned(call.module.packed_bytes)
        where = {**call.where, PACKED: self.reserve(size * copies, base) + copy * size}
        return [Call(call.module, where, packs=True)], Call(call.module, where)

    def append(self, call: Call, constant: bool = False) -> None:
        """Add a call to `run`, or to `pack` if it is `constant`, after any packing of its own."""
        packing, call = self.packed(call)
        self.pack += packing
        (self.pack if constant else self.run).append(call)

    def build_all(self, builds: Sequence[Callable[[], CompiledModule]]) -> list[CompiledModule]:
        """What each of some builds gives. For a GPU they run together, since nvcc is slow."""
        on_device = self.machine.target.backend.on_device
        return nvcc.together(builds) if on_device else [build() for build in builds]

    def element(self, name: str, index: Count) -> Formula:
        """An element of an argument of 32-bit integers."""
        return Formula(f"(int64_t)((const int32_t *)arguments[{_slot(name)}])[{index}]")

    @property
    def modules(self) -> list[CompiledModule]:
        """Each kernel that it calls, once."""
        called = (call.module for call in _calls([*self.pack, *self.run]))
        return list({module.run.regions[0].symbol: module for module in called}.values())

    def script(self) -> str:
        """The C that makes the calls, after a list of the kernels that it calls."""
        legend = "".join(
            f"/* {m.run.regions[0].symbol}: {m.problem}, {m.config} */\n" for m in self.modules
        )
        return legend + self._source("kernel")[0]

    def assembly(self) -> str:
        """The machine code of the whole, as text."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "composite.o").write_bytes(self.compile(Config({}), "kernel").code)
            return self._tool("objdump", "--disassemble", "composite.o", cwd=Path(folder))

    def compile(self, config: Config, prefix: str) -> CompiledModule:
        """Link the kernels and that C into one object, whose symbols start with `prefix`."""
        source, run, pack = self._source(prefix)
        modules = self.modules
        files = {f"part{i}.o": module.code for i, module in enumerate(modules)}
        if host_object := self.machine.target.backend.host_object:
            files["glue.o"] = host_object(source)
        else:
            files["glue.c"] = source.encode()
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file, content in files.items():
                (folder / file).write_bytes(content)
            flags = "-O1", "-fPIC", "-r", "-nostdlib", "-Wl,-z,noexecstack"
            self._tool("cc", *flags, *files, "-o", "composite.o", cwd=folder)
            # Another kernel in the same bundle may hold the same parts.
            self._tool("objcopy", "--wildcard", "-G", f"{prefix}_*", "composite.o", cwd=folder)
            code = (folder / "composite.o").read_bytes()
        chief = max(modules, key=lambda m: sizes.typical(m.problem.operations), default=None)
        instructions, target = chief.instructions if chief else "none", self.machine.target
        return CompiledModule(
            self.problem, target, config, instructions, code, run, pack, self.used[PACKED]
        )

    def _tool(self, tool: str, *arguments: str, cwd: Path) -> str:
        target = self.machine.target
        architecture = None if target.backend.on_device else target.architecture
        return toolchain.run(tool, *arguments, cwd=cwd, architecture=architecture)

    def _source(self, prefix: str) -> tuple[str, Routine, Routine | None]:
        routines = (r for m in self.modules for r in (m.run, m.pack) if r)
        text = _HEAD + _FLOOR * bool(self.problem.ranges)
        text += '#include "workspace.h"\n' * self.machine.target.backend.on_device
        text += "".join(f"void {p.symbol}({_PARAMETERS});\n" for r in routines for p in r.regions)
        run = _Glue(self, self.run, f"{prefix}_run", self.used)
        if not self.pack:
            return text + run.text, run.routine, None
        used = self.used | {SHARED: self.used_to_pack or self.used[SHARED]}
        pack = _Glue(self, self.pack, f"{prefix}_pack", used)
        return text + run.text + pack.text, run.routine, pack.routine


class _Glue:
    """The C `text` of one `routine`."""

    def __init__(
        self,
        kernel: CompositeKernel,
        steps: Sequence[Call | Each | Switch],
        prefix: str,
        used: Mapping[str, int],
    ) -> None:
        calls, on_gpu = list(_calls(steps)), kernel.machine.target.backend.on_device
        places = (call.where.get(name) for call in calls for name in call.routine.arguments)
        bases = {place.base for place in places if isinstance(place, At)}
        problem, self._used = kernel.problem, used
        names = [*dict.fromkeys([*problem.inputs, *problem.outputs, PACKED])]
        read = "".join(str(call.where) for call in calls)
        names = [n for n in names if n in bases or f"[{_slot(n)}]" in read]
        anchor = names[-1] if names else ""
        names += [*problem.ranges, *["stream", "status"] * on_gpu]
        self._sizes = {name: sizes.named(each) for name, each in problem.ranges.items()}
        self._shared, self._own = [0], [0]
        if on_gpu:
            bodies = [(self._queued(steps, anchor, used[SHARED] + used[PER_THREAD]), 1)]
        else:
            bodies = [body for step in steps for body in self._regions(step)] or [("", 1)]
        regions = [ParallelRegion(f"{prefix}{i}", threads) for i, (_, threads) in enumerate(bodies)]
        slots = {_slot(name): i for i, name in enumerate(names)}
        self.text = "".join(
            (
                *(f"#define {slot} {i}\n" for slot, i in slots.items()),
                *(f"#define SIZE_{n} (*(int64_t *)arguments[{_slot(n)}])\n" for n in self._sizes),
                *(
                    f"void {region.symbol}({_PARAMETERS}) {{\n{body}}}\n"
                    for region, (body, _) in zip(regions, bodies, strict=True)
                ),
                *(f"#undef {slot}\n" for slot in slots),
            )
        )
        scratch = (0, 0) if on_gpu else (_largest(self._shared), _largest(self._own))
        shares = _largest([0, *map(self._shares, steps)])
        self.routine = Routine(tuple(names), tuple(regions), *scratch, shares if self._sizes else 1)

    def _shares(self, step: Call | Each | Switch) -> int:
        if isinstance(step, Call):
            threads = max(region.threads for region in step.routine.regions)
            return self._here(step.routine.shares, step) if threads > 1 else 0
        return step.shares if isinstance(step, Switch) else step.threads - 1

    def _here(self, size: int, call: Call) -> int:
        """A size of the kernel that is called, in terms of the sizes of this one."""
        given = {n: v for n, v in call.where.items() if isinstance(v, int | sizes.Size)}
        return sizes.evaluated(size, self._sizes | given)

    def _regions(self, step: Call | Each | Switch) -> list[tuple[str, int]]:
        """The body and threads of each."""
        if isinstance(step, Call):
            return [
                (self._shared_call(step, region), region.threads) for region in step.routine.regions
            ]
        if isinstance(step, Each):
            return [(self._loop(step, "part", "parts"), step.threads)]
        regions = []
        for cases in zip_longest(*map(self._regions, step.calls), fillvalue=("", 1)):
            bodies = (f"if (part >= (parts = LEAST(parts, {n}))) return;\n{b}" for b, n in cases)
            regions.append((step.code(bodies), max(threads for _, threads in cases)))
        return regions

    def _shared_call(self, call: Call, region: ParallelRegion) -> str:
        shared, own = self._used[SHARED], self._used[PER_THREAD]
        self._needs(call, shared + call.routine.shared_bytes, own + call.routine.own_bytes)
        scratch = f"shared + {c_text(shared)}, own + {c_text(own)}"
        return f"{region.symbol}({_table(call)}, {scratch}, part, parts);\n"

    def _needs(self, call: Call, shared: int, own: int) -> None:
        self._shared.append(self._here(shared, call))
        self._own.append(self._here(own, call))

    def _loop(self, loop: Each, part: int | str = 0, parts: int | str = 1) -> str:
        first, end = (f"{c_text(loop.steps)} * ({p}) / {parts}" for p in (part, f"{part} + 1"))
        return _for(loop.counter, first, end, "".join(map(self._alone, loop.body)))

    def _alone(self, step: Call | Each) -> str:
        if isinstance(step, Each):
            return self._loop(step)
        shared = self._used[PER_THREAD]
        own = shared + aligned(self._here(step.routine.shared_bytes, step))
        self._needs(step, self._used[SHARED], own + step.routine.own_bytes)
        rest = f"{_table(step)}, own + {c_text(shared)}, own + {c_text(own)}, 0, 1"
        return "".join(f"{region.symbol}({rest});\n" for region in step.routine.regions)

    def _queued(self, steps: Sequence[Call | Each | Switch], beside: str, size: int) -> str:
        """The tensors between the calls are on the device of the argument `beside`."""

        def queue(step: Call | Each | Switch) -> str:
            if isinstance(step, Each):
                return _for(step.counter, 0, c_text(step.steps), "".join(map(queue, step.body)))
            if isinstance(step, Switch):
                return step.code(map(queue, step.calls))
            return f"if (!*status) {step.routine.regions[0].symbol}({_table(step)}, 0, 0, 0, 1);\n"

        stream, status, anchor = (f"arguments[{_slot(n)}]" for n in ("stream", "status", beside))
        return (
            f"if (part) return;\nint32_t *status = {status};\nWorkspace space = {{0}};\n"
            f"*status = open_workspace(&space, {c_text(size)}, {anchor}, {stream});\n"
            f"shared = (char *)space.memory, own = shared + {c_text(self._used[SHARED])};\n"
            f"{''.join(map(queue, steps))}close_workspace(&space, {stream});\n"
        )


def _slot(name: str) -> str:
    """The macro that gives an argument's position. Any name is safe in C this way."""
    return f"SLOT_{name.encode().hex()}"


def _table(call: Call) -> str:
    def pointer(name: str) -> str:
        passed_on = name in ("stream", "status", *call.module.problem.ranges)
        place = call.where.get(name, At(name)) if passed_on else call.where[name]
        if not isinstance(place, At):
            return f"&(int64_t){{{c_text(place)}}}"
        base = {SHARED: "shared", PER_THREAD: "own"}.get(place.base)
        return f"{base or f'(char *)arguments[{_slot(place.base)}]'} + {c_text(place.offset)}"

    return f"(void *[]){{{', '.join([*map(pointer, call.routine.arguments), '0'])}}}"


def _for(counter: Formula, first: object, end: object, body: str) -> str:
    return f"for (int64_t {counter} = {first}; {counter} < {end}; {counter}++) {{\n{body}}}\n"


def _calls(steps: Sequence[Call | Each | Switch]) -> Iterator[Call]:
    for step in steps:
        if isinstance(step, Call):
            yield step
        else:
            yield from _calls(step.body if isinstance(step, Each) else step.calls)


def _largest(needs: list[int]) -> int:
    """Each distinct one counts once, or a deep model's would nest once for every kernel."""
    return reduce(sizes.larger, dict.fromkeys(needs))
