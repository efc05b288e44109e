"""A module linked and loaded into this process, on the runtime that bundles carry."""

import ctypes
import dataclasses
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_char_p, c_double, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

from tilewright.problems import sizes
from tilewright.problems.places import PACKED
from tilewright.problems.verbose import call_lines, is_verbose
from tilewright.runtime import cache as disk
from tilewright.runtime import toolchain
from tilewright.runtime.module import CompiledModule, Routine
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.kernel import EntryPoint, Kernel
from tilewright.runtime.portable.library import Library
from tilewright.runtime.portable.memory import Array, address, lasting
from tilewright.runtime.signature import signature
from tilewright.targets import host
from tilewright.targets.machine import Machine

_ABOUT = "{target} {instructions} {config} match={match}"


def link(module: CompiledModule) -> CompiledModule:
    """The module with its object code made a shared library."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.o").write_bytes(module.code)
        flags = "-shared", "-nostartfiles", "-Wl,-Bsymbolic,-z,noexecstack,--as-needed"
        toolchain.run("cc", *flags, "kernel.o", "-lm", "-ldl", "-o", "kernel.so", cwd=folder)
        return dataclasses.replace(module, code=(folder / "kernel.so").read_bytes())


class Executable:
    """`kernel` calls the module and `timer` times it. It is unloaded once all three are dropped.

    `threads` is the size of the team, by default that of the widest region. `match` says where the
    config came from. A `linked` module has been through `link`.
    """

    def __init__(
        self,
        module: CompiledModule,
        threads: int | None = None,
        match: str = "given",
        linked: bool = False,
    ) -> None:
        host.require(module.target)
        self.module = module
        library = Library((module if linked else link(module)).code, "kernel")
        self._run = _Native(library, module.run, threads)
        pack = _Native(library, module.pack, threads) if module.pack else None
        about = {
            "problem": module.problem.text,
            "target": module.target.name,
            "instructions": module.instructions,
            "config": module.config,
            "match": match,
        }
        verbose = is_verbose()
        fields = signature(module.problem)
        call = _logged(self._run.call, about, module) if verbose else self._run.call
        self._entry = EntryPoint(module.run.arguments, call)
        self._pack = EntryPoint(module.pack.arguments, pack.call) if module.pack and pack else None
        arguments = [Argument(**argument) for argument in fields]
        entries = self._entry, self._pack, module.packed_bytes
        self.kernel = Kernel(about, arguments, *entries, ranges=module.problem.ranges)

    def timer(self, *argument_sets: Mapping[str, object]) -> Callable[[int], float]:
        """A function from a number of calls to the seconds that they take, in a C loop.

        Calls take the sets in turn, carrying on from one timing to the next. Each set is converted
        and packed once, here, and gets packed weights and any outputs that it lacks of its own.
        """
        memories = [self.kernel.memory(arguments) for arguments in argument_sets]
        sets = ({name: address(array) for name, array in each.items()} for each in memories)
        return _Timer(self._run, [self._table(addresses) for addresses in sets], memories)

    def raw_timer(
        self, *address_sets: Mapping[str, int], at: Mapping[str, int] | None = None
    ) -> Callable[[int], float]:
        """`timer` over memory that the caller laid out and keeps alive, so one call is a plain run.

        Every argument needs an address, except that `packed` defaults to new memory. Constants are
        packed here either way. The sizes are those `at` a point, by default the sample point.
        """
        return _Timer(self._run, [self._table(addresses, at) for addresses in address_sets])

    def traced(self) -> list[tuple[dict[str, int], Array]]:
        """A list to which each call of `kernel` now adds its sizes, and its regions' seconds."""
        calls, native, module = [], self._run, self.module

        def call(table: bytes) -> None:
            marks = np.zeros(len(module.run.regions) + 1)
            if _runtime().tw_trace(native.routine, table, native.team, c_void_p(address(marks))):
                raise MemoryError("no memory for the kernel's scratch space")
            calls.append((_sizes(module, table), np.diff(marks)))

        self._entry.call = call
        return calls

    def packed(self, constants: Mapping[str, Array]) -> Array:
        """What packing makes of the constants' memory, with zeros in its gaps."""
        (packed := lasting(self.module.packed_bytes))[:] = 0
        least = {name: np.array(r.low, np.int64) for name, r in self.module.problem.ranges.items()}
        memory = {**constants, **least, PACKED: packed}
        if self._pack:
            self._pack.call(self._pack.table({n: address(each) for n, each in memory.items()}))
        return packed

    def _table(
        self, given: Mapping[str, int], at: Mapping[str, int] | None = None
    ) -> tuple[bytes, object]:
        """The run routine's pointers after packing, and the new memory that they point to."""
        own = {PACKED: lasting(self.module.packed_bytes)} if PACKED not in given else {}
        own |= {
            name: np.array(n, np.int64)
            for name, n in (at or self.module.problem.sample_point).items()
        }
        addresses = {name: address(memory) for name, memory in own.items()} | dict(given)
        if self._pack:
            self._pack.call(self._pack.table(addresses))
        return self._entry.table(addresses), own


