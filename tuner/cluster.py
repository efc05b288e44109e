"""Tuning on a Dask cluster. Workers build, check and time; only the coordinator writes records."""

import contextlib
import os
import socket
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from tilewright.deploy.database.records import Roof, Trial, identity
from tilewright.deploy.database.writing import Database
from tilewright.problems.errors import InputError, TilewrightError
from tilewright.targets import affinity
from tilewright.targets.machine import Machine
from tilewright.tuner.measure.measurer import Batch, Measurer, Setup
from tilewright.tuner.model.correction import Features
from tilewright.tuner.search.tasks import Result, TaskScheduler
from tilewright.tuner.session import Progress, Session

try:
    import dask.system
    import distributed
except ImportError:
    raise InputError("a cluster needs Dask: install tilewright[cluster]") from None

WAIT_SECONDS = 60
"""How long to wait for a first worker, or for another of a kind that has work left."""

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Station:
    """A Dask worker. Those of one `site`, a host or one of its GPUs, take turns."""

    setup: Setup
    machine: Machine
    site: str
    release: str


# What runs on a Dask worker.

_measurers: dict[Setup, Measurer] = {}


def _describe(setup: Setup) -> Station:
    # Name the cores, since Dask sets OMP_NUM_THREADS to 1 in every worker.
    cores = setup.cores or sorted(affinity.cpus())[: dask.system.cpu_count()]
    setup = replace(setup, cores=tuple(cores))
    machine = setup.machine()
    selector = machine.target.backend.selector
    gpu = selector and os.environ.get(selector, "0").split(",")[0]
    return Station(setup, machine, f"{socket.gethostname()} {gpu}", version("tilewright"))


def _run(
    setup: Setup, batch: Batch
) -> tuple[list[tuple[Trial, Roof | None]], list[Features | None]]:
    if setup not in _measurers:
        _measurers[setup] = Measurer(setup)
    try:
        return list(_measurers[setup].run(batch)), _measurers[setup].describe(batch)
    except BaseException:
        _measurers.pop(setup).close()
        raise


def _release() -> None:
    while _measurers:
        _measurers.popitem()[1].close()


# What runs on the coordinator.


def run_on_cluster(session: Session, cluster: object) -> list[Result]:
    with _client(cluster) as client, Database(session.db) as database:
        try:
            return _Coordinator(session, database, client).run()
        finally:
            with contextlib.suppress(OSError, RuntimeError):  # The scheduler may be what failed.
                client.run(_release, on_error="ignore")


@contextlib.contextmanager
def _client(cluster: Any) -> Iterator[Any]:
    if isinstance(cluster, distributed.Client):
        yield cluster
        return
    if not isinstance(cluster, str) or not cluster:
        raise InputError(f"cluster is {cluster!r}; use a scheduler's address or a Dask client")
    try:
        client = distributed.Client(cluster, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {cluster}: {error}") from None
    with client:
        yield client


@dataclass(frozen=True)
class _Flight:
    address: str
    station: Station
    batch: Batch
    start: float


class _Coordinator:
    def __init__(self, session: Session, database: Database, client: Any) -> None:
        self._session, self._database, self._client = session, database, client
        self._stations: dict[str, Station] = {}
        self._known: set[str] = set()
        self._tasks: dict[object, TaskScheduler] = {}
        self._queued: dict[object, list[Batch]] = defaultdict(list)
        self._flights: dict[Any, _Flight] = {}

    def run(self) -> list[Result]:
        active = time.monotonic()
        with Progress(self._session, None) as progress:
            while True:
                self._take_roll()
                self._dispatch()
                if self._flights:
                    self._collect(progress)
                    active = time.monotonic()
                elif self._tasks and not any(self._queued.values()):
                    return [result for tasks in self._tasks.values() for result in tasks.results()]
                elif time.monotonic() - active > WAIT_SECONDS:
                    kinds = [
                        self._tasks[kind].machine.model for kind, q in self._queued.items() if q
                    ]
                    raise TilewrightError(
                        f"the cluster has had no worker for {', '.join(kinds) or 'this target'}"
                        f" for {WAIT_SECONDS} s; the finished trials are stored"
                    )
                else:
                    time.sleep(_POLL_SECONDS)

    def _take_roll(self) -> None:
        """Admit the workers that have joined, and take back the batches of those that are gone."""
        if self._client.status != "running":
            raise TilewrightError("lost the Dask scheduler; the finished trials are stored")
        alive = set(self._client.nthreads())
        for address in self._stations.keys() - alive:
            del self._stations[address]
        for future, flight in list(self._flights.items()):
            if flight.address not in alive and not future.done():
                self._take_back(future)
        joined, self._known = sorted(alive - self._known), alive
        if joined:
            setup = self._session.setup
            replies = self._client.run(_describe, setup, workers=joined, on_error="return")
            for address, reply in replies.items():
                self._admit(address, reply)
            if not self._tasks and any(isinstance(r, InputError) for r in replies.values()):
                raise InputError(f"no worker can tune: {next(iter(replies.values()))}")

    def _admit(self, address: str, station: Station | Exception) -> None:
        if isinstance(station, Exception):
            warnings.warn(f"left out worker {address}: {station}", stacklevel=2)
        elif station.release != version("tilewright"):
            warnings.warn(
                f"left out worker {address}: it has Tilewright {station.release}", stacklevel=2
            )
        else:
            self._stations[address] = station
            if (kind := identity(station.machine)) not in self._tasks:
                tasks = self._session.task_scheduler(
                    self._database, station.machine, station.setup.workers()
                )
                self._tasks[kind] = tasks
                for problem, reason in tasks.refused.items():
                    warnings.warn(
                        f"skipped {problem} on {station.machine.model}: {reason}", stacklevel=2
                    )

    def _dispatch(self) -> None:
        for address, station in list(self._stations.items()):
            kind = identity(station.machine)
            if all(flight.station.site != station.site for flight in self._flights.values()):
                queued = self._queued[kind]
                if batch := queued.pop() if queued else self._tasks[kind].next_batch():
                    arguments = _run, station.setup, batch
                    future = self._client.submit(*arguments, workers=[address], pure=False)
                    self._flights[future] = _Flight(address, station, batch, time.monotonic())
        staffed = {identity(station.machine) for station in self._stations.values()}
        for idle in self._tasks.keys() - staffed:
            if not self._queued[idle] and (batch := self._tasks[idle].next_batch()):
                self._queued[idle].append(batch)

    def _collect(self, progress: Progress) -> None:
        # Not `distributed.wait`, which works only through the process's default client.
        end = time.monotonic() + _POLL_SECONDS
        while time.monotonic() < end and not any(future.done() for future in self._flights):
            time.sleep(_POLL_SECONDS / 20)
        for future, flight in list(self._flights.items()):
            if not future.done():
                continue
            try:
                # With a time limit: a result that was lost with its worker would never come.
                trials, described = future.result(timeout=10)
            except Exception as error:
                warnings.warn(f"left out worker {flight.address}: {error!r}", stacklevel=2)
                self._stations.pop(flight.address, None)
                self._take_back(future)
                continue
            del self._flights[future]
            tasks = self._tasks[identity(flight.station.machine)]
            for trial, roof in trials:
                tasks.record(flight.batch, trial, roof)
                progress.advance(flight.batch, trial)
            tasks.finish(flight.batch, time.monotonic() - flight.start, described)

    def _take_back(self, future: Any) -> None:
        flight = self._flights.pop(future)
        future.cancel()
        self._queued[identity(flight.station.machine)].append(flight.batch)
