"""A loaded kernel of any GPU back end, called with tensors by name."""

import copy
import sys
from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from tilewright.problems.errors import InputError
from tilewright.problems.places import PACKED
from tilewright.problems.verbose import call_lines, is_verbose
from tilewright.runtime.device import DeviceRoutine, Memory, SizeValues
from tilewright.runtime.module import CompiledModule, Routine
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.library import Library
from tilewright.runtime.portable.solving import solve
from tilewright.runtime.portable.tensors import (
    mark_written,
)
from tilewright.runtime.signature import signature

Arguments = Mapping[str, Argument]


class DeviceKernel(ABC):
    """Call it with the problem's inputs by name, and optionally the outputs to write into.

    Tensors on the device are used in place, and the call returns once the work is queued on
    `stream`. Anything else is copied there and back.
    """

    launcher: Callable[[Library, Routine], DeviceRoutine]
    memory_type: Callable[[int, int], Memory]

    def __init__(self, module: CompiledModule, match: str = "given") -> None:
        self.problem, self.target = module.problem.text, module.target.name
        self.instructions, self.config, self.match = module.instructions, module.config, match
        self.packed_bytes = module.packed_bytes
        library = Library(module.code, "kernel")
        self._run = self.launcher(library, module.run)
        self._pack = self.launcher(library, module.pack) if module.pack else None
        self._ranges = module.problem.ranges
        self._constants = set(self._pack.names) - {PACKED, *self._ranges} if self._pack else set()
        self._arguments = {each["name"]: Argument(**each) for each in signature(module.problem)}
        self._outputs = list(module.problem.outputs)
        self._results = namedtuple("Outputs", self._outputs)  # type: ignore[misc]
        self._in_place = getattr(module.problem, "inplace", False)
        self._lines = partial(call_lines, module.problem) if is_verbose() else None
        self._bound: frozenset[str] = frozenset()
        self._held: dict[str, Memory] = {}
        self._defaults: dict[int, dict[str, Memory]] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self.problem}: {self._about()}>"

    def __call__(self, *positional: object, stream: object = None, **given: object) -> Any:
        if positional:
            raise InputError(f"pass arguments by name: {', '.join(self._arguments)}")
        return self._returned(self._checked(given, stream)[1])

    def _checked(self, given: Mapping[str, object], stream: object) -> tuple["Call", list[object]]:
        """Make the call that checks and converts everything, and give its results."""
        call = self._prepare(given, stream, values := self._sizes(given))
        arguments = call.arguments
        needed = (a for a in arguments.values() if a.read and a.name not in self._bound)
        if missing := [a for a in needed if a.name not in call.addresses]:
            raise InputError(
                "missing " + ", ".join(f"{a.name} ({a.type} {a.shape})" for a in missing)
            )
        overlaps = list(self._overlaps(arguments, call.addresses))  # New outputs can have none.
        results = [call.output(arguments[name], given.get(name)) for name in self._outputs]
        for output, other in overlaps:
            # Kernels write while they still read, so they get a copy of any input under an output.
            if other.written:
                raise InputError(f"the outputs {output} and {other.name} overlap")
            copied = self.memory_type(other.nbytes, call.device)
            call.hold(other.name, copied.fill(call.addresses[other.name], call.stream))
        if self._pack and self._packs(given):
            call.hold(PACKED, self.memory_type(self.packed_bytes, call.device))
            self._pack(call.addresses, call.stream)
        self._run(call.addresses, call.stream)
        call.finish()
        mark_written(map(given.get, self._outputs))
        if self._lines:
            sys.stderr.write(self._lines(values, self._about()) + "\n")
        return call, results

    def bind(self, stream: object = None, **constants: object) -> Self:
        """A kernel that keeps its own copy of these inputs, packed once if they are weights."""
        changing = {*self._outputs, *self._ranges}
        changing |= {name for name, argument in self._arguments.items() if argument.ranges}
        if wrong := [name for name in constants if name in changing]:
            raise InputError(f"{wrong[0]} cannot be bound: it changes with each call")
        least = {name: each.low for name, each in self._ranges.items()}
        call, bound = self._prepare(constants, stream, least), copy.copy(self)
        bound._bound, bound._held = self._bound | constants.keys(), dict(self._held)
        kept = set(constants)
        if self._pack and self._constants & kept and self._constants <= call.addresses.keys():
            bound._held[PACKED] = call.hold(
                PACKED, self.memory_type(self.packed_bytes, call.device)
            )
            self._pack(call.addresses, call.stream)
            if self._constants <= bound._bound:  # No call can make it pack again.
                kept -= self._constants.difference(self._run.names)
        for name in kept:
            memory = self.memory_type(self._arguments[name].nbytes, call.device)
            bound._held[name] = memory.fill(call.addresses[name], call.stream)
        call.wait()
        return bound

    def _returned(self, results: Sequence[Any]) -> object:
        return results[0] if len(results) == 1 else self._results(*results)

    def _packs(self, given: Mapping[str, object]) -> bool:
        return PACKED not in self._held or not self._constants.isdisjoint(given)

    @abstractmethod
    def _new_call(self, given: Mapping[str, object], stream: object) -> "Call": ...

    def _sizes(self, given: Mapping[str, object]) -> dict[str, int]:
        present = {name: value for name, value in given.items() if value is not None}
        return solve(self._ranges, self._arguments, present) if self._ranges else {}

    def _about(self) -> str:
        return f"{self.target} {self.instructions} {self.config} match={self.match}"

    def _prepare(
        self, given: Mapping[str, object], stream: object, values: Mapping[str, int]
    ) -> "Call":
        given = {name: value for name, value in given.items() if name not in values}
        for name in given:
            if name in self._bound:
                raise InputError(f"{name} is already bound; bind the original kernel to change it")
            if name not in self._arguments:
                raise InputError(f"unknown argument {name!r}; use {', '.join(self._arguments)}")
        call = self._new_call(given, stream)
        call.sizes = SizeValues(values)
        call.addresses |= call.sizes.addresses
        call.arguments = {name: argument.at(values) for name, argument in self._arguments.items()}
        call.held = self._defaults_on(call.device) | self._held
        for name, argument in self._arguments.items():
            if argument.ranges and argument.default is not None and given.get(name) is None:
                call.held[name] = call.hold(name, self._filled(call.arguments[name], call.device))
        call.addresses |= {name: memory.address for name, memory in call.held.items()}
        for name, value in given.items():
            if value is not None:
                call.take(call.arguments[name], value)
        return call

    def _defaults_on(self, device: int) -> dict[str, Memory]:
        if device not in self._defaults:
            optional = (a for a in self._arguments.values() if a.default is not None)
            self._defaults[device] = {
                a.name: self._filled(a, device) for a in optional if not a.ranges
            }
        return self._defaults[device]

    def _filled(self, argument: Argument, device: int) -> Memory:
        return self.memory_type(argument.nbytes, device).upload(argument.filled())

    def _overlaps(
        self, arguments: Arguments, addresses: Mapping[str, int]
    ) -> Iterator[tuple[str, Argument]]:
        """Each output with another argument under it, unless the two are meant to be one."""
        for output in filter(addresses.__contains__, self._outputs):
            start, size = addresses[output], arguments[output].nbytes
            for name, other in arguments.items():
                at = addresses.get(name)
                meant = self._in_place and at == start and name in ("src", "src0")
                if at and -other.nbytes < at - start < size and name != output and not meant:
                    yield output, other


