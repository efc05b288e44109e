"""The search for one problem's best config: what has been tried, and what to try next."""

import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from tilewright.deploy.database.records import Task, Trial
from tilewright.problems import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.registry import spaces_for
from tilewright.schedules.space import Space
from tilewright.tuner.search.features import Featurizer
from tilewright.tuner.search.model import CostModel

Scorer = Callable[[Sequence[Config]], list[float]]
Queue = dict[Config, float]
"""Candidates, each with its promise in standard deviations of the model's scores."""

_DISTURBED = 1.3
_CURIOSITY = 0.5
_JITTER = 0.1
_PARENTS = 4
_CLIMBS = 3
_MUTANTS = 64
_NEW_FINALISTS = 4
_GAIN = 1.01
"""The least improvement that counts as progress."""

# Where each of eight successive proposals comes from.
_MIX = ("model", "known", "neighbour", "model", "known", "neighbour", "model", "explore")


class Search:
    """Without a `model`, it takes the same mix of candidates in random order."""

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
        """Configs that are being tried, each with the model's score against the default's."""
        self.hints: list[Config] = []
        """What won for like problems, the most alike first."""
        self._model, self._featurize = model, Featurizer(self.spaces, task.objective, self.default)
        self._rng = random.Random(f"{seed} {task.problem}")
        self._sources = itertools.cycle(_MIX)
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

    def propose(self, count: int) -> list[Config]:
        """Up to `count` untried configs, the required first. None once the space is used up."""
        chosen = self.owed[:count]
        self.pending |= dict.fromkeys(chosen)
        if count > len(chosen):
            score = self._scorer()
            queues = self._queues(score)
            for source in itertools.islice(self._sources, count - len(chosen)):
                picks = (self._pick(queues[name]) for name in (source, *queues))
                if config := next(filter(None, picks), None):
                    chosen.append(config)
                    self.pending[config] = None
            if score and chosen:
                usual, *scores = score([self.default, *chosen])
                self.pending |= {
                    c: round(s - usual, 3) for c, s in zip(chosen, scores, strict=True)
                }
            self._featurize.forget()
        return chosen

    def teach(self) -> None:
        """Give the model this problem's trials."""
        if self._model:
            examples = [(self._featurize(c), t.speedup or 0) for c, t in self.trials.items()]
            self._model.learn(self.task, examples)

    def _is_new(self, config: Config) -> bool:
        return config not in self.trials and config not in self.pending and self._admits(config)

    def _scorer(self) -> Scorer | None:
        scorer = self._model.scorer(self.task) if self._model else None
        if scorer is None:
            return None
        return lambda configs: scorer([self._featurize(c) for c in configs]).tolist()

    def _queues(self, score: Scorer | None) -> dict[str, Queue]:
        parents = [trial.config for trial in self.working[:_PARENTS]] or [self.spaces[0].default()]
        neighbours = self._space(parents[0]).neighbours(parents[0])
        samples = [self._rng.choice(self.spaces).sample(self._rng) for _ in range(_MUTANTS)]
        hints = [self._space(c).nearest(c) for c in self.hints if c["schedule"] in self._defaults]
        known = [*self._defaults.values(), *hints, *self._crossed(parents)]
        pool = [*neighbours, *known, *self._mutants(parents, steps=2)]
        scores: dict[Config, float] = {}

        def ranked(configs: Iterable[Config]) -> list[Config]:
            fresh = [config for config in dict.fromkeys(configs) if self._is_new(config)]
            if unscored := [config for config in fresh if config not in scores]:
                values = score(unscored) if score else [self._rng.random() for _ in unscored]
                scores.update(zip(unscored, values, strict=True))
            return sorted(fresh, key=lambda config: -scores[config])

        def queue(configs: Iterable[Config]) -> Queue:
            return {c: scores[c] / deviation + self._rng.gauss(0, _JITTER) for c in ranked(configs)}

        ranked(pool)
        deviation = float(np.std([*scores.values()] or [0])) or 1.0
        if score:
            pool += samples
            for _ in range(_CLIMBS):
                pool += self._mutants(ranked(pool)[: 2 * _PARENTS], steps=1)
        return {
            "model": queue(pool),
            "known": {config: -10.0 * place for place, config in enumerate(dict.fromkeys(known))},
            "neighbour": queue(neighbours),
            "explore": queue(samples[:8]) or queue(samples),
        }

    def _pick(self, queue: Queue) -> Config | None:
        """The most promising, with a bonus for trying what no trial has: the model cannot know
        that it is good, and its favourites tend to differ only in what does not matter.
        """
        seen = {trait for config in (*self.trials, *self.pending) for trait in _traits(config)}

        def merit(config: Config) -> float:
            return queue[config] + _CURIOSITY * min(len(_traits(config) - seen), 2)

        return max(filter(self._is_new, queue), key=merit, default=None)

    def _space(self, config: Config) -> Space:
        return next(space for space in self.spaces if space.name == config["schedule"])

    def _mutants(self, parents: Sequence[Config], steps: int) -> Iterator[Config]:
        for parent in itertools.islice(itertools.cycle(parents), _MUTANTS):
            space = self._space(parent)
            wanted = dict(parent)
            for name in self._rng.sample(list(space.knobs), min(steps, len(space.knobs))):
                wanted[name] = self._rng.choice(list(space.knobs[name].values(space, parent)))
            yield space.nearest(wanted)

    def _crossed(self, parents: Sequence[Config]) -> Iterator[Config]:
        """The best config with what each runner-up changed: gains from different knobs add up."""
        space = self._space(parents[0])
        usual = self._defaults[space.name]
        for other in parents[1:]:
            if other["schedule"] == space.name and (self.trials[other].speedup or 0) > _GAIN:
                changed = {name: value for name, value in other.items() if value != usual[name]}
                yield space.nearest({**parents[0], **changed})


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
