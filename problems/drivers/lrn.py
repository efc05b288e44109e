"""Local response normalization."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from tilewright.problems import descriptors, values
from tilewright.problems.options import Options, settings, tag_text
from tilewright.problems.primitive import BOTH, DATA, Primitive

_ALGS = ("across", "within", "across_channels", "within_channel")
_PARAMETERS = {"alpha": str(1 / 8192), "beta": "0.75", "k": "1"}


@dataclass(frozen=True)
class LocalResponseNormalization(Primitive):
    """`dst = src * (k + alpha * (sum of src ** 2 over a window) / n) ** -beta`.

    The window reaches `(size - 1) // 2` each way: `across` channels, where n is `size`, or
    `within` one on every spatial axis, where n is `size` to the power of their number.
    `--alpha` and `--k` are our own options, and serve where the descriptor has no such value.
    """

    driver = "lrn"
    defaults = settings("dir=FWD_D dt=f32 tag=abx mb=0 alg=across alpha= k=")
    takes_post_ops = False
    directions = (DATA, BOTH)
    parameters: ClassVar[Mapping[str, float]] = {"alpha": 1 / 128, "k": 2.0}

    alg: str
    size: int
    alpha: float | None
    beta: float
    k: float | None

    @property
    def window_dims(self) -> list[int]:
        return [1] if self.alg == "across" else list(range(2, len(self.src.shape)))

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        options.direction()
        found = descriptors.pairs(descriptor, ("mb", "ic", "id", "ih", "iw", "ls", *_PARAMETERS))
        batch, *rest = descriptors.image(found)
        data = options.tensor("tag", (options.batch(batch), *rest), options.type("dt"), any="axb")
        alg = options.word("alg", _ALGS, prefix="lrn_").partition("_")[0]
        alpha, k = (
            values.real_or_runtime(found.get(key) or options[key] or _PARAMETERS[key])
            for key in cls.parameters
        )
        beta = float(found.get("beta", _PARAMETERS["beta"]))
        return cls(data, data, alg, descriptors.size(found, "ls", 5), alpha, beta, k)

    def saved(self, direction: str) -> tuple[str, ...]:
        return ("src",)

    def write(self) -> tuple[dict[str, str], str]:
        options = {"dir": "FWD_I", "dt": self.src.type, "tag": tag_text(self.src), "alg": self.alg}
        options |= dict.fromkeys(self.runtime_parameters, values.RUNTIME)
        fixed = (key for key in _PARAMETERS if key not in options)
        parameters = "".join(key + values.real_text(getattr(self, key)) for key in fixed)
        return options, f"{descriptors.image_text(self.src.shape)}ls{self.size}{parameters}"
