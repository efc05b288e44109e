"""One model of gpu_models.py, in a process of its own."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
import transformers

import tilewright as tw

ROUNDS = 7
ROUND_SECONDS = 0.04
WARM_UP_CALLS = 8


def _images(model: Any, batch: int) -> tuple[Any, Any]:
    """Channels-last, with batch norms that have seen data, so that values do not explode."""
    for module in model.modules():
        module.momentum = 1.0
    images, last = torch.randn(batch, 3, 224, 224), torch.channels_last
    model.train()(images)
    return model.to(memory_format=last), images.to(torch.bfloat16, memory_format=last)


def _qwen2() -> tuple[Any, Any]:
    """Four of Qwen2 1.5B's layers, on a prompt."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "vocab_size": 1000}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 2}
    settings = transformers.Qwen2Config(**sizes, **heads, num_hidden_layers=4, use_cache=False)
    return transformers.Qwen2Model(settings), torch.randint(1000, (1, 2048))


MODELS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "vit-base": lambda: (
        transformers.ViTModel(transformers.ViTConfig()),
        torch.randn(32, 3, 224, 224, dtype=torch.bfloat16),
    ),
    "convnext-tiny": lambda: _images(torchvision.models.convnext_tiny(layer_scale=0.5), 32),
    "roberta-base": lambda: (
        transformers.RobertaModel(transformers.RobertaConfig()),
        torch.randint(3, 1000, (1, 128)),
    ),
    "qwen2-layers": _qwen2,
    "resnet-50": lambda: _images(torchvision.models.resnet50(), 32),
}


def medians(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Seconds from a call until its results are ready, from rounds in which the sides alternate."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                torch.cuda.synchronize()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in samples.items()}


_model: dict[str, Any] = {}
"""The model's `input`, its `exact` result, the `sides` and their `errors`."""


@torch.no_grad()
def prepare(name: str) -> None:
    """Compile the untuned sides."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.device("cuda"):
        model, x = MODELS[name]()
    model = model.eval().to(torch.bfloat16)
    torch.backends.cudnn.allow_tf32 = False
    exact = _first(deepcopy(model).float()(x.float() if x.is_floating_point() else x))
    torch.backends.cudnn.benchmark = True
    _model.update(input=x, exact=exact, sides={}, errors={})
    ours = partial(torch.compile, model, backend="tilewright")
    _add("eager", model)
    _add("default", ours(options={"db": None}))
    _add("replay", ours(options={"db": None, "replay": True}))
    _add("inductor", torch.compile(model, mode="reduce-overhead"))


@torch.no_grad()
def tune(db: Path, seconds: float, cores: Sequence[int]) -> None:
    workload = tw.pytorch.explain(_model["sides"]["eager"], _model["input"]).workload
    tw.tune(workload, db, time=seconds, target="cuda", cores=cores, progress=False)


def add_tuned(db: Path) -> None:
    options = {"db": db, "replay": True}
    _add("tuned", torch.compile(_model["sides"]["eager"], backend="tilewright", options=options))


@torch.no_grad()
def _add(side: str, run: Callable[[Any], Any]) -> None:
    for _ in range(WARM_UP_CALLS):
        error = (_first(run(_model["input"])).float() - _model["exact"]).norm()
    _model["sides"][side], _model["errors"][side] = run, float(error / _model["exact"].norm())


@torch.no_grad()
def measure() -> tuple[dict[str, float], dict[str, float], str]:
    calls = {side: partial(run, _model["input"]) for side, run in _model["sides"].items()}
    return medians(calls), _model["errors"], torch.cuda.get_device_name()


def _first(outputs: Any) -> Any:
    return outputs if isinstance(outputs, torch.Tensor) else outputs[0]
