"""Quantities as people read them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` comes through here, and should not wait for NumPy.
    from tilewright.targets.machine import Machine


def duration(seconds: float | None) -> str:
    return _scaled(seconds and seconds * 1e9, 1000, ("ns", "us", "ms", "s"))


def size(count: float | None) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB"))


def rate(per_second: float | None, unit: str = "op") -> str:
    return _scaled(per_second or None, 1000, [f"{prefix}{unit}/s" for prefix in ("", *"kMGTP")])


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def share(value: float | None, limit: str) -> str:
    return "-" if value is None else f"{value:.0%} of {limit}"


def machine_name(machine: "Machine") -> str:
    threads = "" if machine.target.backend.on_device else f", {counted(machine.threads, 'thread')}"
    return f"{machine.model}, {machine.target}{threads}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _scaled(value: float | None, step: int, units: Sequence[str]) -> str:
    if value is None:
        return "-"
    power = 0
    while value >= 999.5 and power + 1 < len(units):
        value, power = value / step, power + 1
    return f"{value:.3g} {units[power]}"
