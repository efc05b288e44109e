"""Batch-reduce GEMM: the products of pairs of blocks, added into one matrix."""

from dataclasses import dataclass, replace
from math import prod
from typing import Self

from tilewright.problems import descriptors, masks, values
from tilewright.problems.attributes import SumOp
from tilewright.problems.drivers.contraction import (
    DEFAULTS,
    ContractionProblem,
    has_variable_weights,
)
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.options import Options, settings
from tilewright.problems.tensor import TensorSpec


@dataclass(frozen=True)
class BatchReduceGemm(ContractionProblem):
    """src [bs, M, K] and wei [bs, K, N] give dst [M, N]; the bias is [1, N].

    `--beta` becomes a sum at the head of the post-ops.
    """

    driver = "brgemm"
    defaults = DEFAULTS | settings("bs=1 alpha=1 beta=0 ld= strides= brgemm-attr= batch-kind=")

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        for name in ("ld", "strides", "brgemm-attr", "batch-kind"):
            if options[name].strip(":"):
                raise UnsupportedError(f"--{name} is not supported: blocks are consecutive")
        if options.read("alpha", values.real) != 1:
            raise UnsupportedError("--alpha is not supported; use --attr-scales=src:common:ALPHA")
        a, b = descriptors.shapes(descriptor, 2, "MxK:KxN")
        if len(a) != 2 or a[1] != b[0]:
            raise InputError(f"{values.dims_text(a, b)} is not MxK:KxN; the batch size is --bs")
        count = options.read("bs", lambda text: values.integer(text, least=1))
        shapes = ((count, *a), (count, *b), (a[0], b[1]))
        src, wei, dst = map(
            options.tensor, ("stag", "wtag", "dtag"), shapes, options.types("dt", 3)
        )
        has_bias = options["bia-dt"] != "undef"
        bias = TensorSpec.plain((1, b[1]), options.type("bia-dt")) if has_bias else None
        return cls(src, dst, wei, bias, has_variable_weights(options))

    @classmethod
    def build_forward(cls, options: Options, descriptor: str, name: str = "") -> Self:
        problem = super().build_forward(options, descriptor, name)
        beta = options.read("beta", values.real)
        if not beta:
            return problem
        if problem.attributes.scales:
            raise UnsupportedError("--beta with scales is not supported; use a sum post-op")
        ops = (SumOp(beta), *problem.attributes.post_ops)
        return replace(problem, attributes=replace(problem.attributes, post_ops=ops))

    def write(self) -> tuple[dict[str, str], str]:
        options = self.common_options("abx") | {"bs": str(self.src.shape[0])}
        return options, values.dims_text(self.src.shape[1:], self.wei.shape[1:])

    @property
    def operations(self) -> int:
        return 2 * prod(self.src.shape) * self.dst.shape[1]

    def policies(self, argument: str) -> dict[str, int]:
        if argument in ("src", "wei"):
            return {"common": 0, "host_scalar": 0, "per_oc": 4}
        return masks.POLICIES
