"""Local response normalization."""

from dataclasses import dataclass
from typing import Self

from tilewright.problems import descriptors, values
from tilewright.problems.gradient import BOTH, DATA
from tilewright.problems.options import Options, settings, tag_text
from tilewright.problems.primitive import Primitive

_ALGS = ("across", "within", "across_channels", "within_channel")
_PARAMETERS = {"alpha": 1 / 8192, "beta": 0.75, "k": 1.0}


@dataclass(frozen=True)
class LocalResponseNormalization(Primitive):
    """`dst = src * (k + alpha * (sum of src ** 2 over a window) / n) ** -beta`.

    The window reaches `(size - 1) // 2` each way: `across` channels, where n is `size`, or
    `within` one on every spatial axis, where n is `size` to the power of their number.
    """

    driver = "lrn"
    defaults = settings("dir=FWD_D dt=f32 tag=abx mb=0 alg=across")
    takes_post_ops = False
    directions = (DATA, BOTH)

    alg: str
    size: int
    alpha: float
    beta: float
    k: float

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        options.direction()
        found = descriptors.pairs(descriptor, ("mb", "ic", "id", "ih", "iw", "ls", *_PARAMETERS))
        batch, *rest = descriptors.image(found)
        data = options.tensor("tag", (options.batch(batch), *rest), options.type("dt"), any="axb")
        alg = options.word("alg", _ALGS, prefix="lrn_").partition("_")[0]
        alpha, beta, k = (float(found.get(key, default)) for key, default in _PARAMETERS.items())
        return cls(data, data, alg, descriptors.size(found, "ls", 5), alpha, beta, k)

    def saved(self, direction: str) -> tuple[str, ...]:
        return ("src",)

    def write(self) -> tuple[dict[str, str], str]:
        options = {"dir": "FWD_I", "dt": self.src.type, "tag": tag_text(self.src), "alg": self.alg}
        parameters = "".join(key + values.real_text(getattr(self, key)) for key in _PARAMETERS)
        return options, f"{descriptors.image_text(self.src.shape)}ls{self.size}{parameters}"
