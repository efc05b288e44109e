"""Placing a graph's folded constants, so that only those which a call reads are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.dsl import lang
from tilewright.problems import sizes
from tilewright.problems.network import Network
from tilewright.problems.places import ALIGNMENT, At
from tilewright.schedules.composite.composer import Composer


@dataclass
class _Span:
    start: int
    end: int
    is_kept: bool


def placed(kernel: Composer, network: Network, calls: Sequence[lang.Call]) -> list[lang.Call]:
    """The steps' calls. A constant that only feeds packing moves to the scratch memory of that."""
    spans = _spans(network, calls)
    if all(span.is_kept for span in spans):
        kernel.reserve(network.kept_bytes, lang.PACKED)
        return list(calls)
    homes = []
    for span in spans:
        size = span.end - span.start
        home = kernel.reserve(size, lang.PACKED) if span.is_kept else kernel.reserve_to_pack(size)
        homes.append((span, home))

    def moved(place: At) -> At:
        start = _least(place)
        span, home = next((span, home) for span, home in reversed(homes) if span.start <= start)
        return home + (place.offset - span.start)

    return [
        replace(call, where={**call.where, **{n: moved(at) for n, at in _folded(call).items()}})
        for call in calls
    ]


def _spans(network: Network, calls: Sequence[lang.Call]) -> list[_Span]:
    """The bytes that the steps use, in order, with those that overlap joined."""
    used = []
    for step, call in zip(network.steps, calls, strict=True):
        specs = {**step.problem.inputs, **step.problem.outputs}
        for name, at in _folded(call).items():
            assert isinstance(at.offset, int | sizes.Size)
            end = min(
                sizes.greatest(at.offset) + sizes.greatest(specs[name].nbytes), network.kept_bytes
            )
            is_read = not step.constant and name in call.routine.arguments
            used.append(_Span(_least(at) // ALIGNMENT * ALIGNMENT, end, is_read))
    spans: list[_Span] = []
    for span in sorted(used, key=lambda span: span.start):
        if spans and span.start < max(spans[-1].end, spans[-1].start + 1):
            spans[-1].end = max(spans[-1].end, span.end)
            spans[-1].is_kept |= span.is_kept
        else:
            spans.append(span)
    return spans


def _folded(call: lang.Call) -> dict[str, At]:
    return {n: at for n, at in call.where.items() if isinstance(at, At) and at.base == lang.PACKED}


def _least(place: At) -> int:
    assert isinstance(place.offset, int | sizes.Size)
    return max(0, sizes.least(place.offset))
