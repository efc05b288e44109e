"""Matrix multiplication, with batch dimensions that broadcast."""

import itertools
from dataclasses import dataclass
from math import prod
from typing import Self

from tilewright.problems import descriptors, masks, sizes, values
from tilewright.problems.drivers.contraction import (
    DEFAULTS,
    ContractionProblem,
    has_variable_weights,
)
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.options import Options, settings, strides_text
from tilewright.problems.quantization import REDUCTIONS, Kind
from tilewright.problems.tensor import Layout, Shape, TensorSpec


@dataclass(frozen=True)
class Matmul(ContractionProblem):
    """[batch x] M x K times [batch x] K x N. The bias has the rank of dst.

    Where `runtime_dims_masks` marks M, that is the size `rows`: any number, with the written one
    for its sample point. The other dimensions that it marks stay as they are written.
    """

    driver = "matmul"
    defaults = DEFAULTS | settings("bia_mask=2 strides= runtime_dims_masks=0 encoding= grouped=")

    runtime_dims_masks: tuple[int, int] = (0, 0)

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        a, b = descriptors.shapes(descriptor, 2, "MxK:KxN")
        both = f"src {values.dims_text(a)} and wei {values.dims_text(b)}"
        if len(a) < 2:
            raise InputError(f"{both} need two dimensions at least, as in MxK:KxN")
        if a[-1] != b[-2]:
            raise InputError(f"{both} disagree on K: {a[-1]} and {b[-2]}")
        batch = descriptors.broadcast(a[:-2], b[:-2])
        if batch is None:
            raise InputError(f"the batch dimensions of {both} do not broadcast")
        parts = options.parts("runtime_dims_masks", 2)
        first, second = options.read(
            "runtime_dims_masks", lambda _: [values.integer(p or "0") % 2 ** len(a) for p in parts]
        )
        rows = a[-2]
        if first >> len(a) - 2 & 1:
            if options["size"]:
                raise ConflictError("give --size or --runtime_dims_masks, not both")
            rows = any_rows(rows)
        shapes, types = ((*a[:-2], rows, a[-1]), b, (*batch, rows, b[-1])), options.types("dt", 3)

        def tensor(i: int, tag: str) -> TensorSpec:
            spec = options.tensor(tag, shapes[i], types[i])
            written = spec if rows is a[-2] else _at_sample_point(spec)
            strided = options.strided(tag, written, (i, 3), "any")
            return spec if strided is written else _grown(strided, spec.shape)

        src, wei, dst = itertools.starmap(tensor, enumerate(("stag", "wtag", "dtag")))
        bias = None
        if options["bia-dt"] != "undef":
            shape = masks.apply(options.read("bia_mask", values.integer), dst.shape)
            bias = TensorSpec.plain(shape, options.type("bia-dt"))
        return cls(src, dst, wei, bias, has_variable_weights(options), (first, second))

    def write(self) -> tuple[dict[str, str], str]:
        runtime, specs = self.runtime_dims_masks, (self.src, self.wei, self.dst)
        masked = runtime[0] >> len(self.src.shape) - 2 & 1
        src, wei, dst = map(_at_sample_point, specs) if masked else specs
        options = self.common_options("abx") | {
            "bia_mask": str(masks.of(self.bias.shape)) if self.bias else "",
            "strides": strides_text(src, wei, dst),
            "runtime_dims_masks": f"{runtime[0]}:{runtime[1]}" if any(runtime) else "",
        }
        return options | ({"size": ""} if masked else {}), values.dims_text(src.shape, wei.shape)

    @property
    def operations(self) -> int:
        return 2 * self.products * prod(self.dst.shape) * self.src.shape[-1]

    def quantizable(self, kind: Kind) -> dict[str, str]:
        return {"src": "src"} if kind is REDUCTIONS else super().quantizable(kind)

    def policies(self, argument: str) -> dict[str, int]:
        if argument == "post_op":
            return masks.POLICIES
        last = 1 << len(self.dst.shape) - 1
        return {
            "common": 0,
            "host_scalar": 0,
            "per_oc": last,
            "per_dim_1": last,
            "per_ocic": last | last >> 1,
            "per_tensor": masks.ALL,
        }

    def validate(self) -> None:
        super().validate()
        if self.attributes.precomputed_reductions and not self.src.type.is_integer:
            raise ConflictError(f"precomputed reductions need an integer src, not {self.src.type}")


def any_rows(written: int) -> int:
    """The size `rows`, which `--runtime_dims_masks` spells."""
    return sizes.named(sizes.Range("rows", 0, sizes.MOST, written))


def _at_sample_point(spec: TensorSpec) -> TensorSpec:
    shape, strides = (tuple(map(sizes.typical, each)) for each in (spec.shape, spec.layout.strides))
    return TensorSpec(shape, spec.type, Layout(strides, spec.layout.blocks))


def _grown(written: TensorSpec, shape: Shape) -> TensorSpec:
    """Strides that were written for one M: those of the dimensions outside it grow with it."""
    if written.shape == shape:
        return written
    outside = written.order[: written.order.index(len(shape) - 2)]
    strides = tuple(
        stride // (written.shape[-2] or 1) * shape[-2] if dim in outside else stride
        for dim, stride in enumerate(written.layout.strides)
    )
    return TensorSpec(shape, written.type, Layout(strides))
