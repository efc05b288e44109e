"""The rules for ONNX's operators on single elements."""

from functools import partial, reduce
from math import inf

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.programs import uniform
from tilewright.frontends.graph.tensor import Tensor
from tilewright.frontends.onnx.files import dtype_of
from tilewright.frontends.onnx.nodes import RULES, Node, require, rule

_HIGHEST_POWER = 16
"""Past it, the error of our own power is too great."""


def _eltwise(alg: str, parameters: dict[str, float], g: Graph, n: Node) -> Tensor:
    return g.eltwise(alg, n[0], *(n.get(*each) for each in parameters.items()))


def _chained(alg: str, g: Graph, n: Node) -> Tensor:
    return reduce(partial(g.binary, alg), n.tensors[1:], n[0])


def _compared(alg: str, g: Graph, n: Node) -> Tensor:
    return g.compare(alg, n[0], n[1])


def _logical(alg: str, g: Graph, n: Node) -> Tensor:
    return g.logical(alg, *n.tensors)


for _name in ("Exp", "Log", "Sqrt", "Tanh", "Erf", "Sin", "Cos", "Floor", "Ceil", "Round", "Mish"):
    RULES[_name] = partial(_eltwise, _name.lower(), {})
for _name in ("Add", "Sub", "Mul", "Min", "Max"):
    RULES[_name] = partial(_chained, _name.lower())
for _name in ("And", "Or", "Xor", "Not"):
    RULES[_name] = partial(_logical, _name.lower())

RULES |= {
    "Relu": lambda g, n: (
        g.binary("max", n[0], 0) if n[0].type.is_integer else g.eltwise("relu", n[0])
    ),
    "Sigmoid": partial(_eltwise, "logistic", {}),
    "LeakyRelu": partial(_eltwise, "relu", {"alpha": 0.01}),
    "Elu": partial(_eltwise, "elu", {"alpha": 1.0}),
    "HardSigmoid": partial(_eltwise, "hardsigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": lambda g, n: g.eltwise("hardswish", n[0], 1 / 6, 0.5),
    "Softplus": lambda g, n: g.eltwise("soft_relu", n[0], 1),
    "Swish": partial(_eltwise, "swish", {"alpha": 1.0}),
    "Reciprocal": lambda g, n: g.eltwise("pow", n[0], 1, -1),
    "Neg": lambda g, n: g.binary("mul", n[0], -1),
    "Abs": lambda g, n: g.absolute(n[0]),
    "PRelu": lambda g, n: g.where(g.compare("gt", n[0], 0), n[0], g.binary("mul", n[0], n[1])),
    "Sum": partial(_chained, "add"),
    "Mean": lambda g, n: g.binary("div", _chained("add", g, n), len(n.inputs)),
    "Div": lambda g, n: g.binary("truncdiv" if n[0].type.is_integer else "div", n[0], n[1]),
    "Mod": lambda g, n: g.binary("fmod" if n.get("fmod", 0) else "mod", n[0], n[1]),
    "Equal": partial(_compared, "eq"),
    "Less": partial(_compared, "lt"),
    "LessOrEqual": partial(_compared, "le"),
    "Greater": partial(_compared, "gt"),
    "GreaterOrEqual": partial(_compared, "ge"),
    "IsNaN": lambda g, n: g.isnan(n[0]),
    "Where": lambda g, n: g.where(n[0], n[1], n[2]),
    "Cast": lambda g, n: g.cast(n[0], dtype_of(n.get("to"))),
}


@rule("CastLike")
def _cast_like(g: Graph, n: Node) -> Tensor:
    require(n[1].type != "u8" or n[0].type == "u8", "a cast like a boolean or a u8")
    return g.cast(n[0], n[1].type)


@rule("Gelu", "com.microsoft.Gelu")
def _gelu(g: Graph, n: Node) -> Tensor:
    return g.eltwise("gelu_tanh" if n.get("approximate", "none") == "tanh" else "gelu_erf", n[0])


@rule("Selu")
def _selu(g: Graph, n: Node) -> Tensor:
    return g.binary("mul", _eltwise("elu", {"alpha": 1.6732632}, g, n), n.get("gamma", 1.050701))


@rule("Sign")
def _sign(g: Graph, n: Node) -> Tensor:
    return g.where(g.compare("gt", n[0], 0), 1, g.where(g.compare("lt", n[0], 0), -1, n[0]))


@rule("IsInf")
def _is_infinite(g: Graph, n: Node) -> Tensor:
    ends = {"detect_negative": -inf, "detect_positive": inf}
    found = (g.compare("eq", n[0], end) if n.get(name, 1) else 0 for name, end in ends.items())
    return g.logical("or", *found)


@rule("Clip")
def _clip(g: Graph, n: Node) -> Tensor:
    x = g.binary("max", n[0], n[1]) if n.has(1) else n[0]
    return g.binary("min", x, n[2]) if n.has(2) else x


@rule("Pow")
def _power(g: Graph, n: Node) -> Tensor:
    x, exponent = n[0], uniform(n[1])
    if x.type.is_integer:
        require(exponent in range(1, _HIGHEST_POWER), "this power of an integer")
        return reduce(partial(g.binary, "mul"), [x] * int(exponent or 1))
    if isinstance(exponent, int | float) and abs(exponent) <= _HIGHEST_POWER:
        return g.binary("mul", g.eltwise("pow", x, 1, exponent), g.full(n[1].shape, 1, x.type))
    return g.cast(g.binary("power", x, n[1]), x.type)


@rule("Dropout")
def _dropout(g: Graph, n: Node) -> Tensor:
    require(not any(n.known(2)), "training")
    return n[0]
