"""A loaded kernel, called with tensors by name."""

import copy
import struct
import threading
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from tilewright.problems.errors import InputError
from tilewright.problems.sizes import Range
from tilewright.runtime.portable import sparse
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.memory import LINE, Array, address, duplicate, lasting
from tilewright.runtime.portable.solving import solve
from tilewright.runtime.portable.tensors import describe_torch, is_torch, mark_written

PACKED = "packed"

_MOST_ROUTES = 4096
_kept = threading.local()


class EntryPoint:
    """Native code over a table of pointers, one for each name. None stands for NULL.

    `layout(*pick(addresses))` is the table for addresses by name.
    """

    def __init__(self, names: Sequence[str | None], call: Callable[[bytes], None]) -> None:
        self.names = tuple(names)
        self.call = call
        self.layout = struct.Struct("".join("P" if name else "8x" for name in names)).pack
        used = list(filter(None, names))
        self.pick = itemgetter(*used) if len(used) > 1 else lambda at: [at[n] for n in used]

    def table(self, addresses: Mapping[str, int]) -> bytes:
        return self.layout(*self.pick(addresses))


class _Route:
    """All about a call but where its tensors are. Once tensors of some shapes, strides and types
    have passed the checks and been used in place, others like them go straight through."""

    arguments: dict[str, Argument]
    held: dict[str, Array]
    addresses: dict[str, int]
    new_outputs: list[Argument]
    gives_torch: bool
    torch_outputs: list[str]
    """The outputs that are given, as PyTorch tensors."""
    neighbours: list[tuple[str, str, int, int]]
    """An output, another tensor, and the distances between which that overlaps the output."""
    pack: EntryPoint | None
    run: EntryPoint


class Kernel:
    """Call it with the problem's inputs by name, and optionally the outputs to write into.

    `problem` is the problem's text, `target` and `instructions` say what does the arithmetic,
    `config` holds the schedule's name and knobs, and `match` says where they came from.
    """

    def __init__(
        self,
        about: Mapping[str, Any],
        arguments: Sequence[Argument],
        run: EntryPoint,
        pack: EntryPoint | None = None,
        packed_bytes: int = 0,
        unpacked: EntryPoint | None = None,
        ranges: Mapping[str, Range] | None = None,
    ) -> None:
        """A bundle has an `unpacked` entry, which packs for one call, and sees to overlaps.

        `ranges` are the sizes, if there may be some that no argument has.
        """
        self.problem: str = about["problem"]
        self.target: str = about["target"]
        self.instructions: str = about["instructions"]
        self.config: Mapping[str, int | str] = about["config"]
        self.match: str = about["match"]
        self.packed_bytes = packed_bytes
        self._run, self._pack, self._unpacked = run, pack, unpacked
        self._arguments = {argument.name: argument for argument in arguments}
        self._outputs = [argument.name for argument in arguments if argument.written]
        self._results = _results(self._outputs)
        self._ranges = ranges or {name: r for a in arguments for name, r in a.ranges.items()}
        self._constants = set(filter(None, pack.names if pack else ())) - {PACKED, *self._ranges}
        self._bound: frozenset[str] = frozenset()
        self._held = _defaults([a for a in arguments if not a.ranges])
        self._routes: dict[object, _Route] = {}
        self._is_sparse = any(argument.matrix for argument in arguments)

    def __repr__(self) -> str:
        knobs = " ".join(f"{name}={value}" for name, value in self.config.items())
        return f"<Kernel {self.problem}: {self.target} {self.instructions} {knobs} ({self.match})>"

    def __call__(self, *positional: object, **given: object) -> Any:
        if positional:
            raise InputError(f"pass arguments by name: {', '.join(self._arguments)}")
        layouts: tuple[object, ...] = ()
        addresses: dict[str, int] = {}
        for name, value in given.items():
            if type(value) is not np.ndarray:
                layouts, addresses = describe_torch(given)
                break
            layouts += (name, value.shape, value.strides, value.dtype, value.flags.num)
            addresses[name] = address(value)
        if not (route := self._routes.get(layouts)):
            return self._first_call(given, layouts)
        for output in route.new_outputs:
            if route.gives_torch:
                given[output.name] = tensor = output.empty_torch()
                addresses[output.name] = tensor.data_ptr() or LINE  # An empty one has no address.
            else:
                given[output.name] = array = output.empty()
                addresses[output.name] = address(array)
        _launch(route, route.addresses | addresses, self.packed_bytes)
        if route.torch_outputs:
            mark_written(map(given.get, route.torch_outputs))
        return self._results(given)

    def bind(self, **constants: object) -> "Kernel":
        """A kernel that keeps its own copy of these inputs, packed once if they are weights."""
        constants = self._with_entries(constants)
        self._check_names(constants)
        bound = copy.copy(self)
        bound._bound, bound._routes = self._bound | constants.keys(), {}
        bound._held = held = dict(self._held)
        for name, value in constants.items():
            argument = self._arguments[name]
            if argument.written or argument.ranges:
                raise InputError(f"{name} cannot be bound: it changes with each call")
            held[name] = argument.memory(value)[0]
        if self._pack and self._constants & constants.keys() and self._constants <= held.keys():
            held[PACKED] = lasting(self.packed_bytes)
            least = {name: np.array(each.low, np.int64) for name, each in self._ranges.items()}
            self._pack.call(self._pack.table(_addresses(held | least)))
            # While a call can still replace a default that was packed, it needs the originals.
            if self._constants <= bound._bound:
                for name in self._constants.difference(self._run.names):
                    del held[name]
        for name in constants.keys() & held.keys():
            held[name] = duplicate(
                address(held[name]), self._arguments[name].nbytes or held[name].nbytes
            )
        return bound

    def memory(self, given: Mapping[str, object]) -> dict[str, Array]:
        """Not public. The memory of every argument of a call, for one who times it."""
        route = self._route(given)
        converted = _convert(route, _with_outputs(route, given))
        return route.held | {name: memory for name, (memory, _) in converted.items()}

    @property
    def entry_points(self) -> tuple[EntryPoint, EntryPoint | None]:
        """Not public. Those that run and pack, for one who vouches for every address."""
        return self._run, self._pack

    def _first_call(self, given: dict[str, object], layouts: object) -> object:
        """The call that checks and converts everything."""
        given = self._with_entries({n: value for n, value in given.items() if value is not None})
        if any(self._arguments[name].matrix for name in given.keys() & self._arguments.keys()):
            layouts = None  # Indices are checked in every call.
        layouts = layouts if self._ranges.keys().isdisjoint(given) else None
        route = self._route(given)
        converted = _convert(route, given := _with_outputs(route, given))
        memories = {name: memory for name, (memory, _) in converted.items()}
        _launch(route, route.addresses | _addresses(memories), self.packed_bytes)
        for name in self._outputs:
            memory, original = converted[name]
            if original is not None:
                route.arguments[name].decode(memory, original)
        if layouts and all(original is None for _, original in converted.values()):
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            self._routes[layouts] = route
        mark_written(map(given.get, route.torch_outputs))
        return self._results(given)

    def _route(self, given: Mapping[str, object]) -> _Route:
        arguments, held = self._arguments, self._held
        self._check_names({name: v for name, v in given.items() if name not in self._ranges})
        if self._ranges:
            values = solve(self._ranges, arguments, given)
            sized = {name: a.at(values) for name, a in arguments.items() if a.ranges}
            counts = {name: np.array(value, np.int64) for name, value in values.items()}
            arguments, held = arguments | sized, held | _defaults(list(sized.values())) | counts
            given = {name: value for name, value in given.items() if name not in values}
        needed = [a for a in arguments.values() if a.read and a.name not in self._bound]
        if missing := [a for a in needed if a.name not in given and a.name not in held]:
            listed = ", ".join(f"{a.name} ({a.type} {a.shape})" for a in missing)
            raise InputError(f"missing {listed}")
        route = _Route()
        route.arguments, route.held, route.addresses = arguments, held, _addresses(held)
        route.new_outputs = [arguments[name] for name in self._outputs if name not in given]
        route.gives_torch = bool(needed) and is_torch(given.get(needed[0].name))
        route.torch_outputs = [name for name in self._outputs if is_torch(given.get(name))]
        route.neighbours = [
            (output, name, -arguments[name].nbytes, arguments[output].nbytes)
            for output in self._outputs
            for name in given
            if output in given and name != output and arguments[name].nbytes and not self._unpacked
        ]
        packs = PACKED not in held or not self._constants.isdisjoint(given)
        route.pack = self._pack if packs and not self._unpacked else None
        route.run = self._unpacked if packs and self._unpacked else self._run
        return route

    def _with_entries(self, given: dict[str, object]) -> dict[str, object]:
        return sparse.unpacked(self._arguments, given) if self._is_sparse else given

    def _check_names(self, given: Mapping[str, object]) -> None:
        for name in given:
            if name in self._bound:
                raise InputError(f"{name} is already bound; bind the original kernel to change it")
            if name not in self._arguments:
                raise InputError(f"unknown argument {name!r}; use {', '.join(self._arguments)}")


