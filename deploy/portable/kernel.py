"""A loaded kernel, called with tensors by name."""

import copy
import struct
import threading
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np

from tilewright.deploy.portable.argument import Argument
from tilewright.deploy.portable.memory import Array, address, duplicate, lasting
from tilewright.deploy.portable.tensors import is_torch, to_torch
from tilewright.problems.errors import InputError

PACKED = "packed"
ROWS = "rows"

_kept = threading.local()


class Entry:
    """Native code over a table of pointers, one for each name. None stands for NULL."""

    def __init__(self, names: Sequence[str | None], call: Callable[[bytes], None]) -> None:
        self.names = tuple(names)
        self.call = call
        self._pack = struct.Struct("".join("P" if name else "8x" for name in names)).pack
        used = list(filter(None, names))
        self._pick = itemgetter(*used) if len(used) > 1 else lambda at: [at[n] for n in used]

    def table(self, addresses: Mapping[str, int]) -> bytes:
        return self._pack(*self._pick(addresses))


class Kernel:
    """Call it with the problem's inputs by name, and optionally the outputs to write into.

    `problem` is the problem's text, `target` and `instructions` say what does the arithmetic,
    `config` holds the schedule's name and knobs, and `match` says where they came from.
    """

    def __init__(
        self,
        about: Mapping[str, Any],
        arguments: Sequence[Argument],
        run: Entry,
        pack: Entry | None = None,
        packed_bytes: int = 0,
        unpacked: Entry | None = None,
    ) -> None:
        """A bundle's `run` also takes the table of `unpacked`, and sees to overlaps itself."""
        self.problem: str = about["problem"]
        self.target: str = about["target"]
        self.instructions: str = about["instructions"]
        self.config: Mapping[str, int | str] = about["config"]
        self.match: str = about["match"]
        self.packed_bytes = packed_bytes
        self._run, self._pack, self._unpacked = run, pack, unpacked
        self._arguments = {argument.name: argument for argument in arguments}
        self._outputs = [argument.name for argument in arguments if argument.written]
        self._constants = set(filter(None, pack.names)) - {PACKED} if pack else set()
        self._has_rows = any(argument.row_strides is not None for argument in arguments)
        self._by_rows: dict[int, tuple[dict[str, Argument], dict[str, Array]]] = {}
        self._bound: frozenset[str] = frozenset()
        self._held = {a.name: a.filled() for a in arguments if _has_fixed_default(a)}
        self._hold()

    def __repr__(self) -> str:
        knobs = " ".join(f"{name}={value}" for name, value in self.config.items())
        return f"<Kernel {self.problem}: {self.target} {self.instructions} {knobs} ({self.match})>"

    def __call__(self, *positional: Any, **given: Any) -> Any:
        if positional:
            raise InputError(f"pass arguments by name: {', '.join(self._arguments)}")
        table, _memory, results, copies = self.prepare(given, _passing_buffer)
        self._run.call(table)
        for argument, memory, array in copies:
            argument.decode(memory, array)
        return results[0] if len(results) == 1 else _outputs_type(*self._outputs)(*results)

    def bind(self, **constants: Any) -> "Kernel":
        """A kernel that keeps its own copy of these inputs, packed once if they are weights."""
        bound = copy.copy(self)
        bound._bound = self._bound | constants.keys()
        bound._held = held = dict(self._held)
        for name, value in constants.items():
            argument = self._arguments.get(name)
            if argument is None or name in self._bound:
                raise self._unexpected(name)
            if argument.written or argument.row_strides is not None:
                raise InputError(f"{name} cannot be bound: it changes with each call")
            held[name] = argument.memory(value)[0]
        if self._pack and self._constants & constants.keys() and self._constants <= held.keys():
            held[PACKED] = lasting(self.packed_bytes)
            addresses = {name: address(memory) for name, memory in held.items()}
            self._pack.call(self._pack.table(addresses))
            # While a call can still replace a default that was packed, it needs the originals.
            if self._constants <= bound._bound:
                for name in self._constants.difference(self._run.names):
                    del held[name]
        for name in constants.keys() & held.keys():
            held[name] = duplicate(address(held[name]), self._arguments[name].nbytes)
        bound._hold()
        return bound

    def prepare(
        self, given: Mapping[str, Any], allocate: Callable[[int], Array] = lasting
    ) -> tuple[bytes, list[Any], list[Any], list[tuple[Argument, Array, Array]]]:
        """Check, convert and pack for a call. Not public: the timer shares it with `__call__`.

        Gives the run routine's pointer table, the memory that must outlive it, what the call
        returns, and the outputs that must be copied from the kernel's memory afterwards.
        """
        arguments, addresses = self._arguments, self._addresses.copy()
        keep: list[Any] = [self._held]
        results, copies = [], []
        if self._has_rows:
            arguments, defaults = self._sized(given)
            keep.append(defaults)
            for name, memory in defaults.items():
                addresses[name] = address(memory)
        for name, value in given.items():
            if name not in arguments or name in self._bound:
                raise self._unexpected(name)
            argument = arguments[name]
            if value is None:
                continue
            memory, original = argument.memory(value)
            if original is not None and argument.written:
                copies.append((argument, memory, original))
            keep.append(memory)
            addresses[name] = address(memory)
        for name in self._required:
            if name not in addresses:
                raise self._missing(arguments, addresses)
        for name in self._outputs:
            argument = arguments[name]
            if name in addresses:
                results.append(given[name])
                if not self._unpacked:
                    _separate(argument, arguments, addresses, keep)
                continue
            result = argument.empty()
            memory = argument.encode(result) if argument.four_bit else result
            if argument.four_bit:
                copies.append((argument, memory, result))
            keep.append(memory)
            addresses[name] = address(memory)
            first = given.get(self._first)
            wants_torch = type(first) is not np.ndarray and is_torch(first)
            results.append(to_torch(result, argument.type) if wants_torch else result)
        if self._pack and (PACKED not in addresses or not self._constants.isdisjoint(given)):
            if self._unpacked:
                return self._unpacked.table(addresses), keep, results, copies
            keep.append(allocate(self.packed_bytes))
            addresses[PACKED] = address(keep[-1])
            self._pack.call(self._pack.table(addresses))
        return self._run.table(addresses), keep, results, copies

    def _hold(self) -> None:
        """Work out, once, what the held memory leaves for each call to supply."""
        self._addresses = {name: address(data) for name, data in self._held.items()}
        inputs = [a for a in self._arguments.values() if a.read and a.name not in self._bound]
        self._required = [argument.name for argument in inputs if argument.default is None]
        self._first = inputs[0].name if inputs else ""

    def _sized(self, given: Mapping[str, Any]) -> tuple[dict[str, Argument], dict[str, Array]]:
        """The arguments for as many rows as `src` has, and the memory that depends on that."""
        shape: Sequence[int] = getattr(given.get("src"), "shape", ())
        if len(shape) != (rank := len(self._arguments["src"].shape)):
            raise InputError(f"src must be an array of {rank} dimensions: it gives the row count")
        rows = shape[-2]
        if (sized := self._by_rows.get(rows)) is None:
            arguments = {name: a.with_rows(rows) for name, a in self._arguments.items()}
            varying = (a for a in arguments.values() if a is not self._arguments[a.name])
            defaults = {a.name: a.filled() for a in varying if a.default is not None}
            if len(self._by_rows) >= 1024:
                self._by_rows.clear()
            sized = self._by_rows[rows] = arguments, {ROWS: np.array(rows, np.int64), **defaults}
        return sized

    def _unexpected(self, name: str) -> InputError:
        if name in self._bound:
            return InputError(f"{name} is already bound; bind the original kernel to change it")
        return InputError(f"unknown argument {name!r}; use {', '.join(self._arguments)}")

    def _missing(self, arguments: Mapping[str, Argument], known: Mapping[Any, int]) -> InputError:
        missing = (arguments[name] for name in self._required if name not in known)
        return InputError("missing " + ", ".join(f"{a.name} ({a.type} {a.shape})" for a in missing))


def _has_fixed_default(argument: Argument) -> bool:
    return argument.default is not None and argument.row_strides is None


def _separate(
    output: Argument,
    arguments: Mapping[str, Argument],
    addresses: dict[str, int],
    keep: list[Any],
) -> None:
    """Kernels write while they still read, so give them a copy of any input under an output."""
    start = addresses[output.name]
    for name, other in arguments.items():
        at = addresses.get(name)
        if at and -other.nbytes < at - start < output.nbytes and other is not output:
            if other.in_place and at == start:
                continue
            if other.written:
                raise InputError(f"the outputs {output.name} and {name} overlap")
            keep.append(duplicate(at, other.nbytes))
            addresses[name] = address(keep[-1])


def _passing_buffer(size: int) -> Array:
    """Room for weights that are packed for one call. Each thread reuses its largest."""
    if not hasattr(_kept, "buffer") or _kept.buffer.size < size:
        _kept.buffer = lasting(size)
    buffer: Array = _kept.buffer
    return buffer


@cache
def _outputs_type(*names: str) -> Any:
    return namedtuple("Outputs", names)
