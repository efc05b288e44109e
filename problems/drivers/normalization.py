"""Layer, group and batch normalization."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tilewright.problems import descriptors, masks, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.options import Options, settings, tag_text, tags_text, types_text
from tilewright.problems.primitive import BOTH, DATA, Primitive
from tilewright.problems.tensor import Layout, Shape, TensorSpec

_EPS = "0.0625"  # benchdnn's
_IMAGE_KEYS = ("mb", "ic", "id", "ih", "iw", "eps")
_DEFAULTS = settings("dir=FWD_D dt=f32 tag=abx:any flags= inplace=false eps=")


@dataclass(frozen=True)
class Normalization(Primitive):
    """`dst = scale * (src - mean) / sqrt(variance + eps) + shift`.

    `flags` has G if `mean` and `variance` are inputs, C for `scale`, H for `shift`, M for RMS (no
    mean), R for a ReLU, and A to add `src1` before a ReLU. With `saves_statistics`, the mean and
    variance are outputs. `statistics` describes both, and `affine` both scale and shift.
    """

    known_flags: ClassVar[str]
    takes_scales: ClassVar[tuple[str, ...]] = ("src", "dst")
    directions = (DATA, BOTH)
    parameters: ClassVar[Mapping[str, float]] = {"eps": float(_EPS)}

    flags: str
    eps: float | None
    saves_statistics: bool

    @property
    @abstractmethod
    def statistics(self) -> TensorSpec: ...

    @property
    def affine(self) -> TensorSpec:
        return TensorSpec.plain(self.src.shape[1:2], DType.F32)

    @property
    def operands(self) -> dict[str, TensorSpec]:
        optional = (
            ("C", "scale", self.affine),
            ("H", "shift", self.affine),
            ("A", "src1", self.src),
        )
        return {
            "src": self.src,
            **(self._statistics() if "G" in self.flags else {}),
            **{name: spec for flag, name, spec in optional if flag in self.flags},
        }

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"dst": self.dst} | (self._statistics() if self.saves_statistics else {})

    def saved(self, direction: str) -> tuple[str, ...]:
        """After a ReLU, dst shows which elements it let through."""
        rectified = ("dst",) if {"A", "R"} & set(self.flags) else ()
        return ("src", "mean", "variance", "scale", *rectified)

    def _statistics(self) -> dict[str, TensorSpec]:
        names = ("variance",) if "M" in self.flags else ("mean", "variance")
        return dict.fromkeys(names, self.statistics)

    @classmethod
    def _read_fields(cls, options: Options, shape: Shape, written: str = "") -> dict[str, Any]:
        """An eps that is `written` in the descriptor overrides `--eps`, our own option."""
        if unknown := set(options["flags"]) - set(cls.known_flags):
            raise InputError(
                f"--flags={options['flags']}: {min(unknown)} is not a flag of {cls.driver}, "
                f"which has {', '.join(cls.known_flags)}"
            )
        text = written or options["eps"] or _EPS
        if (eps := values.real_or_runtime(text)) and eps < 0:
            raise InputError(f"eps cannot be negative, but is {text}")
        types = options.types("dt", 2)
        src = options.tensor("tag", shape, types[0], part=(0, 2))
        return {
            "src": src,
            "dst": options.tensor("tag", shape, types[1], any=src, part=(1, 2)),
            "flags": "".join(flag for flag in cls.known_flags if flag in options["flags"]),
            "eps": eps,
            "saves_statistics": options.direction() != "fwd_i" and "G" not in options["flags"],
        }

    def _options(self) -> dict[str, str]:
        return {
            "dir": "FWD_D" if self.saves_statistics else "FWD_I",
            "dt": types_text(self.src, self.dst),
            "tag": tags_text(self.src, self.dst),
            "flags": self.flags,
        }

    def _write_image(self, prefix: str = "") -> tuple[dict[str, str], str]:
        options = self._options() | {"eps": values.RUNTIME if self.eps is None else ""}
        eps = "" if self.eps in (None, float(_EPS)) else f"eps{values.real_text(self.eps)}"
        return options, prefix + descriptors.image_text(self.src.shape) + eps


@dataclass(frozen=True)
class LayerNormalization(Normalization):
    """Over the last axis."""

    driver = "lnorm"
    defaults = _DEFAULTS | settings("stat_tag=any ss_dt=f32")
    known_flags = "GCHM"

    affine_type: DType
    statistics_layout: Layout

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        shape = values.dims(descriptor)
        if len(shape) < 2:
            raise ConflictError(f"lnorm needs two dimensions at least, as in 1x{descriptor}")
        fields = cls._read_fields(options, shape)
        type, layout = (
            options.type("ss_dt"),
            options.tensor("stat_tag", shape[:-1], DType.F32).layout,
        )
        if not {"C", "H"} & set(fields["flags"]):
            type = DType.F32
        if "G" not in fields["flags"] and not fields["saves_statistics"]:
            layout = Layout.dense(shape[:-1])
        return cls(**fields, affine_type=type, statistics_layout=layout)

    def write(self) -> tuple[dict[str, str], str]:
        options = self._options() | {
            "stat_tag": tag_text(self.statistics),
            "ss_dt": "" if self.affine_type == DType.F32 else self.affine_type,
            "eps": "" if self.eps == float(_EPS) else values.real_text(self.eps),
        }
        return options, values.dims_text(self.src.shape)

    @property
    def statistics(self) -> TensorSpec:
        return TensorSpec(self.src.shape[:-1], DType.F32, self.statistics_layout)

    @property
    def affine(self) -> TensorSpec:
        return TensorSpec.plain(self.src.shape[-1:], self.affine_type)

    def policies(self, argument: str) -> dict[str, int]:
        return masks.POLICIES | {"per_oc": 1 << len(self.src.shape) - 1}


@dataclass(frozen=True)
class GroupNormalization(Normalization):
    """Over each sample's group of consecutive channels; statistics are [mb, groups]."""

    driver = "gnorm"
    defaults = _DEFAULTS | settings("mb=0")
    known_flags = "GCH"

    groups: int

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        found = descriptors.pairs(descriptor, ("g", *_IMAGE_KEYS))
        (batch, *rest), groups = descriptors.image(found), descriptors.size(found, "g")
        if rest[0] % groups:
            raise InputError(f"{groups} groups must divide ic{rest[0]}")
        shape = (options.batch(batch), *rest)
        return cls(**cls._read_fields(options, shape, found.get("eps", "")), groups=groups)

    def write(self) -> tuple[dict[str, str], str]:
        return self._write_image(f"g{self.groups}")

    @property
    def statistics(self) -> TensorSpec:
        return TensorSpec.plain((self.src.shape[0], self.groups), DType.F32)


@dataclass(frozen=True)
class BatchNormalization(Normalization):
    """Over all but the channels; statistics are [ic]."""

    driver = "bnorm"
    defaults = _DEFAULTS | settings("mb=0")
    takes_scales = ()
    known_flags = "GCHRA"

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        found = descriptors.pairs(descriptor, _IMAGE_KEYS)
        batch, *rest = descriptors.image(found)
        return cls(**cls._read_fields(options, (options.batch(batch), *rest), found.get("eps", "")))

    def write(self) -> tuple[dict[str, str], str]:
        return self._write_image()

    @property
    def statistics(self) -> TensorSpec:
        return self.affine
