"""The search over a range's parts, which must agree on one layout of the packed weights.

Every part times its default. The part that weighs most then tries other layouts, and searches
for a while. Its best layouts, and those of the defaults, are timed in every part, and the one with
the least weighted time is kept. Each part is searched within that, and their winners are joined.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf

from tilewright.deploy.database.records import Task, Trial, in_order, staleness
from tilewright.deploy.database.writing import Database
from tilewright.deploy.ranges import range_space
from tilewright.problems import Problem, ranges
from tilewright.problems.samples import Part
from tilewright.runtime.config import Config
from tilewright.tuner.measure.crossing import Tuned
from tilewright.tuner.search.sample_points import RangePlan
from tilewright.tuner.search.search import Search

_EXPLORED = 16
_LAYOUTS = 4
_GAIN, _KEPT_BELOW = 1.03, 0.8
_UNSEEN = 0.05
"""The share of the time that is taken to be spread over all parts, whatever a log says."""


class RangeSearch:
    """`layout` is None until it is chosen, and `joined` until the whole has had its trial."""

    def __init__(
        self, plan: RangePlan, task: Task, searches: Mapping[Problem, Search], database: Database
    ) -> None:
        self.plan, self.task, self._database = plan, task, database
        self.searches = [searches[problem] for problem in plan.problems]
        self._parts = list(zip(plan.parts, self.searches, strict=True))
        self._space = range_space(plan.whole, task.machine)
        self.layout: Config | None = None if plan.whole.constants else Config({})
        self.explorer: Search | None = None
        self.joined: Trial | None = None
        self._candidates: list[Config] = []
        self._is_sent = False

    def advance(self, room: Callable[[Search], int]) -> None:
        """Move on as far as the trials allow. No batch of a part may be out.

        `room` gives the trials that a part may still spend on exploring.
        """
        if self.layout is not None or any(search.owed for search in self.searches):
            return
        if not self._candidates:
            shares = self._shares()
            part, lead = self._parts[max(range(len(shares)), key=lambda i: (shares[i], i))]
            if (left := min(_EXPLORED - len(lead.trials), room(lead))) > 0:
                if self.explorer is None:
                    lead.required += self._other_layouts(part, lead)[:left]
                self.explorer = lead
                return
            self.explorer, self._candidates = None, self._layouts(part, lead)
            for part, search in self._parts:
                spaces = (self._space.narrowed(part, layout) for layout in self._candidates)
                search.required += [each[0].default() for each in spaces if each]
            if any(search.owed for search in self.searches):
                return
        self.layout = min(self._candidates, key=self._cost)
        for part, search in self._parts:
            if narrowed := self._space.narrowed(part, self.layout):
                search.narrow(narrowed, partial(self._has, self.layout, part))

    def _has(self, layout: Config, part: Part, config: Config) -> bool:
        return self._space.layout(part, config) == layout

    def _other_layouts(self, part: Part, search: Search) -> list[Config]:
        """A neighbour of the default for each layout that one changed knob leads to."""
        neighbours = search.spaces[0].neighbours(search.default)
        found = {self._space.layout(part, config): config for config in neighbours}
        found.pop(self._space.layout(part, search.default), None)
        return list(found.values())

    def _layouts(self, part: Part, lead: Search) -> list[Config]:
        """That of the untuned range; and if there was a budget to explore, the likeliest others."""
        last, search = self._parts[-1]
        found = [self._space.layout(last, search.default)]
        if len(lead.trials) > 1:
            best = dict.fromkeys(self._space.layout(part, each.config) for each in lead.working)
            found += [*list(best)[:2], *(self._space.layout(p, s.default) for p, s in self._parts)]
        return list(dict.fromkeys(found))[:_LAYOUTS]

    def _shares(self) -> list[float]:
        """Of the range's time. Without a log, all sizes matter alike."""
        usual = ((search.baseline and search.baseline.seconds) or 0 for search in self.searches)
        times = [weight * time for weight, time in zip(self.plan.weights, usual, strict=True)]
        total = sum(times) * self.plan.has_calls
        return [_UNSEEN / len(times) + (time / total if total else 0) for time in times]

    def _cost(self, layout: Config) -> tuple[int, float]:
        """How many parts lack the layout, and the others' weighted time against their defaults'."""
        times = [
            min(
                (1 / (t.speedup or 1) for t in search.working if self._has(layout, part, t.config)),
                default=inf,
            )
            for part, search in self._parts
        ]
        pairs = zip(self._shares(), times, strict=True)
        return times.count(inf), sum(share * time for share, time in pairs if time < inf)

    def _winners(self) -> list[Trial | None]:
        assert self.layout is not None
        found = ((part, search.winner) for part, search in self._parts)
        return [t if t and self._has(self.layout, part, t.config) else None for part, t in found]

    def to_join(self, is_late: bool) -> Config | None:
        """The parts' winners, once; unless an earlier run has joined the same.

        If it `is_late`, a CPU's are left for a query to join, at the usual boundaries.
        """
        winners = self._winners()
        if self._is_sent or not any(winners):
            return None
        self._is_sent, parts = True, []
        pairs = zip(self.plan.parts, winners, strict=True)
        spare = [(part.at, trial.config) for part, trial in pairs if trial][-1]
        for part, trial in zip(self.plan.parts, winners, strict=True):
            at, config = (part.at, trial.config) if trial else spare
            parts.append((replace(part, at=at), config))
        if not (self.plan.has_calls or self.plan.is_listed):
            parts = self._in_turns(parts, winners)
        config = in_order(self._space.listed(parts), [self._space])
        tasks = self._database.tasks(self.task.problem).items()
        numbers = (number for number, task in tasks if task.identity == self.task.identity)
        stored = (trial for number in numbers for trial in self._database.ranking(number))
        latest = max(stored, key=lambda trial: trial.measured, default=None)
        if latest and not staleness(self.task, latest, [self._space]):
            earlier = self._space.parted(latest.config)
            if [(p.at, c) for p, c in earlier] == [(p.at, c) for p, c in parts]:
                self.joined = replace(latest, config=in_order(latest.config, [self._space]))
                return None
        elif is_late and all(winners) and not self.task.machine.target.backend.on_device:
            self.joined = self._timed(Trial(config, self._space.version_of(config)))
            return None
        return config

    def _in_turns(self, parts: list[Tuned], winners: Sequence[Trial | None]) -> list[Tuned]:
        """On a GPU, configs take turns as their estimates say. A measured gain keeps the sizes just
        below its sample point, which need no more waves of blocks."""
        if (turns := list(self._space.in_turns(parts))) == parts:
            return parts
        whole = self.plan.whole
        for (part, config), trial in zip(parts, winners, strict=True):
            if trial and (trial.speedup or 0) > _GAIN:
                high = ranges.work(whole, part.at)
                ends = [(p.limits[0] or inf, p, c) for p, c in turns]
                low = int(high * _KEPT_BELOW)
                _, first, before = next(each for each in ends if each[0] >= low)
                turns = [
                    *((p, c) for end, p, c in ends if end < low),
                    (replace(first, limits=(low,)), before),
                    (replace(part, limits=(high,)), config),
                    *((p, c) for end, p, c in ends if end > high),
                ]
        return turns

    def record(self, trial: Trial) -> None:
        self.joined = self._timed(trial)
        self._database.add(self.task, [self.joined])

    def _timed(self, trial: Trial) -> Trial:
        """The trial of the whole has the mean of its parts' times, by their weights."""
        pairs = zip(self.plan.weights, self._winners(), strict=True)
        timed = [(weight, t.seconds or 0, t.speedup or 0) for weight, t in pairs if t]
        if not any(weight for weight, *_ in timed):
            timed = [(1, seconds, speedup) for _, seconds, speedup in timed]
        total = sum(weight * seconds for weight, seconds, _ in timed)
        usual = sum(weight * seconds * speedup for weight, seconds, speedup in timed)
        if trial.ok:
            seconds = total / sum(weight for weight, *_ in timed)
            trial = replace(trial, seconds=seconds, speedup=usual / total)
        return trial
