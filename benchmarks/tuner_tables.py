"""Record tables: the times of many configs of a problem, on which searches can be replayed.

    python benchmarks/tuner_tables.py [--target cuda] [--configs 72] WORKLOAD TABLES.jsonl

A table has the defaults, configs one or two knobs from the first of them (a third), and random
ones. No model has a say in that. Every config is checked. A workload may name the operators of
tuner_schedules.py and examples/hopper_matmul.py.
"""

import argparse
import hashlib
import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path

from tuner_common import retime

from tilewright.deploy.database.records import Objective
from tilewright.problems import Problem, custom, parse, read_workload
from tilewright.runtime import cache
from tilewright.runtime.config import Config
from tilewright.schedules.registry import for_target, space_of, spaces_for
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine
from tilewright.targets.target import target_named
from tilewright.tuner.measure.measurer import Measurer, Setup

ROOT = Path(__file__).parent.parent
OPERATORS = ROOT / "benchmarks/tuner_schedules.py", ROOT / "examples/hopper_matmul.py"


@dataclass
class Table:
    """`speedups` are over the first config, which was the default.

    Unless it `is_drawn`, it has what a search chose to try, on which no other can be replayed.
    """

    text: str
    machine: Machine
    speedups: dict[Config, float]
    is_drawn: bool = True

    @classmethod
    def parsed(cls, line: str) -> "Table":
        fields = json.loads(line)
        speedups = {
            Config({"schedule": name, **dict(zip(fields["knobs"][name], values, strict=True))}): n
            for n, name, *values in fields["trials"]
        }
        return cls(fields["problem"], machine_in(fields), speedups)

    def line(self) -> str:
        machine, knobs = self.machine, {c["schedule"]: [*c][1:] for c in self.speedups}
        fields = {"problem": self.text, "machine": machine.model, "target": machine.target.name}
        fields |= {"threads": machine.threads, "caches": [machine.l1, machine.l2, machine.l3]}
        trials = [[round(speedup, 3), *c.values()] for c, speedup in self.speedups.items()]
        return json.dumps(fields | {"knobs": knobs, "trials": trials}, separators=(",", ":")) + "\n"

    @property
    def cached(self) -> Path:
        """Where its features are kept, until the code that finds them is edited."""
        sources = (p for p in sorted(ROOT.glob("tuner/model/*.py")) if p.stem != "correction")
        key = self.text, self.machine.model, str(self.machine.target), [*map(str, self.speedups)]
        digest = hashlib.sha256(repr((key, [path.read_text() for path in sources])).encode())
        return cache.directory() / "features" / f"{digest.hexdigest()[:20]}.json"

    @cached_property
    def features(self) -> dict[Config, dict | None]:
        """A knob that is newer than the table takes its first value."""
        if not (path := self.cached).exists():
            from tilewright.tuner.model.describe import describe

            load_operators()
            problem, machine = for_target(parse(self.text), self.machine.target), self.machine
            configs = (space_of(problem, machine, c).nearest(c) for c in self.speedups)
            rows = [describe(problem, machine, config, Objective()) for config in configs]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(rows))
        return dict(zip(self.speedups, json.loads(path.read_text()), strict=True))

    @property
    def rows(self) -> list[dict]:
        return [self.features[config] for config in self.speedups]


def machine_in(fields: dict) -> Machine:
    target = target_named(fields["target"])
    return Machine(fields["machine"], target, fields["threads"], *fields["caches"])


def load_operators() -> None:
    for path in OPERATORS:
        custom.load(path)


def drawn(spaces: Sequence[Space], rng: random.Random) -> Iterator[Config]:
    yield from (space.default() for space in spaces)
    for turn in count():
        if turn % 3:
            yield (spaces[0] if rng.random() < 0.6 else rng.choice(spaces)).sample(rng)
            continue
        config = spaces[0].default()
        for _ in range(rng.choice((1, 1, 2))):
            config = rng.choice(spaces[0].neighbours(config) or [config])
        yield config


def record(measurer: Measurer, problem: Problem, size: int) -> Table:
    spaces = spaces_for(problem, measurer.machine)
    configs = dict.fromkeys(islice(drawn(spaces, random.Random(problem.key)), 4 * size))
    speedups = retime(measurer, problem, [*configs][:size])
    text = re.sub(r" --revision=\w+", "", problem.key)
    return Table(text, measurer.machine, {c: n for c, n in speedups.items() if n})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload")
    parser.add_argument("tables", type=Path, help="the file to add them to")
    parser.add_argument("--target", default="host")
    parser.add_argument("--configs", type=int, default=72)
    options = parser.parse_args()
    load_operators()
    with Measurer(Setup(options.target)) as measurer, options.tables.open("a") as file:
        for problem in read_workload([options.workload]).problems:
            table = record(measurer, for_target(problem, options.target), options.configs)
            print(table.line(), end="", file=file, flush=True)
            print(f"{table.text}: the best is {max(table.speedups.values()):.2f}x the default")


if __name__ == "__main__":
    main()
