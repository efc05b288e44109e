"""A function of each element."""

from dataclasses import dataclass
from typing import Self

from tilewright.problems import post_ops, values
from tilewright.problems.options import Options, settings, tag_text
from tilewright.problems.primitive import Primitive


@dataclass(frozen=True)
class Eltwise(Primitive):
    driver = "eltwise"
    defaults = settings("dir=FWD_D dt=f32 tag=abx mb=0 inplace=false alg=relu alpha=0 beta=0")

    alg: str
    alpha: float
    beta: float

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        options.direction()
        batch, *rest = values.dims(descriptor)
        data = options.tensor("tag", (options.batch(batch), *rest), options.type("dt"))
        op = post_ops.eltwise(
            options.read("alg", lambda t: values.word(post_ops.eltwise_name(t), post_ops.ELTWISE)),
            options.read("alpha", values.real),
            options.read("beta", values.real),
        )
        return cls(data, data, op.alg, op.alpha, op.beta)

    def write(self) -> tuple[dict[str, str], str]:
        options = {
            "dir": "FWD_I",
            "dt": self.src.type,
            "tag": tag_text(self.src),
            "alg": self.alg,
            "alpha": values.real_text(self.alpha) if self.alpha else "",
            "beta": values.real_text(self.beta) if self.beta else "",
        }
        return options, values.dims_text(self.src.shape)
