"""Pooling: the maximum or the average of each window."""

from dataclasses import dataclass
from typing import Self

import ml_dtypes

from tilewright.problems import descriptors
from tilewright.problems.drivers import window
from tilewright.problems.errors import ConflictError
from tilewright.problems.options import Options, settings, shared_tag_text, types_text
from tilewright.problems.primitive import BOTH, DATA, Primitive
from tilewright.problems.tensor import Shape

_ALGS = {
    **{name: name for name in ("max", "avg_np", "avg_p")},
    "avg_exclude_padding": "avg_np",
    "avg_include_padding": "avg_p",
}


@dataclass(frozen=True)
class Pooling(Primitive):
    """`avg_np` divides by the taps inside the image, and `avg_p` by all the kernel's taps."""

    driver = "pool"
    defaults = settings("dir=FWD_D dt=f32 tag=abx mb=0 alg=max")
    directions = (DATA, BOTH)

    kernel: Shape
    strides: Shape
    dilations: Shape
    padding: window.Padding
    alg: str

    @property
    def lowest(self) -> float:
        """The maximum of a window that holds only padding."""
        type = self.src.type
        return type.limits[0] if type.is_integer else float(ml_dtypes.finfo(type.numpy).min)

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        options.direction()
        found = descriptors.pairs(descriptor, ("mb", "ic", *window.KEYS))
        outer = options.batch(descriptors.size(found, "mb", 2, 0)), descriptors.size(found, "ic")
        w, types = window.WindowShape.read(found, cls.driver), options.types("dt", 2)
        alg = _ALGS[options.word("alg", _ALGS, prefix="pooling_")]
        for kernel, dilation, padding in zip(w.kernel, w.dilations, w.padding, strict=True):
            widest, extent = window.widest(padding), window.extent(kernel, dilation)
            if alg == "avg_np" and widest >= extent:
                raise ConflictError(
                    f"avg_np has nothing to average: padding of {widest} holds a whole "
                    f"window of {extent}"
                )
        src = options.tensor("tag", (*outer, *w.input), types[0], any="axb")
        dst = options.tensor("tag", (*outer, *w.output), types[1], any="axb")
        return cls(src, dst, w.kernel, w.strides, w.dilations, w.padding, alg)

    def saved(self, direction: str) -> tuple[str, ...]:
        return ("src",) if self.alg == "max" else ()

    def write(self) -> tuple[dict[str, str], str]:
        src, dst = self.src.shape, self.dst.shape
        w = window.WindowShape(
            src[2:], dst[2:], self.kernel, self.strides, self.dilations, self.padding
        )
        options = {
            "dir": "FWD_I",
            "dt": types_text(self.src, self.dst),
            "tag": shared_tag_text(self.src, self.dst),
            "alg": self.alg,
        }
        return options, f"mb{src[0]}ic{src[1]}{w.text}"
