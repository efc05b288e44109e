"""Worker processes that stay alive between calls, and are replaced when they crash or hang."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

from tilewright.problems import custom
from tilewright.problems.errors import InputError, TilewrightError
from tilewright.targets import affinity

_START_SECONDS = 120
_ATTEMPTS = 3


@dataclass(frozen=True)
class RemoteCall:
    """A function that a worker can import, as `module:name`."""

    function: str
    arguments: tuple[object, ...]
    timeout: float


@dataclass(frozen=True)
class Failure:
    """Why a call gave no result: its status is wrong, unsupported, failed, crashed or timeout."""

    status: str
    reason: str


class _Worker:
    def __init__(self, cores: Iterable[int], environment: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        self.deadline, self.starting = 0.0, True
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        numbers = map(str, (theirs.fileno(), os.getpid(), *cores))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", *numbers],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0,  # Ctrl-C is for the coordinator to handle.
            )

    def send(self, call: RemoteCall) -> None:
        self.deadline = time.monotonic() + (_START_SECONDS if self.starting else call.timeout)
        self._log.truncate(0)
        with contextlib.suppress(OSError):  # If it has died, receiving will tell.
            self.connection.send((call.function, call.arguments))

    def last_words(self) -> tuple[int, str]:
        """The exit status of a worker that has died, and a description."""
        status = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        end = f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
        return status, ": ".join(
            [f"the worker died ({end})", *(ascii(line)[1:-1] for line in lines[-1:])]
        )

    def stop(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.connection.close()
        self._log.close()


class Pool:
    """Workers on a set of cores. They die with the thread that started them, however it ends."""

    def __init__(self, size: int, cores: Iterable[int] = (), **environment: str) -> None:
        if custom.loading:
            raise InputError(
                f"{custom.loading[-1]} tunes whenever it is run for its operators; "
                'put that under `if __name__ == "__main__":`'
            )
        search_path = os.pathsep.join(filter(None, sys.path))
        environment |= {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"}
        # Bound, the main thread of every worker would sit on the same core.
        environment = {
            k: v for k, v in os.environ.items() if k not in affinity.BINDING
        } | environment
        cores = tuple(cores or affinity.cpus())
        self._start: Callable[[], _Worker] = lambda: _Worker(cores, environment)
        self._workers = [self._start() for _ in range(size)]

    def __len__(self) -> int:
        return len(self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def call(self, call: RemoteCall) -> Any:
        """The result of one call, or a `Failure`. It runs in the first worker."""
        [(_, result)] = self.map([call])
        return result

    def map(self, calls: Iterable[RemoteCall]) -> Iterator[tuple[int, Any]]:
        """Each call's position and result, as they end. The first runs in the first worker."""
        waiting = enumerate(calls)
        running: dict[int, tuple[int, RemoteCall, int]] = {}

        def begin(slot: int, position: int, call: RemoteCall, attempt: int = 1) -> None:
            running[slot] = position, call, attempt
            self._workers[slot].send(call)

        for slot, first in zip(range(len(self)), waiting, strict=False):
            begin(slot, *first)
        while running:
            slot, result, killed = self._next_result(running)
            position, call, attempt = running.pop(slot)
            if killed and attempt < _ATTEMPTS:
                begin(slot, position, call, attempt + 1)
                continue
            if following := next(waiting, None):
                begin(slot, *following)
            yield position, result

    def _next_result(
        self, running: Mapping[int, tuple[int, RemoteCall, int]]
    ) -> tuple[int, Any, bool]:
        """A worker's slot, its result, and whether it was killed from outside."""
        slots: dict[Connection[Any, Any], int] = {
            self._workers[slot].connection: slot for slot in running
        }
        slot = min(running, key=lambda slot: self._workers[slot].deadline)
        ready = wait(slots, max(0, self._workers[slot].deadline - time.monotonic()))
        if not ready:
            self._replace(slot)
            return slot, Failure("timeout", f"no end in {running[slot][1].timeout:.0f} s"), False
        slot = next(slot for connection, slot in slots.items() if connection in ready)
        try:
            result = self._workers[slot].connection.recv()
        except (EOFError, OSError):
            status, reason = self._workers[slot].last_words()
            killed = status in (-signal.SIGKILL, -signal.SIGTERM)
            if self._workers[slot].starting and not killed:
                raise TilewrightError(f"cannot start a worker: {reason}") from None
            self._replace(slot)
            return slot, Failure("crashed", reason), killed
        if self._workers[slot].starting:  # Its first message says that its imports are done.
            self._workers[slot].starting = False
            self._workers[slot].deadline = time.monotonic() + running[slot][1].timeout
            return self._next_result(running)
        if isinstance(result, OSError):
            raise TilewrightError(f"a worker cannot go on: {result}")
        if isinstance(result, Failure) and result.status == "crashed":
            self._replace(slot)
        return slot, result, False

    def _replace(self, slot: int) -> None:
        self._workers[slot].stop()
        self._workers[slot] = self._start()
