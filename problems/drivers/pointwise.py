"""An expression for each element of dst, over any number of sources. oneDNN has no such driver."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Self

from tilewright.problems import sizes, tags, terms, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.options import Options, settings, strides_text, tag_text
from tilewright.problems.primitive import Primitive
from tilewright.problems.tensor import TensorSpec
from tilewright.problems.terms import Spans, Term


@dataclass(frozen=True)
class Pointwise(Primitive):
    """The descriptor is DST:SRC0:SRC1..., and each source has a shape and a rank of its own.

    An index out of range is clamped. Reals are f32, or f64 if any tensor is. An integer dst takes
    the low bits of an integer expression. Without sources, the field `src` repeats dst.
    """

    driver = "pointwise"
    defaults = settings("sdt=f32 ddt=f32 stag=abx dtag=abx strides= expr=")
    takes_post_ops = False

    sources: tuple[TensorSpec, ...]
    expression: Term

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        shape, *shapes = map(values.dims, descriptor.split(":"))
        count, sources = len(shapes), []
        for i, own in enumerate(shapes):
            spec = options.tensor("stag", own, _type(options, "sdt", i, count), part=(i, count))
            if strides := options.parts("strides", count)[i]:
                with values.context("--strides"):
                    spec = TensorSpec(own, spec.type, tags.strided(strides, own))
            sources.append(spec)
        dst = options.tensor("dtag", shape, _type(options, "ddt", 0, 1))
        if any(spec.layout.blocks for spec in (dst, *sources)):
            raise ConflictError("pointwise takes plain layouts; reorder a blocked one first")
        expression = options.read("expr", lambda text: terms.read(text, sources, shape))
        if expression.is_real and dst.type.is_integer:
            raise ConflictError(f"a dst of {dst.type} needs an integer; write int(...) around it")
        if unread := {*range(count)} - {t.value for t in expression.walk() if t.op == "load"}:
            raise InputError(f"--expr does not read src{min(unread)}")
        return cls((*sources, dst)[0], dst, tuple(sources), expression)

    def write(self) -> tuple[dict[str, str], str]:
        sources = self.sources
        options = {
            "sdt": ":".join(spec.type for spec in sources),
            "ddt": self.dst.type,
            "stag": ":".join(map(tag_text, sources)) * any(map(tag_text, sources)),
            "dtag": tag_text(self.dst),
            "strides": strides_text(*sources),
            "expr": terms.write(self.expression, sources, self.dst.shape),
        }
        return options, values.dims_text(self.dst.shape, *(spec.shape for spec in sources))

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return {f"src{i}": spec for i, spec in enumerate(self.sources)}

    @cached_property
    def ranges(self) -> Mapping[str, sizes.Range]:
        numbers = (term.value for term in self.expression.walk())
        return sizes.ranges_in([*map(sizes.named, super().ranges.values()), *numbers])

    @property
    def measures(self) -> tuple[int, ...]:
        return (prod(self.dst.shape),)

    @property
    def needs_doubles(self) -> bool:
        return any(spec.type is DType.F64 for spec in (self.dst, *self.sources))

    @property
    def needs_wide_integers(self) -> bool:
        """Whether an integer may pass 32 bits."""
        spans, integers = Spans(self.dst.shape, {}), self.expression.walk()
        return not all(spans.within(t, -(2**30), 2**30) for t in integers if not t.is_real)


def _type(options: Options, name: str, position: int, count: int) -> DType:
    text = options.parts(name, count)[position]
    type = options.read(name, lambda _: values.dtype(text))
    if type.bits < 8 or type is DType.E8M0:
        raise ConflictError(f"--{name}: pointwise does not compute on {type}")
    return type
