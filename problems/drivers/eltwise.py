"""A function of each element."""

from dataclasses import dataclass, replace
from typing import Self

from tilewright.problems import post_ops, values
from tilewright.problems.errors import ConflictError
from tilewright.problems.options import Options, settings, tag_text
from tilewright.problems.primitive import BOTH, DATA, Primitive

_FROM_DST = ("clip_v2", "elu", "exp", "logistic", "relu", "sqrt", "tanh")


@dataclass(frozen=True)
class Eltwise(Primitive):
    """With `from_dst`, as in `relu_dst`, backward propagation reads dst in place of src."""

    driver = "eltwise"
    defaults = settings("dir=FWD_D dt=f32 tag=abx mb=0 inplace=false alg=relu alpha=0 beta=0")
    directions = (DATA, BOTH)

    alg: str
    alpha: float
    beta: float
    from_dst: bool = False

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

    def saved(self, direction: str) -> tuple[str, ...]:
        return ("dst",) if self.from_dst else ("src",)

    def for_backward(self, options: Options, direction: str) -> Self:
        if self.alg in post_ops.OWN_ELTWISE:
            raise ConflictError(f"{self.alg} has no backward form")
        if "_dst" not in options["alg"].lower():
            return self
        if self.alg not in _FROM_DST:
            raise ConflictError(f"{self.alg} has no _dst form; {', '.join(_FROM_DST)} have one")
        if self.alg in ("elu", "relu") and self.alpha < 0:
            raise ConflictError(f"{self.alg}_dst needs alpha >= 0, for dst to have the sign of src")
        return replace(self, from_dst=True)

    def write(self) -> tuple[dict[str, str], str]:
        options = {
            "dir": "FWD_I",
            "dt": self.src.type,
            "tag": tag_text(self.src),
            "alg": f"{self.alg}_dst" if self.from_dst else self.alg,
            "alpha": values.real_text(self.alpha) if self.alpha else "",
            "beta": values.real_text(self.beta) if self.beta else "",
        }
        return options, values.dims_text(self.src.shape)
