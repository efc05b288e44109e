"""Times a gallery page's kernels beside eager PyTorch and Inductor, on a CPU or a GPU.

    python examples/gallery/cumsum.py [cuda]

A page defines `check(target, device)` and `cases(target, device)`, and gives them to `main`.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch

import tilewright as tw

Call = Callable[[], object]
ROUNDS, ROUND_SECONDS = 7, 0.02
IDLE_SECONDS = 0.02
"""How long one side's threads may go on spinning after its last call."""
_SETTLING = 3
"""Untimed rounds, in which a GPU at its power limit moves to the clock that this side allows."""


def main(check: Callable[[str, str], None], cases: Callable[[str, str], Iterable[tuple]]) -> None:
    """Each case is a label, our call, and either a dict of peers' calls by name, or a PyTorch
    function followed by its arguments."""
    target, device = ("cuda", "cuda") if "cuda" in sys.argv[1:] else ("host", "cpu")
    check(target, device)
    for label, ours, theirs, *arguments in cases(target, device):
        compare(label, ours, peers(theirs, *arguments) if callable(theirs) else theirs, device)


def peers(function: Callable[..., object], *arguments: object) -> dict[str, Call]:
    """A PyTorch function as it is, and as Inductor compiles it for these arguments."""
    compiled = torch.compile(function, dynamic=False)
    return {"eager": partial(function, *arguments), "Inductor": partial(compiled, *arguments)}


def attention(
    label: str,
    ours: Call,
    operands: Sequence[torch.Tensor],
    score_mod: Callable[..., torch.Tensor] | None,
    mask_mod: Callable[..., torch.Tensor] | None,
) -> tuple:
    """A case beside compiled `flex_attention`. Its label also gives our rate on the scores that are
    not masked, as a share of the built-in attention's, which is causal if this is."""
    from torch.nn.attention import flex_attention as flex

    (q, k, v), device = operands, operands[0].device.type
    sizes = len(q), None, q.shape[2], k.shape[2], device
    seen = flex.create_mask(mask_mod or flex.noop_mask, *sizes)
    is_causal = not seen.triu(1).any()
    problem = tw.attention(q.shape, k.shape, v.shape, dtype=q.dtype, is_causal=is_causal)
    built_in = tw.compile(problem, target="cuda" if device == "cuda" else "host")
    times = medians(
        {"ours": ours, "built-in": lambda: built_in(query=q, key=k.mT, value=v)}, device
    )
    work = seen.count_nonzero().item() / seen.numel() / (0.5 if is_causal else 1)
    blocks = mask_mod and flex.create_block_mask(mask_mod, *sizes)
    compiled = partial(
        torch.compile(flex.flex_attention, dynamic=False), q, k, v, score_mod, blocks
    )
    label += f", at {work * times['built-in'] / times['ours']:.0%} of the built-in's rate"
    return label, ours, {"flex_attention": compiled}


def compare(label: str, ours: Call, others: Mapping[str, Call], device: str = "cpu") -> float:
    """Print each side's time, and return how many times faster we are than the fastest other."""
    seconds = medians({"tilewright": ours, **others}, device)
    ratio = min(seconds[name] for name in others) / seconds["tilewright"]
    times = ", ".join(f"{name} {each * 1e6:.1f} us" for name, each in seconds.items())
    print(f"{label}: {times}: {ratio:.2f}x", flush=True)
    return ratio


def medians(calls: Mapping[str, Call], device: str = "cpu") -> dict[str, float]:
    """Seconds for one call of each side, over rounds in which the sides take turns."""
    timers = {name: (_on_gpu if device == "cuda" else _on_cpu)(c) for name, c in calls.items()}
    counts = {name: max(1, round(ROUND_SECONDS / timer(1))) for name, timer in timers.items()}
    rounds = [{name: timers[name](n) for name, n in counts.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


def _on_cpu(call: Call) -> Callable[[int], float]:
    def timer(count: int) -> float:
        time.sleep(IDLE_SECONDS)
        call()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    return timer


def _on_gpu(call: Call, calls: int = 4) -> Callable[[int], float]:
    """By the replay of a CUDA graph, which leaves out the cost of launching from Python."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(calls):
            call()

    def timer(count: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(_SETTLING * (replays := -(-count // calls))):
            graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replays / calls

    return timer
