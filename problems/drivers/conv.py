"""Convolution and deconvolution, on one to three spatial axes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import NamedTuple, Self

from tilewright.problems import descriptors, post_ops, sizes, tags, values
from tilewright.problems.attributes import Attributes, DepthwiseOp, PostOp, SumOp
from tilewright.problems.drivers import window
from tilewright.problems.drivers.contraction import DEFAULTS, channel_bias, has_variable_weights
from tilewright.problems.drivers.layer import Layer
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.options import Options, settings
from tilewright.problems.quantization import SCALES, Kind
from tilewright.problems.tensor import Shape, TensorSpec

_ALGS = {"direct": "direct", "auto": "auto", "wino": "wino", "winograd": "wino"}

BETWEEN = "between"
"""The name of the tensor between a convolution and its dw post-op."""


class Part(NamedTuple):
    """One of the two convolutions under a dw post-op, and the whole's name for each argument."""

    problem: "Convolution"
    names: Mapping[str, str]


@dataclass(frozen=True)
class Convolution(Layer):
    """src [mb, ic, ...] and wei [oc, ic, kernel...] give dst [mb, oc, ...].

    Output o reads input `o * stride + k * dilation - left padding`. If the text has a `g`, even
    g1, wei is [groups, oc / groups, ic / groups, kernel...]. Under a dw post-op, the field `dst`
    is the tensor between the two convolutions, and `outputs["dst"]` the result.
    """

    driver = "conv"
    defaults = DEFAULTS | settings("dir=FWD_B mb=0 alg=direct")

    strides: Shape
    dilations: Shape
    padding: window.Padding
    groups: int
    alg: str

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        found = descriptors.pairs(descriptor, ("g", "mb", "ic", "oc", *window.KEYS))
        ic, oc = descriptors.size(found, "ic"), descriptors.size(found, "oc")
        groups = descriptors.size(found, "g", 1)
        if ic % groups or oc % groups:
            raise InputError(f"{groups} groups must divide both ic{ic} and oc{oc}")
        batch = options.batch(descriptors.size(found, "mb", 2, least=0))
        geometry, types = window.WindowShape.read(found, cls.driver), options.types("dt", 3)
        filters = (groups, oc // groups, ic // groups) if "g" in found else (oc, ic)
        return cls(
            src=options.tensor("stag", (batch, ic, *geometry.input), types[0], any="axb"),
            wei=options.tensor("wtag", (*filters, *geometry.kernel), types[1]),
            dst=options.tensor("dtag", (batch, oc, *geometry.output), types[2], any="axb"),
            bias=channel_bias(options, oc),
            variable_weights=has_variable_weights(options),
            strides=geometry.strides,
            dilations=geometry.dilations,
            padding=geometry.padding,
            groups=groups,
            alg=_ALGS[options.word("alg", _ALGS, prefix=f"{cls.driver}olution_")],
        )

    def write(self) -> tuple[dict[str, str], str]:
        (batch, ic, *input), (_, oc, *output) = self.src.shape, self.dst.shape
        geometry = window.WindowShape(
            tuple(input), tuple(output), self.kernel, self.strides, self.dilations, self.padding
        )
        options = {"dir": "FWD_I", **self.common_options("axb")}
        options["alg"] = "" if self.alg == "direct" else self.alg
        groups = f"g{self.groups}" if self.has_group_dimension else ""
        return options, f"{groups}mb{batch}ic{ic}oc{oc}{geometry.text}"

    @property
    def kernel(self) -> Shape:
        return self.wei.shape[-len(self.strides) :]

    @property
    def has_group_dimension(self) -> bool:
        return len(self.wei.shape) > len(self.src.shape)

    @property
    def may_use_winograd(self) -> bool:
        """Whether the algorithm allows it, with its wider error, and the problem suits it."""
        dense = self.groups == 1 and self.dilations == (1, 1) and max(self.strides) <= 2
        types = {self.src.type, self.wei.type} <= {DType.F32, DType.BF16, DType.F16}
        fits = all(s <= k <= 2 * s + 3 for k, s in zip(self.kernel, self.strides, strict=True))
        asked = self.driver == "conv" and self.alg != "direct"
        return asked and dense and types and fits and self.kernel != self.strides

    @property
    def operations(self) -> int:
        return 2 * self.dst.shape[0] * prod(self.dst.shape[2:]) * prod(self.wei.shape)

    @property
    def sample_point(self) -> dict[str, int]:
        """An image of one pixel would not show whether its channels come first or last."""
        sides = sizes.ranges_in(self.src.shape[2:])
        point = super().sample_point
        return point | {name: min(max(point[name], 2), each.high) for name, each in sides.items()}

    def policies(self, argument: str) -> dict[str, int]:
        is_depthwise = argument.startswith("post_op") and argument != "post_op"
        if is_depthwise or (argument == "wei" and self.has_group_dimension):
            return {"common": 0, "host_scalar": 0, "per_oc": 3}
        return super().policies(argument)

    # The rest is the fused depthwise convolution.

    @property
    def depthwise(self) -> tuple[int, DepthwiseOp] | None:
        """The dw post-op and its position among the post-ops, if there is one."""
        ops = enumerate(self.attributes.post_ops)
        return next(((index, op) for index, op in ops if isinstance(op, DepthwiseOp)), None)

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"dst": self.after(self.depthwise[1]) if self.depthwise else self.dst}

    def after(self, op: DepthwiseOp) -> TensorSpec:
        """There is an output for every `stride` inputs: right padding is whatever that needs."""
        if self.driver != "conv" or self.kernel != (1, 1):
            raise ConflictError(
                f"the dw post-op follows a 1x1 conv, not a {values.dims_text(self.kernel)} "
                f"{self.driver}"
            )
        shape = (*self.dst.shape[:2], *(-(-size // op.stride) for size in self.dst.shape[2:]))
        return TensorSpec(shape, op.type, tags.like(self.dst, shape))

    def parts(self) -> tuple[Part, Part]:
        """The two convolutions. What quantizes the first one's dst dequantizes the second's src."""
        assert self.depthwise is not None
        (index, op), attributes, dst = self.depthwise, self.attributes, self.outputs["dst"]
        weights, ops = f"post_op{index}", attributes.post_ops

        def taking(ops: tuple[PostOp, ...], **sources: str) -> Attributes:
            scales, zeros = (
                tuple(
                    replace(q, argument=a)
                    for a, s in sources.items()
                    for q in qs
                    if q.argument == s
                )
                for qs in (attributes.scales, attributes.zero_points)
            )
            return replace(attributes, scales=scales, zero_points=zeros, post_ops=ops)

        first = replace(self, attributes=taking(ops[:index], src="src", wei="wei", dst="dst"))
        sides = zip(self.dst.shape[2:], dst.shape[2:], strict=True)
        totals = [(output - 1) * op.stride + op.kernel - input for input, output in sides]
        second = Convolution(
            src=self.dst,
            wei=self.inputs[weights],
            dst=dst,
            bias=self.bias,
            variable_weights=True,
            strides=(op.stride,) * 2,
            dilations=(1, 1),
            padding=tuple((op.padding, total - op.padding) for total in totals),
            groups=dst.shape[1],
            alg="direct",
            attributes=taking(ops[index + 1 :], src="dst", wei=weights, dst="dw_dst"),
        )
        later = {"src": BETWEEN, "wei": weights, "bia": f"{weights}_bias", "dst": "dst"}
        later |= {f"src_{kind}": f"dst_{kind}" for kind in ("scales", "zero_points")}
        later |= {"wei_scales": f"{weights}_scales", "dst_scales": "dw_dst_scales"}
        for position, end in product(range(len(ops)), ("", "_condition")):
            later[f"post_op{position}{end}"] = f"post_op{index + 1 + position}{end}"
        same = {name: name for name in first.inputs}
        return Part(first, same | {"dst": BETWEEN}), Part(second, later)

    def post_op_inputs(self, index: int) -> dict[str, TensorSpec]:
        if self.depthwise is None or index < self.depthwise[0]:
            return super().post_op_inputs(index)
        op, name, channels = self.attributes.post_ops[index], f"post_op{index}", self.dst.shape[1]
        if not isinstance(op, DepthwiseOp):
            return post_ops.tensors(op, name, self.outputs["dst"])
        type = DType.S8 if self.dst.type.is_integer else self.dst.type
        inputs = {name: TensorSpec.plain((channels, 1, 1, op.kernel, op.kernel), type)}
        return inputs | ({f"{name}_bias": self.bias} if self.bias else {})

    def quantizable(self, kind: Kind) -> dict[str, str]:
        names = super().quantizable(kind)
        if self.depthwise and kind is SCALES:
            names[f"post_op{self.depthwise[0]}"] = "attr_post_op_dw_wei"
            names["dw_dst"] = "attr_post_op_dw_dst"
        return names

    def argument(self, name: str) -> TensorSpec:
        if self.depthwise and name.startswith("post_op"):
            return self.post_op_inputs(self.depthwise[0])[name]
        return self.outputs["dst"] if name == "dw_dst" else super().argument(name)

    def validate(self) -> None:
        super().validate()
        kinds = [type(op) for op in self.attributes.post_ops]
        if self.depthwise and (kinds.count(DepthwiseOp) > 1 or SumOp in kinds[: self.depthwise[0]]):
            raise ConflictError("a dw post-op cannot follow a sum or another dw")


@dataclass(frozen=True)
class Deconvolution(Convolution):
    """The same tensors; input i adds to output `i * stride + k * dilation - left padding`."""

    driver = "deconv"

    @property
    def operations(self) -> int:
        return 2 * self.src.shape[0] * prod(self.src.shape[2:]) * prod(self.wei.shape)
