"""A copy into another layout or type."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tilewright.problems import masks, values
from tilewright.problems.attributes import SumOp
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, UnsupportedError
from tilewright.problems.options import Options, settings, strides_text, tag_text
from tilewright.problems.primitive import Primitive
from tilewright.problems.tensor import TensorSpec


@dataclass(frozen=True)
class Reorder(Primitive):
    """`dst = (src_scale * (src - src_zp) + sum_scale * (old dst - dst_zp)) / dst_scale + dst_zp`.

    Each of `compensations` is (name, mask), and adds an s32 output of that name: the sum of dst
    over the dimensions outside the mask, times -128 for `s8s8_comp` and times -1 for `zp_comp`.
    """

    driver = "reorder"
    defaults = settings(
        "sdt=f32 ddt=f32 stag=abx dtag=abx strides= oflag= runtime-dim-mask=0 cross-engine=none"
    )
    takes_scales = ("src", "dst")
    takes_zero_points = ("src", "dst")
    centres_floats = True

    compensations: tuple[tuple[str, int], ...]
    runtime_dim_mask: int

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        if options.word("cross-engine", ("none", "cpu2gpu", "gpu2cpu")) != "none":
            raise UnsupportedError("a reorder between devices (--cross-engine) is not supported")
        shape = values.dims(descriptor)
        src, dst = (
            options.strided(tag, options.tensor(tag, shape, options.type(type)), (index, 2), "abx")
            for index, (tag, type) in enumerate((("stag", "sdt"), ("dtag", "ddt")))
        )
        flags = options.read("oflag", lambda text: dict(map(_flag, values.entries(text))))
        if flags and dst.type != DType.S8:
            raise ConflictError(f"compensation (--oflag) needs a dst of s8, not {dst.type}")
        runtime = options.read("runtime-dim-mask", values.integer) % 2 ** len(shape)
        return cls(src, dst, tuple(sorted(flags.items())), runtime)

    def write(self) -> tuple[dict[str, str], str]:
        options = {
            "sdt": self.src.type,
            "ddt": self.dst.type,
            "stag": tag_text(self.src),
            "dtag": tag_text(self.dst),
            "strides": strides_text(self.src, self.dst),
            "oflag": "+".join(f"{name}:{mask}" for name, mask in self.compensations),
            "runtime-dim-mask": str(self.runtime_dim_mask or ""),
        }
        return options, values.dims_text(self.src.shape)

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"dst": self.dst} | {
            name: TensorSpec.plain(masks.apply(mask, self.dst.shape), DType.S32)
            for name, mask in self.compensations
        }

    def validate(self) -> None:
        if [type(op) for op in self.attributes.post_ops] not in ([], [SumOp]):
            raise ConflictError("the only post-op of a reorder is one sum")


def _flag(entry: str) -> tuple[str, int]:
    name, mask = values.fields(entry, 2, "FLAG:MASK")
    return values.word(name, ("s8s8_comp", "zp_comp")), values.integer(mask)
