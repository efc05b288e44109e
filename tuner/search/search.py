"""The search for one problem's best config: what has been tried, and what to try next."""

import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from tilewright.deploy.database.records import Task, Trial
from tilewright.problems import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.registry import spaces_for
from tilewright.schedules.space import Space
from tilewright.tuner.search.model import Belief, CostModel

_DISTURBED = 1.3
_PARENTS = 4
_MUTANTS = 48
_FIRST_ROUNDS, _SURVEYED = 4, 2
"""The rounds of the first survey, and the configs in any round for each trial that is to come."""
_KEPT = 160
_PLAUSIBLE = 0.1
"""A known config is not tried if it is expected to be so much slower than the best."""
_NEW_FINALISTS = 4
_GAIN = 1.01
"""The least improvement that counts as progress."""

# Where each of eight successive proposals comes from.
_MIX = ("model", "known", "neighbour", "model", "known", "neighbour", "model", "explore")
_MIX_WITH_MODEL = ("model", "known", "model", "model", "known", "model", "neighbour", "model")


class Search:
    """Without a `model`, it takes the same candidates in random order."""

    def __init__(
        self,
        problem: Problem,
        task: Task,
        model: CostModel | None,
        seed: int = 0,
        spaces: Sequence[Space] = (),
    ) -> None:
        self.problem, self.task = problem, task
        self.spaces = list(spaces) or spaces_for(problem, task.machine)
        self._defaults = {space.name: space.default() for space in self.spaces}
        self.default = self._defaults[self.spaces[0].name]
        self.trials: dict[Config, Trial] = {}
        self.pending: dict[Config, float | None] = {}
        """Configs that are being tried, each with the logarithm of its expected speedup."""
        self.hints: list[Config] = []
        """What won for like problems, the most alike first."""
        self.model, self._round, self._surveyed = model, 0, False
        self._rng = random.Random(f"{seed} {task.problem}")
        self._sources = itertools.cycle(_MIX_WITH_MODEL if model else _MIX)
        self.required = [self.default]
        """What is tried first, whatever the budget."""
        self._admits: Callable[[Config], bool] = lambda _: True

    def narrow(self, spaces: Sequence[Space], admits: Callable[[Config], bool]) -> None:
        """From now on, search only these spaces, and let only the configs that it `admits` win."""
        self.spaces, self._admits = list(spaces), admits
        self._defaults = {space.name: space.default() for space in spaces}
        self.required = [self.default, spaces[0].default()]

    @property
    def owed(self) -> list[Config]:
        """The required configs that have not been proposed."""
        return [c for c in dict.fromkeys(self.required) if c not in {*self.trials, *self.pending}]

    @property
    def working(self) -> list[Trial]:
        """The trials that passed, the likeliest to be fastest first."""
        merit = merits(self.trials.values())
        ranked = sorted(filter(self._admits, merit), key=lambda config: -merit[config])
        return [self.trials[config] for config in ranked]

    @property
    def winner(self) -> Trial | None:
        return max(self.working, key=lambda trial: trial.rank, default=None)

    @property
    def baseline(self) -> Trial | None:
        """The default config's trial, or if that failed, the first that passed."""
        trials = (self.trials.get(self.default), *self.trials.values())
        return next((trial for trial in trials if trial and trial.ok), None)

    @property
    def trials_since_gain(self) -> int:
        best, count, merit = 0.0, 0, merits(self.trials.values())
        for config in self.trials:
            count += 1
            if merit.get(config, 0) > best * _GAIN:
                best, count = merit[config], 0
        return count

    def finalists(self) -> list[Config]:
        """The baseline, the standing winners and their challengers; none if it is all settled."""
        working, baseline = self.working, self.baseline
        confirmed = [trial for trial in working if trial.confirmed]
        settled = max((trial.measured for trial in confirmed), default=-1)
        quick = [trial for trial in working if not trial.confirmed]
        if not (baseline and working):
            return []
        if baseline.confirmed and all(trial.measured <= settled for trial in quick):
            return []
        luckiest = sorted(quick, key=lambda trial: -(trial.speedup or 0))[:1]
        usual = [trial for trial in working if trial.config in self.required]
        chosen = [baseline, *usual, *confirmed[:2], *quick[:_NEW_FINALISTS], *luckiest]
        return list(dict.fromkeys(trial.config for trial in chosen))

    def survey(self, count: int) -> list[Config]:
        """Configs for the model to describe before `count` are proposed, until there are no more.

        They come in rounds. Each starts from the best that are known by then, and takes those
        candidates whose knobs are most like the ones that the model has favoured.
        """
        count -= len(self.owed)
        if self.model is None or count <= 0:
            return []
        described, rounds = self.model.expected, 1 if self._surveyed else _FIRST_ROUNDS
        if self._round >= rounds or (described and not any(described.values())):
            return []
        self._round += 1
        tried = [trial.config for trial in self.working[:_PARENTS]]
        belief = self._belief(self.model, known := self._described(self.model))
        parents = [*tried[:2], *sorted(known, key=belief.time)[:_PARENTS]]
        sources = self._candidates(parents or [self.spaces[0].default()])
        fresh = {
            name: [c for c in configs if self._is_new(c) and c not in described]
            for name, configs in sources.items()
        }
        size, hinted = _SURVEYED * count, fresh.pop("known")[: max(2, count // 2)]
        pool = [c for turn in itertools.zip_longest(*fresh.values()) for c in turn if c]
        if known:
            pool = _likeliest(pool, {c: belief.time(c) for c in (*tried, *known)}, size)
        wanted = [c for c in (*self.owed, *tried) if c not in described]
        return list(dict.fromkeys([*wanted, *hinted, *pool]))[: len(wanted) + size]

    def propose(self, count: int) -> list[Config]:
        """Up to `count` untried configs, the required first. None once the space is used up."""
        chosen = self.owed[:count]
        self.pending |= dict.fromkeys(chosen)
        if count == len(chosen):
            return chosen
        self._round, self._surveyed = 0, True
        parents = [trial.config for trial in self.working[:_PARENTS]] or [self.spaces[0].default()]
        queues, belief = self._candidates(parents), None
        queues["model"] = [*queues.pop("mutant"), *queues["neighbour"], *queues["known"]]
        self._rng.shuffle(queues["model"])
        if self.model:
            queues = {name: [*filter(self._is_new, q)][:_MUTANTS] for name, q in queues.items()}
            queues["model"] = self._described(self.model) or queues["model"]
            others = [self.default, *self.pending, *itertools.chain(*queues.values())]
            belief = self._belief(self.model, others)
            for each in self.pending:
                belief.observe(each)
            limit = min(map(belief.time, others)) + _PLAUSIBLE
            queues["known"] = [config for config in queues["known"] if belief.time(config) < limit]
        for source in itertools.islice(self._sources, count - len(chosen)):
            picks = (self._pick(queues[name], name, belief) for name in (source, "model", *queues))
            if config := next(filter(None, picks), None):
                chosen.append(config)
                self.pending[config] = None
                if belief:
                    self.pending[config] = round(belief.time(self.default) - belief.time(config), 3)
                    belief.observe(config)
        return chosen

    def _is_new(self, config: Config) -> bool:
        return config not in self.trials and config not in self.pending and self._admits(config)

    def _described(self, model: CostModel) -> list[Config]:
        """The latest untried configs that the model has a time for."""
        timed = (config for config, time in model.expected.items() if time is not None)
        legal = (c for c in timed if c["schedule"] in self._defaults and not model.is_refused(c))
        return [*filter(self._is_new, legal)][-_KEPT:]

    def _belief(self, model: CostModel, others: Sequence[Config]) -> Belief:
        speedups = dict.fromkeys(self.trials, 0.0) | merits(self.trials.values())
        return model.belief(speedups, [self.default, *others])

    def _candidates(self, parents: Sequence[Config]) -> dict[str, list[Config]]:
        """From each source: what is `known` the likeliest first, and the others in random order."""
        neighbours = self._space(parents[0]).neighbours(parents[0])
        self._rng.shuffle(neighbours)
        hints = [self._space(c).nearest(c) for c in self.hints if c["schedule"] in self._defaults]
        turns = itertools.islice(itertools.cycle(parents), _MUTANTS)
        return {
            "known": [*self._defaults.values(), *hints, *self._crossed(parents)],
            "neighbour": neighbours,
            "mutant": [self._space(each).mutant(each, self._rng, 2) for each in turns],
            "explore": [self._rng.choice(self.spaces).sample(self._rng) for _ in range(_MUTANTS)],
        }

    def _pick(self, queue: Sequence[Config], source: str, belief: Belief | None) -> Config | None:
        """The most promising. Without a model, one that has knob values which no trial has had."""
        fresh = [config for config in queue if self._is_new(config)]
        if self.model and not all(map(self.model.is_refused, fresh)):
            fresh = [config for config in fresh if not self.model.is_refused(config)]
        if source == "known":
            return next(iter(fresh), None)
        if belief:
            return max(fresh, key=belief.promise, default=None)
        seen = {trait for config in (*self.trials, *self.pending) for trait in _traits(config)}
        return max(fresh[:8], key=lambda c: min(len(_traits(c) - seen), 2), default=None)

    def _space(self, config: Config) -> Space:
        return next(space for space in self.spaces if space.name == config["schedule"])

    def _crossed(self, parents: Sequence[Config]) -> Iterator[Config]:
        """The best config with what each runner-up changed: gains from different knobs add up."""
        space = self._space(parents[0])
        usual = self._defaults[space.name]
        for other in parents[1:]:
            gain = (trial := self.trials.get(other)) and trial.speedup
            if other["schedule"] == space.name and (gain or 0) > _GAIN:
                changed = {name: value for name, value in other.items() if value != usual[name]}
                yield space.nearest({**parents[0], **changed})


def _likeliest(pool: Sequence[Config], times: Mapping[Config, float], count: int) -> list[Config]:
    """Going by their knobs alone, those that may well beat the configs whose times are given."""
    configs, least = list(dict.fromkeys([*times, *pool])), min(times.values())
    belief, left = (
        Belief(configs, np.zeros(len(configs)), np.ones(len(configs))),
        configs[len(times) :],
    )
    for config, time in times.items():
        belief.observe(config, time - least)
    chosen: list[Config] = []
    while left and len(chosen) < count:
        chosen.append(config := max(left, key=belief.promise))
        left.remove(config)
        belief.observe(config)
    return chosen


def merits(trials: Iterable[Trial]) -> dict[Config, float]:
    """The working trials' speedups, marked down if the baseline beside them was unusually slow.

    A neighbour does not slow all kernels alike, so the greatest speedups tend to be its doing.
    """
    timed = [(t, t.speedup, t.speedup * t.seconds) for t in trials if t.speedup and t.seconds]
    usual = statistics.median_low([baseline for *_, baseline in timed] or [0])
    return {
        trial.config: speedup
        if trial.confirmed or baseline < _DISTURBED * usual
        else speedup * math.sqrt(usual / baseline)
        for trial, speedup, baseline in timed
    }


@lru_cache(maxsize=4096)
def _traits(config: Config) -> frozenset[tuple[str, object]]:
    """Its knobs' values, with large numbers known only by their power of two."""
    return frozenset(
        (name, 2 ** round(math.log2(value)) if isinstance(value, int) and value > 8 else value)
        for name, value in config.items()
    )
