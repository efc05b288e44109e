"""Recurrent layers, stacked and in one or both directions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

from tilewright.problems import descriptors, values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError, UnsupportedError
from tilewright.problems.options import Options, settings
from tilewright.problems.primitive import Primitive
from tilewright.problems.tensor import Layout, Shape, TensorSpec

# Each cell's gates, and what training keeps of a step.
_CELLS = {
    "vanilla_rnn": (1, ("o",)),
    "vanilla_lstm": (4, ("i", "f", "g", "o", "c")),
    **dict.fromkeys(("vanilla_gru", "vanilla_augru"), (3, ("u", "r", "o"))),
    **dict.fromkeys(("lbr_gru", "lbr_augru"), (3, ("u", "r", "o", "inner"))),
}
_DIRECTIONS = ("left2right", "right2left", "concat", "sum")
_FLOATS = {"f32": "f32 f32", "bf16": "bf16 bf16", "bf16f32": "bf16 f32", "f16": "f16 f16"}
_INTEGERS = re.compile(r"(f32|[us]8)([us]8)(f32|\2)(f32|\2)")
_WEIGHT_ORDERS = {"abcde": (0, 1, 2, 3, 4), "abdec": (0, 1, 3, 4, 2)}
_WEIGHT_TAGS = {"any": "abcde", "ldigo": "abcde", "ldgoi": "abdec"}
_PARAMETERS = ("weights_layer", "weights_iter", "weights_peephole", "weights_projection", "bias")
RELU_SLOPE = 0.9
"""What benchdnn gives `--activation=RELU`."""


@dataclass(frozen=True)
class Recurrent(Primitive):
    """`src` and `dst` are src_layer and dst_layer, [time, batch, channels].

    The two directions pass through all the layers apart, and meet only in dst_layer. `state` is the
    width of src_iter, `hidden` that of a gate, and `output` that of a step's result. Under `gaps`,
    one element follows each row of a layer or state.
    """

    driver = "rnn"
    defaults = settings(
        "prop=FWD_I cfg=f32 alg=VANILLA_RNN activation=RELU direction=left2right tag=any "
        "trivial-strides=true with-peephole=false with-projection=false scaling= scaling-proj= "
        f"flags= skip-nonlinear=false l=0 t=0 mb=0 alpha={RELU_SLOPE} zero-point=0"
    )
    takes_post_ops = False
    parameters: ClassVar[Mapping[str, float]] = {"alpha": RELU_SLOPE}

    prop: str
    cfg: str
    alg: str
    activation: str
    alpha: float | None
    direction: str
    layers: int
    state: int
    hidden: int
    output: int
    peephole: bool
    projection: bool
    weight_tag: str
    gaps: bool
    per_channel: tuple[bool, bool]
    overwrites: bool
    zero_point: float | None = 0

    @classmethod
    def read(cls, options: Options, descriptor: str) -> Self:
        found = descriptors.pairs(descriptor, ("l", "t", "mb", "sic", "slc", "dhc", "dic"))
        layers, steps, batch = (
            options.read(key, values.integer) or descriptors.size(found, key, default)
            for key, default in (("l", 1), ("t", 1), ("mb", 2))
        )
        state = descriptors.size(found, "sic")
        channels, hidden = (descriptors.size(found, key, state) for key in ("slc", "dhc"))
        output = descriptors.size(found, "dic", hidden)
        if options.read("skip-nonlinear", values.boolean):
            raise UnsupportedError("--skip-nonlinear is a test mode of oneDNN, and not supported")
        alg, direction = options.word("alg", _CELLS), options.word("direction", _DIRECTIONS)
        activation = options.word("activation", ("relu", "tanh", "logistic", "undef"))
        if alg == "vanilla_rnn" and activation == "undef":
            raise ConflictError("VANILLA_RNN needs --activation=RELU, TANH or LOGISTIC")
        activation = activation if alg == "vanilla_rnn" else ""
        prop, cfg = options.word("prop", ("fwd_i", "fwd_d", "bwd_dw")), options["cfg"].lower()
        types, gaps = _types(cfg), not options.read("trivial-strides", values.boolean)
        shapes = (steps, batch, channels), (steps, batch, output * (1 + (direction == "concat")))
        src, dst = (
            _spaced(options.tensor("tag", shape, types[name], part=(part, 3)), gaps)
            for shape, name, part in zip(shapes, ("src_layer", "dst_layer"), (0, 2), strict=True)
        )
        tag = options.parts("tag", 3)[1]
        if (tag := _WEIGHT_TAGS.get(tag, tag)) not in _WEIGHT_ORDERS:
            raise UnsupportedError(f"rnn takes weights as ldigo or ldgoi, not {tag}")
        peephole, projection = (
            options.read(f"with-{name}", values.boolean) for name in ("peephole", "projection")
        )
        gates, projected = (
            bool(options[name]) and options.word(name, ("common", "per_oc")) == "per_oc"
            for name in ("scaling", "scaling-proj")
        )
        quantized = src.type.is_integer
        return cls(
            src=src,
            dst=dst,
            prop=prop,
            cfg=cfg,
            alg=alg,
            activation=activation,
            alpha=options.read("alpha", values.real_or_runtime) if activation == "relu" else 0.0,
            direction=direction,
            layers=layers,
            state=state,
            hidden=hidden,
            output=output,
            peephole=peephole,
            projection=projection,
            weight_tag=tag,
            gaps=gaps,
            per_channel=(gates and quantized, projected and quantized and projection),
            overwrites=bool(options["flags"] and options.word("flags", ("o",)))
            and prop == "bwd_dw",
            zero_point=options.read("zero-point", _zero_point) if quantized else 0,
        )

    def validate(self) -> None:
        sizes = f"slc{self.src.shape[2]} sic{self.state} dhc{self.hidden} dic{self.output}"
        for broken, rule in (
            (not self.is_lstm and (self.peephole or self.projection), "only LSTM has those"),
            (not self.projection and self.hidden != self.output, "dic is dhc without projection"),
            (self.layers > 1 and self.src.shape[2] != self.output, "stacked layers need slc = dic"),
            (self.steps != 1 and self.state != self.output, "several steps need sic = dic"),
            ("gru" in self.alg and self.state != self.output, "a GRU needs sic = dic"),
            (self.has_attention and self.layers * self.ways > 1, "AUGRU has one layer, one way"),
            (self.src.type.is_integer and self.prop != "fwd_i", "int8 is only for FWD_I"),
            (self.typical("alpha") < 0, "--alpha cannot be negative"),
        ):
            if broken:
                extras = " with peephole" * self.peephole + " with projection" * self.projection
                raise ConflictError(f"{self.alg.upper()}{extras}, {sizes}: {rule}")
        if self.prop == "bwd_dw" and self.ranges:
            raise UnsupportedError("backward propagation needs a fixed batch and number of steps")
        if self.src.layout.blocks or self.dst.layout.blocks:
            raise UnsupportedError("rnn takes no blocked layouts")

    def write(self) -> tuple[dict[str, str], str]:
        tags = [
            "abc" if s.order.index(0) < s.order.index(1) else "bac" for s in (self.src, self.dst)
        ]
        tag = f"{tags[0]}:{self.weight_tag}:{tags[1]}"
        options = {
            "prop": self.prop.upper(),
            "cfg": self.cfg,
            "alg": self.alg.upper(),
            "activation": self.activation.upper(),
            "alpha": values.real_text(self.alpha) if self.activation == "relu" else "",
            "direction": self.direction,
            "tag": "" if tag == "abc:abcde:abc" else tag,
            "trivial-strides": "false" * self.gaps,
            "with-peephole": "true" * self.peephole,
            "with-projection": "true" * self.projection,
            "scaling": "per_oc" * self.per_channel[0],
            "scaling-proj": "per_oc" * self.per_channel[1],
            "flags": "O" * self.overwrites,
            "zero-point": "" if self.zero_point == 0 else values.real_text(self.zero_point),
        }
        steps, batch, channels = self.src.shape
        sizes = f"sic{self.state}slc{channels}dhc{self.hidden}dic{self.output}"
        return options, f"l{self.layers}t{steps}mb{batch}{sizes}"

    def canonical(self) -> Self:
        return replace(super().canonical(), zero_point=0)

    @property
    def runtime_parameters(self) -> dict[str, TensorSpec]:
        """As matrices, like all that a cell reads."""
        return dict.fromkeys(super().runtime_parameters, TensorSpec.plain((1, 1), DType.F32))

    @property
    def steps(self) -> int:
        return self.src.shape[0]

    @property
    def ways(self) -> int:
        return 2 if self.direction in ("concat", "sum") else 1

    @property
    def gates(self) -> int:
        return _CELLS[self.alg][0]

    @property
    def kept(self) -> tuple[str, ...]:
        """The values of a step in the workspace."""
        return _CELLS[self.alg][1]

    @property
    def is_lstm(self) -> bool:
        return self.alg == "vanilla_lstm"

    @property
    def has_attention(self) -> bool:
        return self.alg.endswith("augru")

    def is_reversed(self, way: int) -> bool:
        return bool(way) or self.direction == "right2left"

    def times(self, way: int) -> range:
        """The steps in the order in which one direction takes them."""
        return range(self.steps)[:: -1 if self.is_reversed(way) else 1]

    @cached_property
    def _sources(self) -> dict[str, TensorSpec]:
        """What the forward pass reads."""
        types, stack, hidden = _types(self.cfg), (self.layers, self.ways), self.hidden
        steps, batch, channels = self.src.shape

        def weights(k: int) -> TensorSpec:
            shape = (*stack, k, self.gates, hidden)
            layout = Layout.dense(shape, _WEIGHT_ORDERS[self.weight_tag])
            return TensorSpec(shape, types["weights"], layout)

        specs = {
            "src_layer": self.src,
            "src_iter": self._states(self.state, types["src_iter"]),
            "src_iter_c": self._states(hidden, types["bias"]) if self.is_lstm else None,
            "attention": _plain(self.has_attention, (steps, batch, 1), types["attention"]),
            "weights_layer": weights(channels),
            "weights_iter": weights(self.state),
            "weights_peephole": _plain(self.peephole, (*stack, 3, hidden), DType.F32),
            "weights_projection": _plain(
                self.projection, (*stack, hidden, self.output), types["weights"]
            ),
            "bias": _plain(True, (*stack, self.gates + ("lbr" in self.alg), hidden), types["bias"]),
        }
        if self.src.type.is_integer:
            gates = (self.gates, hidden) if self.per_channel[0] else (1, 1)
            projected = (1, self.output if self.per_channel[1] else 1)
            specs |= {
                "src_scales": TensorSpec.plain((1, 1), DType.F32),
                "src_zero_points": TensorSpec.plain((1, 1), DType.S32, self.zero_point),
                "wei_scales": TensorSpec.plain(gates, DType.F32),
                "projection_scales": _plain(self.projection, projected, DType.F32),
            }
        return {name: spec for name, spec in specs.items() if spec}

    @cached_property
    def _results(self) -> dict[str, TensorSpec]:
        types = _types(self.cfg)
        results = {"dst_layer": self.dst, "dst_iter": self._states(self.output, types["dst_iter"])}
        return results | {"dst_iter_c": self._sources["src_iter_c"]} if self.is_lstm else results

    @property
    def _workspace(self) -> dict[str, TensorSpec]:
        every, batch = (self.layers, self.ways, self.steps), self.src.shape[1]
        return {
            "states": TensorSpec.plain((*every, batch, self.output), self.src.type),
            "workspace": TensorSpec.plain((*every, len(self.kept), batch, self.hidden), DType.F32),
        }

    @property
    def operands(self) -> dict[str, TensorSpec]:
        if self.prop != "bwd_dw":
            return dict(self._sources)
        read = {name: spec for name, spec in self._sources.items() if name != "bias"}
        summed = {n: spec for n, spec in self._sources.items() if n in _PARAMETERS}
        old = {} if self.overwrites else _diffs(summed)
        return read | self._workspace | _diffs(self._results) | old

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        if self.prop == "bwd_dw":
            return _diffs(self._sources)
        return self._results | (self._workspace if self.prop == "fwd_d" else {})

    @property
    def constants(self) -> tuple[str, ...]:
        packed = ("weights_layer", "weights_iter", "weights_projection")
        return tuple(name for name in packed if name in self.inputs)

    @property
    def operations(self) -> int:
        steps, batch, channels = self.src.shape
        columns = (channels + self.state) * self.gates + self.output * self.projection
        cells = self.layers * self.ways * steps * batch
        return 2 * cells * self.hidden * columns * (2 if self.prop == "bwd_dw" else 1)

    def _states(self, width: int, type: DType) -> TensorSpec:
        shape = self.layers, self.ways, self.src.shape[1], width
        return _spaced(TensorSpec.plain(shape, type), self.gaps)


def _types(cfg: str) -> dict[str, DType]:
    """An integer `cfg` lists the types of src_iter, src_layer, dst_iter and dst_layer."""
    names = ("src_iter", "src_layer", "dst_iter", "dst_layer", "weights", "attention", "bias")
    if cfg in _FLOATS:
        data, bias = _FLOATS[cfg].split()
        types = [*[data] * 6, bias]
    elif (match := _INTEGERS.fullmatch(cfg)) and match[1] in ("f32", match[2]):
        types = [*match.groups(), "s8", "f32", "f32"]
    else:
        raise InputError(f"--cfg={cfg}: use {', '.join(_FLOATS)}, or a form such as u8u8u8f32")
    return dict(zip(names, map(DType, types), strict=True))


def _zero_point(text: str) -> int | None:
    return None if text.lower() == values.RUNTIME else values.integer(text, least=-128)


def _plain(exists: bool, shape: Shape, type: DType) -> TensorSpec | None:
    return TensorSpec.plain(shape, type) if exists else None


def _spaced(spec: TensorSpec, gaps: bool) -> TensorSpec:
    if spec.order[-1] != len(spec.shape) - 1 and spec.shape[-1] > 1:
        raise UnsupportedError("rnn takes layers as tnc or ntc, with the channels last")
    outer = [dim for dim in spec.order if dim != len(spec.shape) - 1]
    wider = Layout.dense((*spec.shape[:-1], spec.shape[-1] + 1), [*outer, len(outer)])
    return replace(spec, layout=wider) if gaps else spec


def _diffs(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    return {f"diff_{name}": replace(spec, type=DType.F32) for name, spec in specs.items()}
