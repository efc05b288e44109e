"""What the serving benchmarks share: counts of the work for which a request may have to wait."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch._dynamo.utils import counters

from tilewright.frontends.pytorch import calls, runner


@contextmanager
def counted() -> Iterator[Counter[str]]:
    """Dynamo's traces, our builds, and the memory that was packed and that stays resident."""
    counts, compile, pack = Counter[str](), runner.compile, calls.HostKernel.pack
    traces, resident = counters["stats"]["unique_graphs"], _resident()

    def building(*arguments: Any) -> Any:
        counts["builds"] += 1
        return compile(*arguments)

    def packing(*arguments: Any) -> Any:
        counts["MiB packed"] += (packed := pack(*arguments)).nbytes >> 20
        return packed

    counts.update({"traces": 0, "builds": 0, "MiB packed": 0})
    with patch.object(runner, "compile", building), patch.object(calls.HostKernel, "pack", packing):
        yield counts
    counts["traces"] = counters["stats"]["unique_graphs"] - traces
    counts["MiB more resident"] = _resident() - resident


def told(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _resident() -> int:
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) >> 10
