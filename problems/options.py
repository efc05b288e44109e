"""The options in force for one problem, one value each, with typed readers."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.problems import tags, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError, UnsupportedError
from tilewright.problems.tensor import Layout, Shape, TensorSpec

T = TypeVar("T")

_DIRECTIONS = ("fwd_i", "fwd_d", "fwd_b", "bwd_d", "bwd_w", "bwd_wb", "bwd_dw")


@dataclass(frozen=True)
class Options:
    """Every reader names the option and its value in the errors that it raises."""

    settings: Mapping[str, str]

    def __getitem__(self, name: str) -> str:
        return self.settings.get(name, "")

    def read(self, name: str, reader: Callable[[str], T]) -> T:
        try:
            return reader(self[name])
        except InputError as error:
            raise type(error)(f"--{name}={self[name]}: {error}") from None

    def word(self, name: str, choices: Collection[str], prefix: str = "") -> str:
        """One of `choices`, with or without the `prefix` that oneDNN's logs put before it."""
        return self.read(name, lambda text: values.word(text.lower().removeprefix(prefix), choices))

    def parts(self, name: str, count: int) -> list[str]:
        """A `:`-joined value for each of `count` tensors; a single value serves them all."""
        parts = self[name].split(":")
        if len(parts) not in (1, count):
            allowed = "1" if count == 1 else f"1 or {count}"
            raise InputError(f"--{name}={self[name]}: expected {allowed} values, not {len(parts)}")
        return parts * (count // len(parts))

    def types(self, name: str, count: int) -> list[DType]:
        parts = self.parts(name, count)
        return self.read(name, lambda _: [_tensor_type(part) for part in parts])

    def type(self, name: str) -> DType:
        return self.types(name, 1)[0]

    def direction(self) -> str:
        direction = self.word("dir", _DIRECTIONS)
        if direction.startswith("bwd"):
            raise UnsupportedError(f"backward propagation ({direction.upper()}) is not supported")
        return direction

    def axis(self, shape: Shape) -> int:
        axis = self.read("axis", values.integer)
        if axis >= len(shape):
            raise ConflictError(
                f"--axis={axis} is outside {values.dims_text(shape)}, "
                f"whose axes are 0 to {len(shape) - 1}"
            )
        return axis

    def batch(self, written: int) -> int:
        """The size of the first dimension, which `--mb` overrides."""
        return self.read("mb", lambda text: values.size(text or "0")) or written

    def tensor(
        self,
        name: str,
        shape: Shape,
        type: DType,
        any: str | TensorSpec = "abx",
        part: Sequence[int] = (0, 1),
    ) -> TensorSpec:
        """A tensor laid out by the tag option `name`.

        `any` is what that tag stands for: another tag, or a tensor to follow. `part` is
        (index, count) if the option holds the tags of several tensors.
        """
        tag = self.parts(name, part[1])[part[0]]
        chosen = any if tag in ("any", "undef", "") else tag
        return TensorSpec(shape, type, self.read(name, lambda _: _layout(chosen, shape)))

    def strided(
        self, name: str, spec: TensorSpec, part: Sequence[int], untagged: str
    ) -> TensorSpec:
        """`spec` with its part of `--strides`, if any; its tag option must then be `untagged`."""
        index, count = part
        parts = (self["strides"] or ":" * (count - 1)).split(":")
        if len(parts) != count:
            raise InputError(f"--strides={self['strides']}: expected {count} parts, joined by ':'")
        if not parts[index]:
            return spec
        if self[name] not in (untagged, "undef"):
            raise ConflictError(f"a tensor cannot have both --{name}={self[name]} and --strides")
        layout = self.read("strides", lambda _: tags.strided(parts[index], spec.shape))
        return TensorSpec(spec.shape, spec.type, layout)


def settings(text: str) -> dict[str, str]:
    """Options and their values, from `name=value name=value`."""
    return dict(item.partition("=")[::2] for item in text.split())


def types_text(*specs: TensorSpec) -> str:
    """The value of a type option: one type if all the tensors have it."""
    types = [spec.type for spec in specs]
    return types[0] if len(set(types)) == 1 else ":".join(types)


def tag_text(spec: TensorSpec, default: str | TensorSpec = "abx") -> str:
    """The value of a tag option: empty if the `default`, or `--strides`, gives the layout."""
    return "" if spec.layout == _layout(default, spec.shape) else tags.tag_of(spec) or ""


def tags_text(*specs: TensorSpec) -> str:
    """The value of an option with a tag for each tensor: empty if all are row-major."""
    if not any(map(tag_text, specs)) and not any(tag_text(spec, specs[0]) for spec in specs):
        return ""
    return ":".join(tags.tag_of(spec) or "" for spec in specs)


def shared_tag_text(*specs: TensorSpec) -> str:
    """The value of a tag option that lays out tensors of different shapes."""
    if not any(map(tag_text, specs)):
        return ""
    outer = itertools.permutations(range(len(specs[0].shape)))
    candidates = (tags.write(order, specs[0].layout.blocks) for order in (specs[0].order, *outer))
    return next(tag for tag in candidates if not any(tag_text(spec, tag) for spec in specs))


def strides_text(*specs: TensorSpec) -> str:
    """The value of `--strides`: empty if tags describe all the tensors."""
    strides = [() if tags.tag_of(spec) else spec.layout.strides for spec in specs]
    return values.dims_text(*strides) if any(strides) else ""


def _layout(model: str | TensorSpec, shape: Shape) -> Layout:
    return tags.layout(model, shape) if isinstance(model, str) else tags.like(model, shape)


def _tensor_type(text: str) -> DType:
    type = values.dtype(text)
    if type in (DType.S64, DType.E8M0):
        raise ConflictError(f"no primitive computes on {type}")
    return type
