"""Databases with made-up timings, for tests that need records but no kernels."""

import random

from tilewright.deploy.database.records import Roof, Task, Trial
from tilewright.deploy.database.writing import Database
from tilewright.problems import parse
from tilewright.schedules.registry import spaces_for
from tilewright.targets import host


def add_trials(path, text, count=6, machine=None, **task_fields):
    """The default config, then others that are each faster than the last. Returns the trials."""
    problem, machine = parse(text), machine or host.resolve()
    space, rng = spaces_for(problem, machine)[0], random.Random(0)
    configs = list(dict.fromkeys([space.default(), *(space.sample(rng) for _ in range(4 * count))]))
    trials = [
        Trial(
            config,
            space.version,
            instructions="fma",
            seconds=1e-3 / (1 + i / 10),
            speedup=1 + i / 10,
            spread=0.01,
            error=1e-7,
            predicted=i / 2,
            measured=1000.0 + i,
        )
        for i, config in enumerate(configs[:count])
    ]
    with Database(path) as database:
        database.add(Task(problem.key, machine, **task_fields), trials, Roof(4e11, 1e11))
    return trials


def all_trials(path):
    with Database(path) as database:
        return [trial for task in database.tasks() for trial in database.trials(task)]
