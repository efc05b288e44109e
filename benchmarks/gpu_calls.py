"""What a call from Python costs the host, beside PyTorch's call for the same small problem.

    python benchmarks/gpu_calls.py

Both sides allocate their results.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpu import bound, input_sets
from torch.nn import functional

import tilewright as tw
from tilewright.problems import parse

ROUNDS, CALLS = 31, 200

CASES: dict[str, Callable[..., Callable[[], Any]]] = {
    "matmul --dt=bf16 --wtag=ba 64x64:64x64": lambda src, wei: partial(torch.mm, src, wei),
    "matmul --dt=bf16 --wtag=ba --bia-dt=bf16 --bia_mask=2 64x64:64x64": lambda src, wei, bia: (
        partial(functional.linear, src, wei.T, bia[0])
    ),
    "conv --dir=FWD_I --dt=f16 --bia-dt=undef --stag=axb --dtag=axb mb1ic64ih8oc64kh1": (
        lambda src, wei: partial(torch.conv2d, src, wei)
    ),
    "sdpa --dt=bf16 --ktag=abdc 1x1x64x64:1x1x64x64:1x1x64x64": lambda query, key, value: partial(
        functional.scaled_dot_product_attention, query, key.mT, value
    ),
    "lnorm --dir=FWD_I --dt=f32 --flags=CH --eps=1e-5 8x256": lambda src, scale, shift: partial(
        functional.layer_norm, src, (256,), scale, shift
    ),
    "softmax --dir=FWD_I --sdt=bf16 --ddt=bf16 --axis=1 8x256": lambda src: partial(
        torch.softmax, src, 1
    ),
}


def seconds(call: Callable[[], Any]) -> float:
    """Too few calls to fill the queue of launches, so none waits for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def main() -> None:
    print(torch.cuda.get_device_name())
    for text, theirs in CASES.items():
        kernel, tensors = tw.compile(text, target="cuda"), input_sets(problem := parse(text))[0]
        calls = bound(kernel, problem, tensors, alone=True), theirs(**tensors)
        rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
        ours, pytorch = (1e6 * statistics.median(each) for each in zip(*rounds, strict=True))
        print(f"{text}: {ours:.1f} us, PyTorch {pytorch:.1f} us")


if __name__ == "__main__":
    main()
