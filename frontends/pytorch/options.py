"""What `torch.compile`'s `options` and `mode` mean to the back end."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from tilewright.deploy.database.records import FilePath
from tilewright.problems.errors import InputError
from tilewright.problems.problem import Problem
from tilewright.schedules.registry import for_target, spaces_for
from tilewright.targets import host

_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"replay": True},
    "max-autotune": {"tune": 10},
    "max-autotune-no-cudagraphs": {"tune": 10},
}


def tf32_layers(device: torch.device) -> tuple[str, ...]:
    """Those in which PyTorch would now round f32 to tf32. Its older flags set these values too."""
    if device.type != "cuda":
        return ()
    precision = torch._C._get_fp32_precision_getter
    followed = {"matmul": "matmul", "conv": "conv" if torch._C._get_cudnn_enabled() else "matmul"}
    return tuple(layer for layer, flag in followed.items() if precision("cuda", flag) == "tf32")


def _usual_database() -> Path | None:
    return path.resolve() if (path := Path("tuning.db")).exists() else None


@dataclass(frozen=True)
class BackendOptions:
    """`tune` is seconds for each graph that is built. `freeze` promises that weights are constant.
    `replay` makes one CUDA graph of a whole model."""

    db: FilePath | None = field(default_factory=_usual_database)
    tune: float = 0
    threads: int | None = None
    target: str = "host"
    winograd: bool = False
    freeze: bool = False
    replay: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any] | None, mode: str = "default") -> "BackendOptions":
        if mode not in _MODES:
            raise InputError(f"tilewright has no mode {mode!r}; use {', '.join(_MODES)}")
        known = [each.name for each in fields(cls)]
        if unknown := set(given or ()) - set(known):
            raise InputError(f"tilewright has no option {min(unknown)!r}; use {', '.join(known)}")
        options = cls(**{**_MODES[mode], **(given or {})})
        for name in ("freeze", "replay"):
            if not isinstance(value := getattr(options, name), bool):
                raise InputError(f"{name} is {value!r}; use True or False")
        return options

    def where(self, device: torch.device) -> tuple[str, int | None]:
        """The target and the threads for work on a device."""
        if device.type == "cpu":
            return self.target, self.threads or torch.get_num_threads()
        return "cuda", None

    def check(self, problem: Problem, device: torch.device) -> None:
        """Raises InputError unless a schedule takes the problem."""
        _check(problem, *self.where(device))


@lru_cache(maxsize=1024)
def _check(problem: Problem, target: str, threads: int | None) -> None:
    spaces_for(for_target(problem, target), host.resolve(target, threads))
