"""Time a workload beside oneDNN and PyTorch, and print the ratios.

    benchmarks/run --db tuning.db benchmarks/workloads/cpu-dense.txt

docs/benchmarks.md describes the method.
"""

import ctypes
import json
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module, util
from pathlib import Path

import click
import numpy as np

from peers import onednn
from peers.onednn_library import Library
from peers.side import Buffers, NotOfferedError, Side, compared, copy, random_buffers, values
from tilewright.deploy.database.records import Roof
from tilewright.deploy.lookup import query
from tilewright.problems import Problem, read_workload
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.runtime.executable import Executable
from tilewright.runtime.portable.memory import address
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config
from tilewright.targets import host
from tilewright.targets.machine import Machine
from tilewright.tuner.measure import probe, roofline

SAMPLE_SECONDS = 0.01
LEAST_ROUNDS = 5
MOST_SETS = 4096
# Only a guard that all sides solve the same problem: `tilewright check` holds the real bounds.
MOST_DISAGREEMENT = 0.05


@dataclass(frozen=True)
class Row:
    """`ratio` is the fastest peer's time over ours. `peers` has the seconds of every peer."""

    problem: str
    types: str
    config: str
    seconds: float
    peers: dict[str, float]
    ratio: float
    rate: str
    share: str

    @property
    def against_reference(self) -> bool:
        """Whether even the fastest peer fell back to its reference loops."""
        return bool(re.search(r"\bref", min(self.peers, key=self.peers.__getitem__)))


