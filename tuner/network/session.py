"""Tuning models and graphs in context, in four phases that share one budget.

arrange    the network's own knobs, with the kernels that it has so far
search     each kernel on its own, with its weights as cold as the model leaves them
refine     the kernels in place, where one's division of the work bears on the next
confirm    the compiled network against the untuned one, which is what `query` then answers
"""

import itertools
import random
import sys
import time
from collections.abc import Mapping
from dataclasses import replace

from tilewright.deploy import networks
from tilewright.deploy.database.records import IN_CONTEXT, Records, Task, in_order, staleness
from tilewright.deploy.database.writing import Database
from tilewright.deploy.lookup import tuned
from tilewright.problems import sizes
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.registry import spaces_for
from tilewright.tuner.measure.measurer import Measurer
from tilewright.tuner.network.search import GoesOn, arrange, refine
from tilewright.tuner.network.timer import BUILD, NetworkTimer, Variant
from tilewright.tuner.report import units
from tilewright.tuner.search.sample_points import planned
from tilewright.tuner.search.tasks import Budget, Result
from tilewright.tuner.session import Session

_ARRANGED, _SEARCHED, _REFINED = 0.08, 0.35, 0.95
"""The share of a time limit by which each phase ends."""
_TRIALS_A_COMPARISON = 4
_RUNNERS_UP = 2
_SECONDS_AN_EFFORT = 15
"""A longer budget spends longer on confirming."""


def footprint(network: Network) -> int:
    """The bytes of constants and of scratch memory that a call goes through."""
    constants = (
        step.problem.inputs[name].nbytes
        for step in network.steps
        if not step.constant
        for name in step.problem.constants
    )
    return sum(constants) + sizes.typical(network.shared_bytes)


def run_in_context(session: Session, given: Mapping[Problem, float]) -> list[Result]:
    """The results of the kernels. `given` has the weight of each network."""
    session = replace(session, setup=replace(session.setup, build=BUILD))
    setup, budget = session.setup, session.budget
    Database(session.db).close()
    with Measurer(setup) as measurer:
        machine, pool = measurer.machine, measurer.pool
        timers = [NetworkTimer(n, setup, machine, pool) for n in given if isinstance(n, Network)]
        arranged: dict[Problem, Variant] = {}
        for turn, timer in enumerate(timers):
            start = _stored(session, timer)
            goes_on = _allowance(budget, _ARRANGED * (turn + 1) / len(timers))
            is_settled = start and budget.seconds is None
            variant = start or Variant({}, {})
            arranged[timer.network] = variant if is_settled else arrange(timer, variant, goes_on)

        weights: dict[Problem, float] = {
            t.network.arranged(arranged[t.network].choices): given[t.network] for t in timers
        }
        kernels, plans = planned(weights, setup.target)
        share = _SEARCHED if any(not timer.network.ranges for timer in timers) else _REFINED
        own = replace(budget, seconds=budget.seconds and budget.seconds * share)
        searched = time.time()
        results = replace(session, weights=kernels, plans=plans, budget=own).run_on(measurer)

        for turn, timer in enumerate(timers):
            end = _SEARCHED + (_REFINED - _SEARCHED) * (turn + 1) / len(timers)
            _finish(session, timer, arranged[timer.network], searched, _allowance(budget, end))
    return results


def _allowance(budget: Budget, share: float) -> GoesOn:
    count = itertools.count(1)

    def goes_on() -> bool:
        in_time = budget.seconds is None or budget.spent < share * budget.seconds
        within = budget.trials is None or next(count) * _TRIALS_A_COMPARISON <= budget.trials
        return in_time and within

    return goes_on


def _stored(session: Session, timer: NetworkTimer) -> Variant | None:
    with Records(session.db) as records:
        trial = networks.winner(records, timer.network, timer.machine)
    if not trial:
        return None
    config = networks.ordered(timer.network, timer.machine, trial.config)
    kernels = {kernel: own for kernel, own in timer.space.parted(config).items() if own}
    return Variant({name: config[name] for name in timer.network.knobs if name in config}, kernels)


def _finish(
    session: Session, timer: NetworkTimer, arranged: Variant, searched: float, goes_on: GoesOn
) -> None:
    """Nothing is timed again if the search has added nothing since it began, at `searched`."""
    network, machine, stored = timer.network, timer.machine, _stored(session, timer)
    kernels = dict.fromkeys(timer.steps(arranged))
    matches = {k: tuned(session.db, k, machine, str(IN_CONTEXT)) for k in kernels}
    found = Variant(arranged.choices, {k: m.config for k, m in matches.items() if m.config})
    known, latest = _runners_up(session, timer, found)
    if stored and session.budget.seconds is None and latest < searched and not network.ranges:
        return
    finalists = [found, *filter(None, [stored])]
    if not network.ranges:
        start = stored if stored and stored.choices == found.choices and stored.kernels else found
        finalists.append(refine(timer, start, known, goes_on, random.Random(session.seed)))
    effort = min(max(1, (session.budget.seconds or 0) / _SECONDS_AN_EFFORT), 12)
    trials = timer.confirmed(finalists, effort)
    if trials:
        with Database(session.db) as database:
            database.add(networks.task_of(network, machine), trials)
    if session.progress:
        best = max(trials, key=lambda trial: trial.rank, default=None)
        times = [units.duration(trial.seconds) for trial in (*trials[:1], best) if trial]
        outcome = f"{' untuned, '.join(times)} tuned" if best else "could not be timed as a whole"
        print(f"{network}: {outcome}", file=sys.stderr)


def _runners_up(
    session: Session, timer: NetworkTimer, variant: Variant
) -> tuple[dict[Problem, list[Config]], float]:
    """The best few configs of each kernel, and when the last of any was measured."""
    known: dict[Problem, list[Config]] = {}
    latest = 0.0
    with Records(session.db) as records:
        for kernel in variant.kernels:
            task, spaces = (
                Task(kernel.key, timer.machine, IN_CONTEXT),
                spaces_for(kernel, timer.machine),
            )
            numbers = (
                n for n, t in records.tasks(kernel.key).items() if t.identity == task.identity
            )
            trials = [
                t for n in numbers for t in records.ranking(n) if not staleness(task, t, spaces)
            ]
            known[kernel] = [in_order(t.config, spaces) for t in trials[: 1 + _RUNNERS_UP]]
            latest = max([latest, *(trial.measured for trial in trials)])
    return known, latest
