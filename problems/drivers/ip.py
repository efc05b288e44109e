"""Inner product: a fully connected layer."""

from dataclasses import dataclass
from math import prod
from typing import Self

from tilewright.problems import descriptors
from tilewright.problems.drivers.contraction import DEFAULTS, channel_bias, has_variable_weights
from tilewright.problems.drivers.layer import Layer
from tilewright.problems.options import Options, settings


@dataclass(frozen=True)
class InnerProduct(Layer):
    """src [mb, ic, spatial...] and wei [oc, ic, spatial...] give dst [mb, oc]."""

    driver = "ip"
    defaults = DEFAULTS | settings("dir=FWD_B mb=0")

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        found = descriptors.pairs(descriptor, ("mb", "ic", "id", "ih", "iw", "oc"))
        batch, *features = descriptors.image(found)
        batch, channels = options.batch(batch), descriptors.size(found, "oc")
        types = options.types("dt", 3)
        return cls(
            src=options.tensor("stag", (batch, *features), types[0], any="axb"),
            wei=options.tensor("wtag", (channels, *features), types[1]),
            dst=options.tensor("dtag", (batch, channels), types[2]),
            bias=channel_bias(options, channels),
            variable_weights=has_variable_weights(options),
        )

    def write(self) -> tuple[dict[str, str], str]:
        descriptor = f"{descriptors.image_text(self.src.shape)}oc{self.dst.shape[1]}"
        return {"dir": "FWD_I", **self.common_options("axb")}, descriptor

    @property
    def operations(self) -> int:
        return 2 * self.dst.shape[0] * prod(self.wei.shape)