def _with_outputs(route: _Route, given: Mapping[str, object]) -> dict[str, object]:
    new = Argument.empty_torch if route.gives_torch else Argument.empty
    return {**given, **{output.name: new(output) for output in route.new_outputs}}


def _convert(route: _Route, tensors: Mapping[str, object]) -> dict[str, tuple[Array, Array | None]]:
    return {n: route.arguments[n].memory(v) for n, v in tensors.items() if n in route.arguments}


def _launch(route: _Route, addresses: dict[str, int], packed_bytes: int) -> None:
    copies = []
    for output, name, before, after in route.neighbours:
        # Kernels write while they still read, so they get a copy of any input under an output.
        if before < (distance := addresses[name] - addresses[output]) < after:
            other = route.arguments[name]
            if other.written:
                raise InputError(f"the outputs {output} and {name} overlap")
            if distance or not other.in_place:
                copies.append(duplicate(addresses[name], other.nbytes))
                addresses[name] = address(copies[-1])
    if route.pack:
        addresses[PACKED] = _passing_buffer(packed_bytes)
        route.pack.call(route.pack.table(addresses))
    run = route.run
    run.call(run.layout(*run.pick(addresses)))


def _passing_buffer(size: int) -> int:
    """The address of room for weights packed for one call. Each thread reuses its largest."""
    if getattr(_kept, "size", -1) < size:
        _kept.buffer = lasting(size)
        _kept.size, _kept.address = size, address(_kept.buffer)
    start: int = _kept.address
    return start


def _defaults(arguments: Sequence[Argument]) -> dict[str, Array]:
    return {each.name: each.filled() for each in arguments if each.default is not None}


def _addresses(memories: Mapping[str, Array]) -> dict[str, int]:
    return {name: address(memory) for name, memory in memories.items()}


def _results(names: Sequence[str]) -> Callable[[Mapping[str, object]], object]:
    """From a call's tensors to what it returns: one output bare, several as a named tuple."""
    pick = itemgetter(*names)
    if len(names) == 1:
        return pick
    outputs: Any = namedtuple("Outputs", names)  # type: ignore[misc]
    return lambda tensors: outputs(*pick(tensors))
