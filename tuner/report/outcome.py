"""What a run of the tuner has gained, and what is left to gain."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.tuner.report import units

if TYPE_CHECKING:
    from tilewright.tuner.search.tasks import Result


def outcome(results: "Sequence[Result]") -> str:
    """Two sentences on one machine's problems, each counted by its weight and its time."""
    timed = [(r.weight * r.seconds, r) for r in results if r.seconds and r.weight]
    if not (after := sum(time for time, _ in timed)):
        return "No problem has a config that works."
    before = sum(time * (result.speedup or 1) for time, result in timed)
    gain = f"Tuning made it {before / after:.2f}x as fast, from {units.duration(before)} to"
    gain += f" {units.duration(after)}."
    if round(before / after, 2) <= 1:
        gain = f"Tuning found nothing faster than the defaults, at {units.duration(after)}."
    limited = [(time, min(result.share, 1)) for time, result in timed if result.share]
    if not (known := sum(time for time, _ in limited)):
        return f"{gain} The machine's limit for this work is not measured."
    reached = round(100 * sum(time * share for time, share in limited) / known)
    subject = "It runs" if known / after > 0.995 else f"The {known / after:.0%} with a limit runs"
    return f"{gain} {subject} at {reached}% of the machine's limit, so {100 - reached}% is left."
