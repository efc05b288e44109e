"""What all drivers share: attributes, the list of arguments, the text and the key."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from tilewright.problems import masks, post_ops, quantization, randomness, sizes, values
from tilewright.problems.attributes import Attributes, DepthwiseOp, GateOp, PostOp, Quantizer
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.options import Options, tag_text
from tilewright.problems.problem import Problem
from tilewright.problems.quantization import KINDS, SCALES, ZERO_POINTS, Kind
from tilewright.problems.tensor import TensorSpec

DATA, WEIGHTS, BOTH = "BWD_D", "BWD_W", "BWD_DW"
"""The directions of backward propagation."""
ATTRIBUTE_OPTIONS = (
    *(kind.option for kind in KINDS),
    *("attr-post-ops", "attr-fpmath", "attr-acc-mode", "attr-scratchpad", "attr-deterministic"),
    *("attr-rounding-mode", "attr-dropout"),
)
_FPMATH = ("strict", "bf16", "f16", "tf32", "any")
_ACC_MODES = ("strict", "relaxed", "any", "f32", "s32", "f16")


@dataclass(frozen=True)
class Primitive(Problem):
    """A problem of one benchdnn driver.

    A driver gives its options with their `defaults`, `read` and `write` for its text, and its
    `operands`. `takes_scales` and `takes_zero_points` name the arguments that may have them.
    It has the backward `directions` that it lists, for which it says what is `saved`.
    `parameters` names the fields that become inputs when they are None, each with a typical value.
    """

    defaults: ClassVar[Mapping[str, str]]
    takes_scales: ClassVar[tuple[str, ...]] = ()
    takes_zero_points: ClassVar[tuple[str, ...]] = ()
    takes_post_ops: ClassVar[bool] = True
    centres_floats: ClassVar[bool] = False
    directions: ClassVar[tuple[str, ...]] = ()
    parameters: ClassVar[Mapping[str, float]] = {}

    src: TensorSpec
    dst: TensorSpec

    @classmethod
    @abstractmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        """The problem without its attributes."""

    @abstractmethod
    def write(self) -> tuple[dict[str, str], str]:
        """The options, empty where the default serves, and the descriptor."""

    @property
    def operands(self) -> dict[str, TensorSpec]:
        """The inputs, apart from those that attributes add."""
        return {"src": self.src}

    @property
    def runtime_parameters(self) -> dict[str, TensorSpec]:
        """The numbers that the text leaves to the call."""
        unset = (name for name in self.parameters if getattr(self, name) is None)
        return dict.fromkeys(unset, TensorSpec.plain((1,), DType.F32))

    def typical(self, parameter: str) -> float:
        """Its value, or the one with which it is checked and timed if it is left to the call."""
        value: float | None = getattr(self, parameter)
        return self.parameters[parameter] if value is None else value

    def saved(self, direction: str) -> tuple[str, ...]:
        """The arguments that backward propagation reads, of those that the problem has."""
        return ()

    @property
    def backward_operations(self) -> int:
        return self.operations

    def for_backward(self, options: Options, direction: str) -> Self:
        """The problem with what only that direction reads of the options, less what it ignores."""
        return self

    @classmethod
    def build_forward(cls, options: Options, descriptor: str, name: str = "") -> Self:
        bare = cls.read(options, descriptor)
        inplace = options.read("inplace", lambda text: values.boolean(text or "false"))
        problem = replace(bare, attributes=bare._attributes(options), inplace=inplace, name=name)
        problem.validate()
        return problem

    def validate(self) -> None:
        """Refuses what only shows once the attributes are known."""
        if self.inplace and (self.src != self.dst or "dst" in self.inputs):
            raise ConflictError(
                "--inplace needs a dst with the shape, type and layout of src, and no sum post-op"
            )

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        inputs = self.operands | self.runtime_parameters
        for kind in KINDS:
            for quantizer in getattr(self.attributes, kind.field):
                shape = self.argument(quantizer.argument).shape
                inputs[f"{quantizer.argument}_{kind.field}"] = quantization.tensor(quantizer, shape)
        for index in range(len(self.attributes.post_ops)):
            inputs |= self.post_op_inputs(index)
        return inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"dst": self.dst}

    @cached_property
    def text(self) -> str:
        return self.text_with({})

    def text_with(self, changes: Mapping[str, str]) -> str:
        options, descriptor = self.write()
        options |= {"inplace": "true" if self.inplace else "", **self._attribute_options()}
        options = {**changes, "size": sizes.declaration(self.ranges), **options, **changes}
        flags = (f"--{name}={value}" for name, value in options.items() if value)
        return " ".join((self.spelling, *flags, descriptor))

    @property
    def spelling(self) -> str:
        """The driver in its text."""
        return self.driver

    @cached_property
    def key(self) -> str:
        return self.canonical().text

    def canonical(self) -> Self:
        """The problem whose text is this one's key."""
        neutral: dict[str, Any] = {
            kind.field: tuple(
                quantizer if quantizer.mask else replace(quantizer, value=kind.neutral)
                for quantizer in getattr(self.attributes, kind.field)
            )
            for kind in KINDS
        }
        return replace(self, attributes=replace(self.attributes, **neutral), inplace=False)

    def type_and_tag_options(self) -> dict[str, str]:
        """`--sdt`, `--ddt`, `--stag` and `--dtag`, where dst follows src by default."""
        return {
            "sdt": self.src.type,
            "ddt": self.dst.type,
            "stag": tag_text(self.src),
            "dtag": tag_text(self.dst, self.src),
        }

    def argument(self, name: str) -> TensorSpec:
        """A tensor that may be quantized."""
        return self.dst if name == "dst" else self.operands[name]

    def quantizable(self, kind: Kind) -> dict[str, str]:
        """The arguments that take this attribute, and benchdnn's name for each."""
        names = {SCALES: self.takes_scales, ZERO_POINTS: self.takes_zero_points}.get(kind, ())
        return {name: name for name in names}

    def policies(self, argument: str) -> dict[str, int]:
        """The masks that policies stand for on a quantized argument, or on a `post_op`."""
        return masks.POLICIES

    def post_op_inputs(self, index: int) -> dict[str, TensorSpec]:
        return post_ops.tensors(self.attributes.post_ops[index], f"post_op{index}", self.dst)

    def after(self, op: DepthwiseOp) -> TensorSpec:
        """The result of a fused depthwise convolution."""
        raise ConflictError(f"the dw post-op follows conv, not {self.driver}")

    def _attributes(self, options: Options) -> Attributes:
        if options["attr-scratchpad"]:
            options.word("attr-scratchpad", ("library", "user"))
        if options["attr-deterministic"]:
            options.read("attr-deterministic", values.boolean)
        fpmath, on_integers = options.read("attr-fpmath", _fpmath)
        attributes = Attributes(
            post_ops=options.read("attr-post-ops", self._post_ops),
            dropout=options.read("attr-dropout", randomness.read_dropout),
            rounding_seed=options.read("attr-rounding-mode", randomness.read_rounding),
            fpmath=fpmath,
            fpmath_on_integers=on_integers,
            acc_mode=options.read(
                "attr-acc-mode", lambda t: values.word(t or "strict", _ACC_MODES)
            ),
        )
        if not any(options[kind.option] for kind in KINDS):
            return attributes
        fused = replace(self, attributes=attributes)
        found: dict[str, Any] = {kind.field: fused._quantizers(kind, options) for kind in KINDS}
        return replace(attributes, **found)

    def _post_ops(self, text: str) -> tuple[PostOp, ...]:
        entries = values.entries(text)
        if entries and not self.takes_post_ops:
            raise ConflictError(f"{self.driver} takes no post-ops")
        if len(entries) > post_ops.MAX_POST_OPS:
            raise InputError(f"{len(entries)} post-ops are more than {post_ops.MAX_POST_OPS}")
        ops, dst = [], self.dst
        for entry in entries:
            ops.append(op := post_ops.read(entry, dst, self.policies("post_op")))
            if isinstance(op, DepthwiseOp):
                dst = self.after(op)
        gates = sum(isinstance(op, GateOp) for op in ops)
        if gates > (self.driver in ("matmul", "grouped")):
            raise ConflictError(
                "only a dense or grouped matmul takes the gate post-op, and only one"
            )
        return tuple(ops)

    def _quantizers(self, kind: Kind, options: Options) -> tuple[Quantizer, ...]:
        spellings = self.quantizable(kind)
        names = {spelling: name for name, spelling in spellings.items()}

        def read(entry: str) -> Quantizer:
            written, _, rest = entry.partition(":")
            name = names.get("src" if written == "src0" else written)
            if name is None:
                raise InputError(
                    f"{values.quote(written)} is not an argument of {self.driver} that takes "
                    f"{kind.field.replace('_', ' ')}: {', '.join(names) or 'there is none'}"
                )
            spec = self.argument(name)
            may_centre = name == "dst" or spec.type.is_integer or self.centres_floats
            if kind is ZERO_POINTS and not may_centre:
                raise ConflictError(f"zero points need an integer {name}, not {spec.type}")
            return quantization.read(kind, name, rest, spec.shape, self.policies(name))

        found = options.read(kind.option, lambda text: list(map(read, values.entries(text))))
        last = {quantizer.argument: quantizer for quantizer in found}
        return tuple(last[name] for name in spellings if name in last)

    def _attribute_options(self) -> dict[str, str]:
        attributes = self.attributes
        fpmath = attributes.fpmath + (":true" if attributes.fpmath_on_integers else "")
        return {
            **{
                kind.option: "+".join(
                    f"{self.quantizable(kind)[each.argument]}:{quantization.write(kind, each)}"
                    for each in getattr(attributes, kind.field)
                )
                for kind in KINDS
            },
            "attr-post-ops": "+".join(map(post_ops.write, attributes.post_ops)),
            "attr-fpmath": "" if fpmath == "strict" else fpmath,
            "attr-acc-mode": "" if attributes.acc_mode == "strict" else attributes.acc_mode,
            **randomness.options_of(attributes),
        }


def _fpmath(text: str) -> tuple[str, bool]:
    mode, on_integers = values.fields(text, 2, "MODE[:APPLY_TO_INT]")
    return values.word(mode or "strict", _FPMATH), values.boolean(on_integers or "false")
