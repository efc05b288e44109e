"""What the tuner's benchmarks share."""

import json
from collections.abc import Iterable
from pathlib import Path

from tilewright.problems import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.registry import default_config
from tilewright.tuner.measure.measurer import Batch, Measurer

_AT_ONCE = 8


def logs_without(problems: Iterable[Problem], logs: Iterable[Path], folder: Path) -> list[Path]:
    """The logs less every problem of the same shape as one of these, whatever its options."""
    shapes = {problem.key.split()[-1] for problem in problems}
    lines = (line for path in logs for line in path.read_text().splitlines(keepends=True))
    kept = (line for line in lines if json.loads(line)["problem"].split()[-1] not in shapes)
    (folder / "prior.jsonl").write_text("".join(kept))
    return [folder / "prior.jsonl"]


def retime(
    measurer: Measurer, problem: Problem, configs: Iterable[Config], baseline: Config | None = None
) -> dict[Config, float]:
    """Speedups over a baseline, by default the default config, timed afresh so that no config
    keeps the luck that picked it."""
    first = baseline or default_config(problem, measurer.machine)
    others, speedups = [c for c in dict.fromkeys(configs) if c != first], {first: 1.0}
    for start in range(0, len(others), _AT_ONCE):
        batch = Batch(problem, (first, *others[start : start + _AT_ONCE]), final=True)
        speedups |= {trial.config: trial.speedup or 0.0 for trial, _ in measurer.run(batch)}
    return speedups