def load(module: CompiledModule, machine: Machine, match: str) -> Kernel:
    """The kernel of a module that is linked already."""
    return Executable(module, machine.threads, match, linked=True).kernel


class _Native:
    """A routine as the runtime's structures. Each is all 64-bit words (runtime.h)."""

    def __init__(self, library: Library, routine: Routine, threads: int | None) -> None:
        self._library = library
        words = []
        for region in routine.regions:
            function = ctypes.cast(library.symbols[region.symbol], c_void_p)
            words += [function.value or 0, region.threads]
        self._regions = (c_size_t * len(words))(*words)
        widest = max((region.threads for region in routine.regions), default=1)
        self._needs = (c_int64 * len(routine.needs))(*routine.needs)
        self.routine = (c_size_t * 6)(
            ctypes.addressof(self._regions),
            len(routine.regions),
            widest,
            *map(sizes.least, (routine.shared_bytes, routine.own_bytes)),
            ctypes.addressof(self._needs) if self._needs else 0,
        )
        self.team = (c_size_t * 3)(threads or widest)
        self._execute = _runtime().tw_execute

    def call(self, table: bytes) -> None:
        if self._execute(self.routine, table, self.team, None):
            raise MemoryError("no memory for the kernel's scratch space")


class _Timer:
    def __init__(
        self, native: _Native, prepared: Sequence[tuple[bytes, object]], keep: object = None
    ) -> None:
        self._native, self._memory, self._next = native, (prepared, keep), 0
        self._tables = (c_char_p * len(prepared))(*(table for table, _ in prepared))

    def __call__(self, calls: int) -> float:
        native, count = self._native, len(self._tables)
        first, self._next = self._next, (self._next + calls) % count
        seconds = _runtime().tw_time(native.routine, self._tables, count, first, calls, native.team)
        if seconds < 0:
            raise MemoryError("no memory for the kernel's scratch space")
        return float(seconds)


def _logged(
    call: Callable[[bytes], None], about: Mapping[str, object], module: CompiledModule
) -> Callable[[bytes], None]:
    """Print each call as a line of a workload file, with the details in a comment."""
    line = _ABOUT.format_map(about)
    if reason := host.fallback_reason():
        line += f" ({reason})"

    def logged(table: bytes) -> None:
        start = time.perf_counter()
        call(table)
        took, at = time.perf_counter() - start, _sizes(module, table)
        sys.stderr.write(call_lines(module.problem, at, f"{line} {1e3 * took:.4f} ms") + "\n")

    return logged


def _sizes(module: CompiledModule, table: bytes) -> dict[str, int]:
    """Those of a call."""
    names, pointers = module.run.arguments, memoryview(table).cast("Q")
    sized = (name for name in module.problem.ranges if name in names)
    return {name: c_int64.from_address(pointers[names.index(name)]).value for name in sized}


@cache
def _runtime() -> ctypes.CDLL:
    names = "runtime.c", "timer.c", "runtime.h", "formula.h"
    sources = [toolchain.RUNTIME / name for name in names]
    flags = (*toolchain.C_FLAGS, *toolchain.RUNTIME_LINK_FLAGS)
    key = repr((platform.machine(), os.confstr("CS_GNU_LIBC_VERSION"), flags))
    key += "".join(path.read_text() for path in sources)
    if (code := disk.read(key)) is None:
        with tempfile.TemporaryDirectory() as name:
            toolchain.run("cc", *sources[:2], *flags, "-o", "runtime.so", cwd=Path(name))
            code = Path(name, "runtime.so").read_bytes()
        disk.write(key, code)
    runtime = Library(code, "tilewright-runtime", permanent=True).symbols
    runtime.tw_time.restype = c_double
    runtime.tw_time.argtypes = [c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p]
    return runtime
