"""Softmax and its logarithm along one axis."""

from dataclasses import dataclass
from typing import Self

from tilewright.problems import values
from tilewright.problems.options import Options, settings
from tilewright.problems.primitive import BOTH, DATA, Primitive

_ALGS = {
    **{name: name for name in ("softmax", "logsoftmax", "softmax_inf_as_zero")},
    "softmax_accurate": "softmax",
    "softmax_log": "logsoftmax",
    "softmax_accurate_inf_as_zero": "softmax_inf_as_zero",
}


@dataclass(frozen=True)
class Softmax(Primitive):
    """Under `softmax_inf_as_zero`, a row that is all -inf gives zeros."""

    driver = "softmax"
    defaults = settings(
        "dir=FWD_D sdt=f32 ddt=f32 stag=abx dtag=any mb=0 alg=softmax axis=1 inplace=false"
    )
    takes_scales = ("src", "dst")
    directions = (DATA, BOTH)

    alg: str
    axis: int

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        options.direction()
        batch, *rest = values.dims(descriptor)
        src = options.tensor("stag", (options.batch(batch), *rest), options.type("sdt"))
        dst = options.tensor("dtag", src.shape, options.type("ddt"), any=src)
        return cls(src, dst, _ALGS[options.word("alg", _ALGS)], options.axis(src.shape))

    def saved(self, direction: str) -> tuple[str, ...]:
        return ("dst",)

    def write(self) -> tuple[dict[str, str], str]:
        options = {"dir": "FWD_I", **self.type_and_tag_options(), "alg": self.alg}
        return options | {"axis": str(self.axis)}, values.dims_text(self.src.shape)
