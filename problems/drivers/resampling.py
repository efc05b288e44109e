"""Resizing an image."""

from dataclasses import dataclass
from typing import Self

from tilewright.problems import descriptors
from tilewright.problems.errors import InputError
from tilewright.problems.options import Options, settings, shared_tag_text
from tilewright.problems.primitive import BOTH, DATA, Primitive


@dataclass(frozen=True)
class Resampling(Primitive):
    """Output o samples the input at `x = (o + 0.5) * inputs / outputs - 0.5` on each axis.

    `nearest` rounds x, halves upward; `linear` interpolates, and repeats the edges.
    """

    driver = "resampling"
    defaults = settings("dir=FWD_D sdt=f32 ddt=f32 tag=abx mb=0 alg=nearest")
    directions = (DATA, BOTH)

    alg: str

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        options.direction()
        found = descriptors.pairs(descriptor, ("mb", "ic", "id", "ih", "iw", "od", "oh", "ow"))
        axes = descriptors.axes([axis for axis in "dhw" if {"i" + axis, "o" + axis} & set(found)])
        if not axes:
            raise InputError("no spatial axis is given, as by ih7oh14")
        outer = options.batch(descriptors.size(found, "mb", 2, 0)), descriptors.size(found, "ic")
        before, after = ([descriptors.size(found, key + axis) for axis in axes] for key in "io")
        return cls(
            src=options.tensor("tag", (*outer, *before), options.type("sdt"), any="axb"),
            dst=options.tensor("tag", (*outer, *after), options.type("ddt"), any="axb"),
            alg=options.word("alg", ("nearest", "linear"), prefix="resampling_"),
        )

    def write(self) -> tuple[dict[str, str], str]:
        options = {
            "dir": "FWD_I",
            "sdt": self.src.type,
            "ddt": self.dst.type,
            "tag": shared_tag_text(self.src, self.dst),
            "alg": self.alg,
        }
        src, dst = self.src.shape, self.dst.shape
        return options, f"mb{src[0]}ic{src[1]}{descriptors.spatial_text(i=src[2:], o=dst[2:])}"
