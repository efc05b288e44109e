"""Run BERT's feed-forward block on kernels exported from a log of the model under PyTorch.

tilewright export -o BUNDLE benchmarks/workloads/bert-base-bf16.log
python examples/bert.py BUNDLE
"""

import math
import sys
import timeit

import numpy as np
from ml_dtypes import bfloat16

from tilewright import deploy

TOKENS, HIDDEN, INNER = 128, 768, 3072


def main(folder: str) -> None:
    bundle, rng = deploy.load(folder), np.random.default_rng(0)

    def linear(inputs: int, outputs: int):
        """A layer as the log has it: PyTorch fills dst with the bias, and the kernel adds to it."""
        weights = rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(bfloat16)
        bias = rng.normal(0, 0.1, outputs).astype(bfloat16)
        shapes = f"{TOKENS}x{inputs}:{inputs}x{outputs}"
        kernel = bundle.kernel(f"matmul --dt=bf16 --wtag=ba --attr-post-ops=sum {shapes}")
        packed = kernel.bind(wei=weights.T)
        return (
            lambda x: packed(src=x, dst=np.tile(bias, (TOKENS, 1))),
            lambda x: x @ weights.T.astype(np.float64) + bias.astype(np.float64),
        )

    (up, plain_up), (down, plain_down) = linear(HIDDEN, INNER), linear(INNER, HIDDEN)
    gelu = bundle.kernel(f"eltwise --dt=bf16 --alg=gelu_erf 1x{TOKENS}x{INNER}")

    def block(x):
        return down(gelu(src=up(x)[None])[0])

    x = rng.standard_normal((TOKENS, HIDDEN)).astype(bfloat16)
    inner = plain_up(x.astype(np.float64))
    expected = plain_down(inner * (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2)
    np.testing.assert_allclose(block(x).astype(np.float64), expected, atol=0.03)  # bf16, thrice
    seconds = min(timeit.repeat(lambda: block(x), number=10, repeat=20)) / 10
    print(f"The feed-forward block is right, and takes {1e3 * seconds:.2f} ms on {gelu.target}.")


if __name__ == "__main__":
    main(sys.argv[1])