class Call(ABC):
    """The device addresses of one call's arguments, with the memory and copies that they need."""

    arguments: Arguments
    """Those of the kernel, at the call's `sizes`."""
    held: dict[str, Memory]
    """What is bound, and defaults."""
    sizes: SizeValues
    device: int
    stream: int

    def __init__(self, memory_type: Callable[[int, int], Memory]) -> None:
        self._memory_type, self.addresses = memory_type, dict[str, int]()
        self._temporaries: list[object] = []
        self._copies: list[Callable[[], object]] = []

    def hold(self, name: str, memory: Memory) -> Memory:
        self._temporaries.append(memory)
        self.addresses[name] = memory.address
        return memory

    @abstractmethod
    def take(self, argument: Argument, value: Any) -> None:
        """Find the address of a given argument."""

    @abstractmethod
    def wait(self) -> None:
        """For the stream's work to end."""

    def output(self, argument: Argument, given: object) -> object:
        """What the call returns for an output: a new tensor beside the inputs, if none is given."""
        if given is None:
            self._upload(argument, given := argument.empty())
        return given

    def finish(self) -> None:
        for each in self._copies:
            each()

    def _upload(self, argument: Argument, value: object) -> None:
        array, original = argument.memory(value)
        memory = self.hold(argument.name, self._memory_type(argument.nbytes, self.device))
        memory.upload(array, self.stream)
        if argument.written:
            self._copies.append(partial(memory.download, array, self.stream))
            if original is not None:
                self._copies.append(partial(argument.decode, array, original))
