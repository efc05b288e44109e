"""A reduction over the dimensions in which dst has size 1."""

from dataclasses import dataclass
from typing import Self

from tilewright.problems import descriptors, values
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.options import Options, settings
from tilewright.problems.primitive import Primitive

_NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")


@dataclass(frozen=True)
class Reduction(Primitive):
    """With s the sum of `|src| ** p`, a norm is `max(s, eps)` or `s + eps`, as its name ends.

    Unless the name has `power_p`, the p-th root of that is taken.
    """

    driver = "reduction"
    defaults = settings("sdt=f32 ddt=f32 stag=abx dtag=any alg=sum p=1 eps=0")

    alg: str
    p: float = 1.0
    eps: float = 0.0

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        whole, reduced = descriptors.shapes(descriptor, 2, "SRC:DST")
        if descriptors.broadcast(reduced, whole) != whole:
            raise InputError(
                f"{values.dims_text(whole)} does not reduce to {values.dims_text(reduced)}: "
                "each size must stay or become 1"
            )
        src = options.tensor("stag", whole, options.type("sdt"))
        dst = options.tensor("dtag", reduced, options.type("ddt"), any=src)
        alg = options.word("alg", ("sum", "mean", "min", "max", "mul", *_NORMS), "reduction_")
        p, eps = options.read("p", values.real), options.read("eps", values.real)
        if alg not in _NORMS:
            return cls(src, dst, alg)
        if p < 1 or src.type.is_integer:
            raise ConflictError(f"a norm needs p >= 1 and a float src, not {p:g} and {src.type}")
        return cls(src, dst, alg, p, eps)

    def write(self) -> tuple[dict[str, str], str]:
        options = self.type_and_tag_options() | {"alg": self.alg}
        if self.alg in _NORMS:
            options |= {"p": values.real_text(self.p), "eps": values.real_text(self.eps)}
        return options, values.dims_text(self.src.shape, self.dst.shape)

    @property
    def axes(self) -> tuple[int, ...]:
        """The dimensions that are reduced."""
        return tuple(d for d, size in enumerate(self.src.shape) if size != self.dst.shape[d])