@dataclass(frozen=True)
class Contest:
    machine: Machine
    dnnl: Library
    db: str | None
    with_pytorch: bool
    is_cold: bool
    budget: float

    def run(self, problem: Problem) -> Row:
        match = query(self.db, problem, machine=self.machine, strict=True) if self.db else None
        tuned = match and match.config
        module = compiler.build(
            problem, self.machine, tuned or default_config(problem, self.machine)
        )
        sets = self._buffer_sets(problem)
        old_dst = sets[0][compared(problem)].copy()
        addresses = ({name: address(data) for name, data in each.items()} for each in sets)
        timer = Executable(module, self.machine.threads).raw_timer(*addresses)
        timer(1)
        result = values(problem.outputs[compared(problem)], sets[0][compared(problem)])
        ours = Side("Tilewright", module.instructions, timer, lambda: result)
        peers = list(self._peers(problem, sets, ours, old_dst))
        seconds, *others = alternate([ours, *peers], self.budget, warm_up=not self.is_cold)
        names = (f"{peer.name} {peer.kernel}" for peer in peers)
        return Row(
            problem.text,
            _types(problem),
            "tuned" if tuned else "default",
            seconds,
            dict(zip(names, others, strict=True)),
            min(others) / seconds,
            *self._rate(problem, module.instructions, seconds, len(sets)),
        )

    def _buffer_sets(self, problem: Problem) -> list[Buffers]:
        """One set, or for a cold cache, enough of them to fill the caches three times."""
        caches = self.machine.l3 + self.machine.threads * self.machine.l2
        count = -(-3 * caches // max(roofline.footprint(problem), 1)) if self.is_cold else 1
        if count > MOST_SETS:
            raise UnsupportedError("it is too small to push itself out of the caches")
        first = random_buffers(problem)
        return [first, *({n: copy(data) for n, data in first.items()} for _ in range(count - 1))]

    def _peers(
        self, problem: Problem, sets: Sequence[Buffers], ours: Side, old_dst: np.ndarray
    ) -> Iterator[Side]:
        required = onednn.sides(self.dnnl, problem, sets)
        makers = list(required)
        vendors = ("ip", "conv", "deconv", "rnn", "backward.conv")
        if problem.driver == "sparse":
            makers.append(partial(import_module("peers.scipy").side, problem, sets))
        elif self.with_pytorch and problem.driver not in vendors:
            makers.append(partial(import_module("peers.pytorch").side, problem, sets))
        reasons = []
        for make in makers:
            sets[0][compared(problem)][:] = old_dst
            try:
                peer = make()
                peer.time(1)
                _require_agreement(ours, peer)
            except (NotOfferedError, RuntimeError) as reason:  # PyTorch refuses with RuntimeError.
                reasons.append(str(reason))
                if make in required:
                    print(f"oneDNN does not run {problem}: {reason}", file=sys.stderr)
            else:
                yield peer
        if len(reasons) == len(makers):
            raise UnsupportedError(f"no peer runs it: {'; '.join(reasons)}")

    def _rate(self, problem: Problem, instructions: str, seconds: float, sets: int) -> list[str]:
        size = roofline.footprint(problem)
        peak = probe.peak(self.machine, instructions) if problem.operations else 0.0
        roof = Roof(peak, probe.bandwidth(self.machine, size * sets))
        share, limit = roofline.share(problem, roof, seconds) or (0.0, "peak")
        work, unit = (problem.operations, "GFLOP/s") if limit == "peak" else (size, "GB/s")
        return [f"{work / seconds / 1e9:.1f} {unit}", f"{share:.0%}" if share else "-"]


def alternate(sides: Sequence[Side], budget: float, warm_up: bool) -> list[float]:
    """Each side's median seconds for a call, from rounds in which all take turns."""
    calls = [_calls_per_sample(side) for side in sides]
    samples: list[list[float]] = [[] for _ in sides]
    spent = 0.0
    while spent < budget or len(samples[0]) < LEAST_ROUNDS:
        for side, count, found in zip(sides, calls, samples, strict=True):
            # The other side has just had the caches, which matters unless a call is long.
            if warm_up and (not found or found[-1] < 2 * SAMPLE_SECONDS):
                spent += side.time(1)
            found.append(side.time(count) / count)
            spent += found[-1] * count
    return [statistics.median(found) for found in samples]


def _calls_per_sample(side: Side) -> int:
    count = 1
    while (seconds := side.time(count)) < SAMPLE_SECONDS / 8:
        count *= 8
    return max(1, round(count * SAMPLE_SECONDS / seconds))


def _require_agreement(ours: Side, peer: Side) -> None:
    mine, theirs = ours.result(), peer.result()
    if mine.shape != theirs.shape:
        raise NotOfferedError(f"{peer.name} gives a dst of {theirs.shape}")
    mine, theirs = (np.nan_to_num(each, posinf=0, neginf=0) for each in (mine, theirs))
    # Not np.linalg.norm: its BLAS threads would still be spinning when the timing starts.
    error, size = (np.sum(np.square(each, dtype=np.float64)) for each in (mine - theirs, theirs))
    if error > MOST_DISAGREEMENT**2 * size:
        raise click.ClickException(f"{peer.name} ({peer.kernel}) computes another result")


def _types(problem: Problem) -> str:
    first, *_ = problem.inputs.values()
    weights = problem.inputs.get("wei", first)
    return first.type if weights.type == first.type else f"{first.type}:{weights.type}"


def _print_row(row: Row) -> None:
    peer = min(row.peers, key=row.peers.__getitem__)
    name = "ref" if row.against_reference else peer.split()[0]
    print(
        f"{row.ratio:5.2f}x {1e6 * row.seconds:10.2f} {1e6 * row.peers[peer]:10.2f} "
        f"{name:7} {row.rate:>14} {row.share:>5} {row.config:7} {row.problem}",
        flush=True,
    )


def _print_summary(rows: Sequence[Row], weights: Sequence[int]) -> None:
    groups = defaultdict(list)
    for row, weight in zip(rows, weights, strict=True):
        if not row.against_reference:
            groups[row.types].append((row, weight))
    if counted := [pair for group in groups.values() for pair in group]:
        groups["all"] = counted
    if left_out := len(rows) - len(counted):
        print(f"\nLeft out: {left_out} for which the peer has only reference loops.")
    print(f"\n{'types':12} problems  geometric mean  lowest  total time")
    for types, group in groups.items():
        ratios = [row.ratio for row, _ in group]
        ours = sum(weight * row.seconds for row, weight in group)
        theirs = sum(weight * row.seconds * row.ratio for row, weight in group)
        print(
            f"{types:12} {len(group):8} {statistics.geometric_mean(ratios):14.2f}x "
            f"{min(ratios):6.2f}x {theirs / ours:10.2f}x"
        )


@click.command(context_settings={"ignore_unknown_options": True}, help=__doc__)
@click.argument("problems", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--db", help="A tuning database. Without one, default configs are measured.")
@click.option("--filter", "pattern", default="", help="A regular expression that problems match.")
@click.option("--seconds", default=1.0, show_default=True, help="Timing for each problem.")
@click.option("--cold-cache", is_flag=True, help="Give each call data that no cache holds.")
@click.option("--target", default="host", show_default=True)
@click.option("--threads", type=int)
@click.option("--pytorch/--no-pytorch", default=True, help="Whether PyTorch is a peer.")
@click.option("--json", "as_json", is_flag=True, help="Print an object for each problem.")
def main(
    problems: Sequence[str],
    db: str | None,
    pattern: str,
    seconds: float,
    cold_cache: bool,
    target: str,
    threads: int | None,
    pytorch: bool,
    as_json: bool,
) -> None:
    workload, machine = read_workload(problems), host.resolve(target, threads)
    # Every library here needs libgomp.so.1, so all share one team, and none spins beside another.
    os.environ["OMP_NUM_THREADS"] = str(machine.threads)
    pytorch = pytorch and util.find_spec("torch") is not None
    versions = f", PyTorch {import_module('torch').__version__}" if pytorch else "; no PyTorch"
    dnnl = Library(Path(os.environ["ONEDNN_ROOT"]).resolve())
    ctypes.CDLL("libgomp.so.1").omp_set_num_threads(machine.threads)
    contest = Contest(machine, dnnl, db, pytorch, cold_cache, seconds)
    if not as_json:
        print(f"{machine.model}, {machine.target}, {machine.threads} threads, ", end="")
        print(f"{'cold' if cold_cache else 'warm'} cache; oneDNN {dnnl.version}{versions}")
        print(f" ratio    ours us    peer us peer    {'rate':>14} share config  problem")
    rows, weights = [], []
    for skipped in workload.skipped:
        print(f"skipped {skipped.text}: {skipped.reason}", file=sys.stderr)
    for entry in (each for each in workload.entries if re.search(pattern, each.problem.text)):
        try:
            rows.append(row := contest.run(entry.problem))
        except UnsupportedError as reason:
            print(f"skipped {entry.problem}: {reason}", file=sys.stderr)
            continue
        except click.ClickException as error:
            raise click.ClickException(f"{entry.problem}: {error.message}") from None
        weights.append(entry.weight)
        if as_json:
            print(json.dumps(asdict(row)), flush=True)
        else:
            _print_row(row)
    if rows and not as_json:
        _print_summary(rows, weights)


if __name__ == "__main__":
    try:
        main(prog_name="benchmarks/run")
    except (InputError, FileNotFoundError, re.error) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
