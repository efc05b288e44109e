"""Running and timing kernels on this host's GPU, through the launcher that they ship with.

Processes that share the GPU take turns at it, so that none disturbs another's timing.
"""

import fcntl
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

from tilewright.problems.places import PACKED
from tilewright.runtime import cache
from tilewright.runtime.device import DeviceRoutine, Memory, SizeValues
from tilewright.runtime.executable import link
from tilewright.runtime.module import CompiledModule, Routine
from tilewright.runtime.portable.library import Library
from tilewright.targets.machine import Machine
from tilewright.tuner.check.case import Case
from tilewright.tuner.measure.device import LinkedKernel, Runner

_MOST_COPIES = 64
_CAPTURED_CALLS = 16
_WARM_UP_SECONDS = 0.1
_LONG_SECONDS = 0.00025
"""Calls that take longer hardly overlap, and so need no long graph."""


Replay = Callable[[], object]


class GpuDevice:
    def __init__(self, machine: Machine, stream_type: Callable[[Machine], "Stream"]) -> None:
        self._machine, self._stream_type = machine, stream_type
        self._mirrors: weakref.WeakKeyDictionary[Case, _Mirror] = weakref.WeakKeyDictionary()

    def link(self, module: CompiledModule) -> LinkedKernel:
        return LinkedKernel(module, link(module).code)

    def load(self, binary: LinkedKernel, case: Case) -> "GpuRunner":
        library = Library(binary.linked, "kernel")
        with self._stream.turn(alone=False):
            if case not in self._mirrors:
                self._mirrors[case] = _Mirror(case, self._machine, self._stream)
            return GpuRunner(binary.module, library, case, self._mirrors[case], self._stream)

    @contextmanager
    def steady(self, runners: Sequence[Runner]) -> Iterator[None]:
        """A busy GPU soon lowers its clock to stay within its power, and a burst would not show
        that. No other tuner gets a turn meanwhile."""
        with self._stream.turn():
            seconds = [runner.time(1, True) for runner in runners]  # Captures leave the GPU idle.
            runners[0].time(math.ceil(_WARM_UP_SECONDS / max(seconds[0], 1e-6)), True)
            yield

    def peak(self, instructions: str) -> float:
        return 0.0

    def bandwidth(self, footprint: int) -> float:
        """That of a copy far larger than L2, counting bytes read and written."""
        size, stream = 8 * self._machine.l2, self._stream
        source, target = stream.allocate(size), stream.allocate(size)
        copy = stream.recorded(partial(target.fill, source.address))
        with stream.turn():
            return 2 * size / min(stream.time(copy, 4) for _ in range(3))

    @cached_property
    def _stream(self) -> "Stream":
        return self._stream_type(self._machine)


class GpuRunner:
    """Calls are timed in a graph, over copies of the inputs that together overflow L2. So they
    are always cold, as the layers of a model find their weights. Every call writes its results to
    one place, as it would with a caching allocator."""

    def __init__(
        self,
        module: CompiledModule,
        library: Library,
        case: Case,
        mirror: "_Mirror",
        stream: "Stream",
    ) -> None:
        self._case, self._mirror, self._stream = case, mirror, stream
        self._run = stream.launcher(library, module.run)
        self._packed = [stream.allocate(module.packed_bytes) for _ in mirror.addresses]
        pairs = zip(mirror.addresses, self._packed, strict=True)
        self._sets = [addresses | {PACKED: packed.address} for addresses, packed in pairs]
        if module.pack:
            pack = stream.launcher(library, module.pack)
            for addresses in self._sets:
                pack(addresses, stream.handle)

    def run(self) -> None:
        memory, stream = self._mirror.copies[0], self._stream.handle
        outputs = [self._case.buffers[name] for name in self._case.problem.outputs]
        with self._stream.turn(alone=False):
            for buffer in outputs:
                memory[buffer].upload(buffer.memory, stream)
            self._run(self._sets[0], stream)
            for buffer in outputs:
                memory[buffer].download(buffer.memory, stream)

    def time(self, calls: int, cold: bool) -> float:
        graph, length = self._graph
        with self._stream.turn():
            return self._stream.time(graph, -(-calls // length)) / length

    @cached_property
    def _graph(self) -> tuple[Replay, int]:
        """With its number of calls. Each overlaps the one before, but for the first, so kernels can
        be compared only in graphs of one length."""
        graph, count = self._captured(1), len(self._sets)
        with self._stream.turn():
            if self._stream.time(graph, 1) / count > _LONG_SECONDS:
                return graph, count
        rounds = -(-_CAPTURED_CALLS // count)
        return self._captured(rounds), rounds * count

    def _captured(self, rounds: int) -> Replay:
        def enqueue(stream: int) -> None:
            for addresses in self._sets * rounds:
                self._run(addresses, stream)

        return self._stream.recorded(enqueue)


class Stream(ABC):
    """A queue of work on a device that is known among the host's by its `name`."""

    launcher: Callable[[Library, Routine], DeviceRoutine]

    def __init__(self, handle: int, name: str) -> None:
        self.handle = handle
        cache.directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = cache.directory() / f"gpu-{name}.lock"
        self._is_held = False

    @contextmanager
    def turn(self, alone: bool = True) -> Iterator[None]:
        """Have the GPU until all that is queued within has ended. What is not timed need not be
        `alone`, which matters where the driver compiles at a first call."""
        mode = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
        with ExitStack() as stack:
            if not self._is_held:
                fcntl.flock(stack.enter_context(self._lock.open("w")), mode)
                stack.callback(setattr, self, "_is_held", False)
                self._is_held = True
            yield
            self.wait()

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def allocate(self, size: int) -> Memory: ...

    @abstractmethod
    def recorded(self, enqueue: Callable[[int], object]) -> Replay:
        """What queues here the work that `enqueue` puts on the stream that it is given."""

    @abstractmethod
    def time(self, replay: Replay, replays: int) -> float:
        """Seconds for one replay. An untimed one goes first, so the GPU is never kept waiting."""


class _Mirror:
    """Copies on the GPU of a case's buffers, margins included."""

    def __init__(self, case: Case, machine: Machine, stream: Stream) -> None:
        read = sum(spec.nbytes for spec in case.problem.inputs.values())
        count = min(_MOST_COPIES, 1 + -(-3 * machine.l2 // max(1, read)))
        first = {
            buffer: stream.allocate(buffer.memory.size).upload(buffer.memory, stream.handle)
            for buffer in dict.fromkeys(case.buffers.values())
        }
        inputs = {case.buffers[name]: first[case.buffers[name]] for name in case.problem.inputs}
        self.copies = [first] + [
            first
            | {b: stream.allocate(m.size).fill(m.address, stream.handle) for b, m in inputs.items()}
            for _ in range(count - 1)
        ]
        self._sizes = SizeValues(case.sizes)
        self.addresses = [
            {name: copy[buffer].address + buffer.start for name, buffer in case.buffers.items()}
            | self._sizes.addresses
            for copy in self.copies
        ]
